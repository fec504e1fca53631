// The tree of groups and datasets. The reader and the writer both build theirs through Tree::add,
// so the writer cannot produce a tree that the reader refuses.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <portackpt/dtype.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "hdf5/attribute.hpp"
#include "hdf5/dataspace.hpp"

namespace portackpt::checkpoint {

// spec/format.md, "Limits".
constexpr std::size_t kMaxDepth = 250;
constexpr std::size_t kMaxNodes = 1 << 24;
constexpr std::size_t kMaxNameSize = 4096;
constexpr std::size_t kMaxPathSize = 1 << 16;
constexpr std::size_t kMaxRank = 64;
constexpr std::size_t kMaxAttributes = 64;
constexpr std::uint64_t kMaxMetadataSize = std::uint64_t{1} << 31;
constexpr std::uint64_t kBaseInlineSize = 1 << 27;  // more is allowed as the headers grow
constexpr std::uint64_t kMaxDatasetSize = std::uint64_t{1} << 56;

// Throws the limit error for `what` if `found` is over `limit`.
void check_limit(std::uint64_t found, std::uint64_t limit, const char* what);

// Part of Tree::add, for a caller that adds its node only later.
void check_attributes(const hdf5::Attributes& attributes);

using NodeId = std::uint32_t;

struct Child {
  std::string name;
  NodeId node;
};

class Chunks;

struct Dataset {
  DType dtype = DType::uint8;
  std::uint32_t item_size = 1;
  hdf5::Shape shape;
  std::uint64_t size = 0;
  // Inline bytes lie in the metadata, under its checksum; the others have a checksum per block.
  bool is_inline = false;
  std::uint64_t offset = 0;  // from the start of the metadata if inline, else of the file
  std::uint64_t first_block = 0;
  std::shared_ptr<Chunks> chunks;  // if it is compressed
};

// `text_size` is the size of each string, for DType::string.
Dataset make_dataset(DType dtype, hdf5::Shape shape, std::uint32_t text_size = 0);

struct Node {
  hdf5::Attributes attributes;
  std::vector<Child> children;
  std::optional<Dataset> dataset;  // a group has none
};

// Valid UTF-8 without NULs.
bool is_text(std::string_view text);

inline bool is_name(std::string_view name) {
  return !name.empty() && name != "." && is_text(name) && name.find('/') == std::string_view::npos;
}

inline bool is_reserved(std::string_view name) { return !name.empty() && name.front() == '.'; }

inline bool continues_paths(std::string_view name) {
  return !is_reserved(name) || name == ".value" || name == ".position";
}

// The contents of a group's `.order` dataset; nothing if its children are in the default order.
std::optional<std::string> explicit_order(const std::vector<Child>& children);

// Children come before their parents, so there are no cycles, and the root is last.
class Tree {
 public:
  void reserve(std::size_t count);
  NodeId add(Node node);
  // Checks what can only be known once the root is there.
  void finish() const;

  std::size_t size() const { return nodes_.size(); }
  const Node& operator[](NodeId id) const { return nodes_.at(id); }
  // For saying where a dataset's bytes lie, which may be known only later.
  Dataset& dataset(NodeId id) { return nodes_.at(id).dataset.value(); }
  const Node& root() const { return nodes_.back(); }
  std::uint32_t links_to(NodeId id) const { return counts_[id].links; }

 private:
  struct Counts {
    std::uint32_t links = 0;
    std::uint32_t depth = 0;
    std::uint64_t longest_path = 0;
    std::uint64_t paths = 1;  // to it and below it
    std::uint64_t path_bytes = 0;
  };
  std::vector<Node> nodes_;
  std::vector<Counts> counts_;
  std::uint64_t name_bytes_ = 0;
};

}  // namespace portackpt::checkpoint
