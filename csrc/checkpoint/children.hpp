// Finds a group's child by its name.
#pragma once

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "checkpoint/tree.hpp"

namespace portackpt::checkpoint {

// Null if there is none. It looks at each child, so many searches need a ChildIndex.
inline const Child* find_child(const Node& group, std::string_view name) {
  for (const Child& child : group.children) {
    if (child.name == name) return &child;
  }
  return nullptr;
}

class ChildIndex {
 public:
  // `nodes` is a Tree or its like, and has to outlive the index.
  template <typename Nodes>
  explicit ChildIndex(const Nodes& nodes) {
    for (NodeId id = 0; id < nodes.size(); ++id) {
      const Node& group = nodes[id];
      if (group.children.size() < kLargeGroup) continue;
      auto& index = large_groups_[&group];
      index.reserve(group.children.size());
      for (const Child& child : group.children) index.emplace(child.name, &child);
    }
  }

  const Child* find(const Node& group, std::string_view name) const {
    if (group.children.size() < kLargeGroup) return find_child(group, name);
    const auto& index = large_groups_.at(&group);
    const auto found = index.find(name);
    return found != index.end() ? found->second : nullptr;
  }

  // Follows the names of `path` exactly, from the root. Null if they lead nowhere.
  template <typename Nodes>
  const Child* follow(const Nodes& nodes, std::string_view path) const {
    const Child* child = nullptr;
    for (std::size_t at = 0, end = 0; at <= path.size(); at = end + 1) {
      end = std::min(path.find('/', at), path.size());
      child = find(child != nullptr ? nodes[child->node] : nodes.root(), path.substr(at, end - at));
      if (child == nullptr) break;
    }
    return child;
  }

 private:
  static constexpr std::size_t kLargeGroup = 16;

  std::unordered_map<const Node*, std::unordered_map<std::string_view, const Child*>> large_groups_;
};

}  // namespace portackpt::checkpoint
