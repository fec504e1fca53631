#include "library/draft.hpp"

#include <algorithm>
#include <unordered_set>

#include "hdf5/bytes.hpp"
#include "io/atomic_file.hpp"
#include "library/vocabulary.hpp"

namespace portackpt::library {
namespace {

constexpr std::uint64_t kLargestInline = 4096;

void demand(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

checkpoint::WriteOptions core_options(const WriterOptions& options) {
  checkpoint::WriteOptions result;
  result.durable = options.fsync;
  result.compress = options.compress;
  return result;
}

}  // namespace

Draft::Draft(const std::string& file, const WriterOptions& options)
    : core_(io::replace_atomically(io::native_file_system(), checked_file_name(file)),
            core_options(options)) {}

Draft::Vacancy Draft::follow(std::string_view path) {
  Vacancy found{&root_, {}};
  if (!path.empty() && path.front() == '/') path.remove_prefix(1);
  for (std::size_t start = 0, end = 0; !path.empty() && end < path.size(); start = end + 1) {
    end = std::min(path.find('/', start), path.size());
    std::string name(path.substr(start, end - start));
    const auto next = found.group->by_name.find(name);
    if (found.names.empty() && next != found.group->by_name.end()) {
      found.group = next->second;
    } else {
      found.names.push_back(std::move(name));
    }
  }
  return found;
}

Draft::Vacancy Draft::vacancy(std::string_view path) {
  Vacancy found = follow(path);
  demand(!path.empty(), "the root is a group; give the value a path, or use \".value\"");
  demand(!found.names.empty(), "the path exists already; add each path once, and groups first");
  demand(!found.group->id, "the path leads through a dataset; choose another");
  for (const std::string& name : found.names) {
    demand(checkpoint::is_name(name) && !is_bookkeeping(name),
           "a name must be UTF-8, not empty and not the format's own; make it with escape()");
  }
  const auto* type = hdf5::find<std::string>(found.group->attributes, "type");
  const std::string& first = found.names.front();
  demand(type == nullptr || !is_sequence(*type) || checkpoint::is_reserved(first) ||
             first == std::to_string(found.group->item_count),
         "the items of a sequence are named 0, 1, 2 and so on; add them in that order");
  return found;
}

void Draft::fill(const Vacancy& vacancy, Entry* entry) {
  Entry* group = vacancy.group;
  for (const std::string& name : vacancy.names) {
    Entry* child = &name == &vacancy.names.back() ? entry : &entries_.emplace_back();
    group->children.emplace_back(name, child);
    group->by_name.emplace(name, child);
    if (!checkpoint::is_reserved(name)) ++group->item_count;
    group = child;
  }
}

void Draft::add_group(std::string_view path, hdf5::Attributes attributes) {
  try {
    checkpoint::check_attributes(attributes);
  } catch (const hdf5::Malformed& error) {
    throw std::invalid_argument(std::string("cannot store ") + error.what());
  }
  if (path.empty()) {
    demand(root_.children.empty(), "the root has children already; add it first");
    // The core states these itself, so a copy of another file's root may bring them along.
    const auto is_the_cores = [](const hdf5::Attribute& each) {
      return each.name == "format" || each.name == "format_version" ||
             each.name == "portackpt_version";
    };
    attributes.erase(std::remove_if(attributes.begin(), attributes.end(), is_the_cores),
                     attributes.end());
    root_.attributes = std::move(attributes);
    return;
  }
  const Vacancy place = vacancy(path);
  entries_.emplace_back().attributes = std::move(attributes);
  fill(place, &entries_.back());
}

void Draft::add_dataset(std::string_view path, checkpoint::Dataset dataset,
                        hdf5::Attributes attributes, const void* data) {
  const Vacancy place = vacancy(path);
  demand(data != nullptr || dataset.size == 0, "the data is null");
  demand(std::none_of(attributes.begin(), attributes.end(), checkpoint::is_own_attribute),
         "dtype, shape and first_block are the format's own attributes; leave them out");
  const bool is_tensor = hdf5::find<std::string>(attributes, "type") == nullptr;
  demand(!is_tensor || dataset.dtype != DType::string, "a tensor cannot hold strings");
  const std::string_view bytes(static_cast<const char*>(data), dataset.size);
  const bool is_inline = !is_tensor && bytes.size() <= kLargestInline;
  const checkpoint::NodeId id =
      is_inline ? core_.add_inline(std::move(dataset), std::move(attributes), bytes)
                : core_.add_dataset(std::move(dataset), std::move(attributes));
  if (!is_inline) core_.write({bytes}, {});
  entries_.emplace_back().id = id;
  fill(place, &entries_.back());
}

void Draft::link(std::string_view path, std::string_view target) {
  const Vacancy place = vacancy(path);
  const Vacancy found = follow(target);
  demand(found.names.empty(), "the link's target is not there; add it first");
  std::unordered_set<const Entry*> seen;
  for (std::vector<const Entry*> below{found.group}; !below.empty();) {
    const Entry* entry = below.back();
    below.pop_back();
    demand(entry != place.group, "the link would close a cycle; store a reference instead");
    for (const auto& [name, child] : entry->children) {
      if (seen.insert(child).second) below.push_back(child);
    }
  }
  fill(place, found.group);
}

std::vector<checkpoint::Child> Draft::finish_children(const Entry& group, std::size_t depth) {
  checkpoint::check_limit(depth, checkpoint::kMaxDepth, "levels of nesting");
  std::vector<checkpoint::Child> children;
  for (const auto& [name, child] : group.children) {
    if (!child->id)
      child->id = core_.add_group(finish_children(*child, depth + 1), child->attributes);
    children.push_back({name, *child->id});
  }
  return children;
}

void Draft::commit() {
  const bool is_untyped = hdf5::find<std::string>(root_.attributes, "type") == nullptr;
  if (is_untyped && root_.item_count == 0 && root_.by_name.count(".value") != 0) {
    root_.attributes.push_back({"type", std::string("value")});
  }
  core_.set_root(finish_children(root_, 0), root_.attributes);
  core_.commit();
}

}  // namespace portackpt::library
