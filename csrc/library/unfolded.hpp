// A checkpoint's tree, in which a sequence that is stored as columns has rows (spec/columns.md).
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <unordered_map>

#include "checkpoint/children.hpp"
#include "resolve/checkpoint.hpp"

namespace portackpt::library {

using checkpoint::NodeId;

// A cell has an id above the root's, and is made when it is first asked for. Many threads may use
// one tree at once.
class UnfoldedTree {
 public:
  using Read = std::function<void(const resolve::Request&)>;

  // Checks the columns, and reads none of them yet.
  UnfoldedTree(const resolve::ResolvedTree& stored, Read read);

  const checkpoint::Node& operator[](NodeId id) const;
  // Null if there is none.
  const checkpoint::Child* child(NodeId group, std::string_view name) const;
  bool is_cell(NodeId id) const { return id >= stored_.size(); }

  // Turns a request for a cell into one for its column, or else serves it and returns false.
  bool redirect(resolve::Request& request, resolve::Box& room) const;
  void check_indexes() const;

  // What the limit on paths allows, for a caller that goes through all of them.
  std::uint64_t largest_size() const { return largest_size_; }

 private:
  struct Column {
    std::uint64_t rows = 0;
    NodeId first = 0;  // the id of its first cell; the groups of their tensor records follow them
    std::vector<NodeId> sources;
    std::vector<std::uint32_t> index;
    std::uint64_t held_from = 0;  // the bytes that were read last
    std::string held;
  };

  std::uint64_t add_column(NodeId id);
  std::pair<NodeId, std::uint64_t> place_of(NodeId cell) const;
  const std::vector<std::uint32_t>& index_of(NodeId gather) const;
  NodeId cell_at(NodeId column, std::uint64_t row) const;
  checkpoint::Node make_sequence(NodeId id) const;
  checkpoint::Node make_cell(NodeId id) const;

  const resolve::ResolvedTree& stored_;
  checkpoint::ChildIndex children_;
  Read read_;
  std::uint64_t next_id_;
  std::uint64_t cost_ = 0;
  std::map<NodeId, std::uint64_t> paid_;  // the bytes of each dataset of a column
  std::uint64_t largest_size_ = UINT64_MAX;
  std::map<NodeId, NodeId> by_first_;

  mutable std::mutex mutex_;
  mutable std::unordered_map<NodeId, Column> columns_;
  mutable std::unordered_map<NodeId, checkpoint::Node> made_;
};

}  // namespace portackpt::library
