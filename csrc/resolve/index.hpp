// The index of a sharded checkpoint: spec/sharded.md. One that is read describes whole tensors.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "resolve/member.hpp"
#include "resolve/resolved_tree.hpp"
#include "resolve/tiling.hpp"

namespace portackpt::resolve {

constexpr const char* kIndexName = "index.h5";

struct ShardedTensor {
  std::string key;
  // Tensors that are cut alike share the first of these, and those placed alike the second.
  std::shared_ptr<const Tiling> tiling;
  std::shared_ptr<const std::vector<std::uint32_t>> shards;  // of each chunk, a place in `files`
};

struct Index {
  NodeId table = 0;  // the group `.shards`
  std::vector<std::string> files;
  std::vector<std::uint64_t> sizes;  // of the files, if it gives them
  std::vector<std::string> keys;
  std::vector<std::string> paths;
  std::map<NodeId, ShardedTensor> tensors;
};

bool is_shard_name(std::string_view name);

// What a chunk is called in its shard. `key` is escaped.
std::string chunk_name(std::string_view key, const hdf5::Shape& start);

// Turns each `sharded` of the tree into the dataset that it stands for, and unlinks the table.
Index read_index(const Member& file, ResolvedTree& tree);

}  // namespace portackpt::resolve
