#include "library/open_file.hpp"

#include <algorithm>
#include <set>

#include "library/vocabulary.hpp"
#include "resolve/local.hpp"
#include "resolve/messages.hpp"

namespace portackpt::library {
namespace {

using resolve::kListed;
using resolve::listed;

template <typename Call>
auto naming(const std::string& file, const Call& call) {
  try {
    return call();
  } catch (const Error& error) {
    if (std::string_view(error.what()).rfind(file + ": ", 0) == 0) throw;
    throw Error(error.code(), file + ": " + error.what());
  }
}

std::string_view trimmed(std::string_view path) {
  while (!path.empty() && path.front() == '/') path.remove_prefix(1);
  while (!path.empty() && path.back() == '/') path.remove_suffix(1);
  return path;
}

// Callers set memory aside by what `info` says, so the other files have to vouch for that at once.
std::unique_ptr<resolve::Checkpoint> open_whole(const std::string& name, const std::string& base) {
  auto opened = resolve::open_local(io::native_file_system(), name, checked_file_name(base));
  opened->require_files();
  return opened;
}

}  // namespace

OpenFile::OpenFile(const std::string& name, const ReaderOptions& options)
    : name_(checked_file_name(name)),
      verifies_(options.verify),
      core_(naming(name, [&] { return open_whole(name, options.base); })),
      tree_(naming(name, [&] {
        return std::make_unique<const UnfoldedTree>(
            core_->tree(), [this](const resolve::Request& column) { read({column}); });
      })) {}

const checkpoint::Node& OpenFile::node(NodeId id) const {
  return *naming(name_, [&] { return &(*tree_)[id]; });
}

NodeId OpenFile::descend(std::string_view& path) const {
  NodeId id = root();
  // Takes the first `size` characters as one name, unless more must follow a dataset.
  const auto step = [&](std::size_t size) {
    std::string name(path.substr(0, size));
    std::replace(name.begin(), name.end(), '/', '.');
    const checkpoint::Child* next = naming(name_, [&] { return tree_->child(id, name); });
    if (next == nullptr || (size < path.size() && node(next->node).dataset)) return false;
    id = next->node;
    path.remove_prefix(std::min(size + 1, path.size()));
    return true;
  };
  while (!path.empty()) {
    if (step(std::min(path.find('/'), path.size()))) continue;
    std::size_t size = std::min(path.size(), checkpoint::kMaxNameSize);
    const auto is_boundary = [&] {
      return size == path.size() || path[size] == '/' || path[size] == '.';
    };
    while (size > 0 && !(is_boundary() && step(size))) --size;
    if (size == 0) break;
  }
  return id;
}

std::optional<NodeId> OpenFile::find(std::string_view path) const {
  path = trimmed(path);
  const NodeId id = descend(path);
  return path.empty() ? std::optional(id) : std::nullopt;
}

NodeId OpenFile::at(std::string_view path) const {
  path = trimmed(path);
  std::string_view rest = path;
  const NodeId id = descend(rest);
  if (rest.empty()) return id;
  std::vector<std::string> names;
  std::size_t total = 0;
  for (const checkpoint::Child& each : node(id).children) {
    if (checkpoint::is_reserved(each.name) && each.name != ".value") continue;
    if (++total <= kListed) names.push_back(each.name);
  }
  throw Error(ErrorCode::mismatch, name_ + ": there is no " + std::string(path) + "; " +
                                       shown(trimmed(path.substr(0, path.size() - rest.size()))) +
                                       " holds " + listed(names, total) + ", so check the path");
}

void OpenFile::refuse(std::string_view path, NodeId id, const std::string& wanted) const {
  std::string found = "of type " + std::string(type(id));
  if (const auto& data = node(id).dataset; data && (is_tensor(type(id)) || !data->shape.empty())) {
    found += ", " + describe(data->dtype, {data->shape.begin(), data->shape.end()});
  }
  throw Error(ErrorCode::mismatch, name_ + ": " + shown(path) + " is " + found +
                                       ", but was read as " + wanted +
                                       "; check the path, or ask for what it holds");
}

// Parents come later than their children, so one pass reaches the root.
std::string OpenFile::path_of(NodeId id) const {
  std::string path;
  for (NodeId parent = id + 1; parent <= root(); ++parent) {
    for (const checkpoint::Child& each : core_->tree()[parent].children) {
      if (each.node != id) continue;
      path = path.empty() ? each.name : join(each.name, path);
      id = parent;
    }
  }
  return path;
}

void OpenFile::read(const std::vector<resolve::Request>& requests,
                    const checkpoint::ReadOptions& options) const {
  const resolve::Damage damage = naming(name_, [&] { return core_->read(requests, options); });
  if (damage.nodes.empty()) return;
  const std::set<NodeId> damaged(damage.nodes.begin(), damage.nodes.end());
  std::vector<std::string> paths;
  for (const NodeId id : damaged) {
    if (paths.size() < kListed) paths.push_back(path_of(id));
  }
  throw Error(ErrorCode::corrupt, name_ + ": the data of " + listed(paths, damaged.size()) +
                                      damage.where +
                                      " fails its checksum; use another copy of the file, or turn "
                                      "verification off to take the damaged bytes");
}

void OpenFile::read(const std::vector<resolve::Request>& requests) const {
  checkpoint::ReadOptions options;
  options.verify = verifies_;
  std::vector<resolve::Request> stored;
  std::vector<resolve::Box> boxes(requests.size());
  for (resolve::Request each : requests) {
    if (tree_->redirect(each, boxes[stored.size()])) stored.push_back(each);
  }
  read(stored, options);
}

std::shared_ptr<const void> OpenFile::map(NodeId id) const {
  const std::uint64_t size = node(id).dataset.value().size;
  const std::optional<resolve::Stored> stored =
      tree_->is_cell(id) ? std::nullopt : naming(name_, [&] { return core_->stored(id); });
  // Chunks have to be put together, and inline bytes are not aligned.
  if (!stored || stored->member->reader->dataset(stored->node).is_inline) {
    const io::Memory copy = io::allocate_many({size}).front();
    read({{id, 0, size, copy.get()}});
    return copy;
  }
  checkpoint::ReadOptions options;
  options.verify = verifies_;
  options.keep_cached = true;
  read({{id, 0, size, nullptr}}, options);
  const checkpoint::Reader& file = *stored->member->reader;
  const std::lock_guard<std::mutex> lock(mapping_mutex_);
  io::Memory& mapping = mappings_[stored->member];
  if (!mapping) naming(name_, [&] { stored->member->blame([&] { mapping = file.map(); }); });
  return {mapping, mapping.get() + file.dataset(stored->node).offset};
}

void OpenFile::verify() const {
  std::vector<resolve::Request> requests;
  for (NodeId id = 0; id <= root(); ++id) {
    const auto& dataset = core_->tree()[id].dataset;
    if (dataset) requests.push_back({id, 0, dataset->size, nullptr});
  }
  read(requests, {});
  naming(name_, [&] { tree_->check_indexes(); });
}

}  // namespace portackpt::library
