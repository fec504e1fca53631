// A file's tree as readers see it: each group that stands for a tensor is a dataset.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/tree.hpp"

namespace portackpt::resolve {

// Nodes keep their ids. Those that served only to describe a tensor stay, without a link to them.
class ResolvedTree {
 public:
  explicit ResolvedTree(const checkpoint::Tree& stored) : stored_(stored) {}

  std::size_t size() const { return stored_.size(); }
  checkpoint::NodeId root_id() const { return static_cast<checkpoint::NodeId>(size() - 1); }
  const checkpoint::Node& root() const { return (*this)[root_id()]; }
  const checkpoint::Node& operator[](checkpoint::NodeId id) const {
    return id < replaced_.size() && replaced_[id] ? *replaced_[id] : stored_[id];
  }

  // Throws if the node is a group.
  const checkpoint::Dataset& dataset(checkpoint::NodeId id) const;

  void replace(checkpoint::NodeId id, checkpoint::Node node);

 private:
  const checkpoint::Tree& stored_;
  std::vector<std::unique_ptr<const checkpoint::Node>> replaced_;
};

// The node's attribute `type`, or else the type that it has without one.
std::string_view type_of(const checkpoint::Node& node);

hdf5::Attributes without(hdf5::Attributes attributes,
                         std::initializer_list<std::string_view> names);

// Those of the dataset that a group stands for, given the group's. `locator` says where its bytes
// are. Nothing unless that is a dense tensor or an ndarray.
std::optional<hdf5::Attributes> dataset_attributes(const hdf5::Attributes& given,
                                                   std::string_view locator);

// The dataset that a group at `path` stands for. No size in `shape` is negative.
checkpoint::Dataset declared_dataset(std::string_view path, const std::string& dtype,
                                     const std::vector<std::int64_t>& shape);

}  // namespace portackpt::resolve
