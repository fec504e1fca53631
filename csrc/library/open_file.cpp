#include "library/open_file.hpp"

#include <algorithm>
#include <set>

#include "library/vocabulary.hpp"

namespace portackpt::library {
namespace {

constexpr std::size_t kLargeGroup = 16;
constexpr std::size_t kListed = 8;  // names in one message

template <typename Call>
auto naming(const std::string& file, const Call& call) {
  try {
    return call();
  } catch (const Error& error) {
    throw Error(error.code(), file + ": " + error.what());
  }
}

std::string_view trimmed(std::string_view path) {
  while (!path.empty() && path.front() == '/') path.remove_prefix(1);
  while (!path.empty() && path.back() == '/') path.remove_suffix(1);
  return path;
}

std::string listed(const std::vector<std::string>& first, std::size_t total) {
  std::string text;
  for (const std::string& name : first) text.append(text.empty() ? "" : ", ").append(name);
  if (total > first.size()) text += " and " + std::to_string(total - first.size()) + " more";
  return total == 0 ? "nothing" : text;
}

}  // namespace

OpenFile::OpenFile(const std::string& name, const ReaderOptions& options)
    : name_(checked_file_name(name)),
      verifies_(options.verify),
      core_(naming(name, [&] { return checkpoint::Reader(io::native_file_system().open(name)); })) {
  for (NodeId id = 0; id <= root(); ++id) {
    if (node(id).children.size() < kLargeGroup) continue;
    auto& index = large_groups_[id];
    for (const checkpoint::Child& each : node(id).children) index.emplace(each.name, each.node);
  }
}

std::string_view OpenFile::type(NodeId id) const {
  if (const auto* type = hdf5::find<std::string>(node(id).attributes, "type")) return *type;
  return node(id).dataset ? "tensor" : "dict";
}

std::optional<NodeId> OpenFile::child(NodeId group, std::string_view name) const {
  if (node(group).children.size() >= kLargeGroup) {
    const auto& index = large_groups_.at(group);
    const auto found = index.find(name);
    return found != index.end() ? std::optional(found->second) : std::nullopt;
  }
  for (const checkpoint::Child& each : node(group).children) {
    if (each.name == name) return each.node;
  }
  return std::nullopt;
}

NodeId OpenFile::descend(std::string_view& path) const {
  NodeId id = root();
  // Takes the first `size` characters as one name, unless more must follow a dataset.
  const auto step = [&](std::size_t size) {
    std::string name(path.substr(0, size));
    std::replace(name.begin(), name.end(), '/', '.');
    const auto next = child(id, name);
    if (!next || (size < path.size() && node(*next).dataset)) return false;
    id = *next;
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
    for (const checkpoint::Child& each : node(parent).children) {
      if (each.node != id) continue;
      path = path.empty() ? each.name : join(each.name, path);
      id = parent;
    }
  }
  return path;
}

void OpenFile::read(const std::vector<checkpoint::ReadRequest>& requests,
                    const checkpoint::ReadOptions& options) const {
  const std::vector<NodeId> failed = naming(name_, [&] { return core_.read(requests, options); });
  if (failed.empty()) return;
  const std::set<NodeId> damaged(failed.begin(), failed.end());
  std::vector<std::string> paths;
  for (const NodeId id : damaged) {
    if (paths.size() < kListed) paths.push_back(path_of(id));
  }
  throw Error(ErrorCode::corrupt, name_ + ": the data of " + listed(paths, damaged.size()) +
                                      " fails its checksum; use another copy of the file, or turn "
                                      "verification off to take the damaged bytes");
}

void OpenFile::read(const std::vector<checkpoint::ReadRequest>& requests) const {
  checkpoint::ReadOptions options;
  options.verify = verifies_;
  read(requests, options);
}

std::shared_ptr<const void> OpenFile::map(NodeId id) const {
  const checkpoint::Dataset& dataset = core_.dataset(id);
  if (dataset.is_inline) {  // such bytes are not aligned
    const io::Memory copy = io::allocate_many({dataset.size}).front();
    read({{id, 0, dataset.size, copy.get()}});
    return copy;
  }
  checkpoint::ReadOptions options;
  options.verify = verifies_;
  options.keep_cached = true;
  read({{id, 0, dataset.size, nullptr}}, options);
  const std::lock_guard<std::mutex> lock(mapping_mutex_);
  if (!mapping_) mapping_ = core_.map();
  return {mapping_, mapping_.get() + dataset.offset};
}

void OpenFile::verify() const {
  std::vector<checkpoint::ReadRequest> requests;
  for (NodeId id = 0; id <= root(); ++id) {
    if (const auto& dataset = node(id).dataset) requests.push_back({id, 0, dataset->size, nullptr});
  }
  read(requests, {});
}

}  // namespace portackpt::library
