// The feature `shards`: opens the shards of an index as they are needed, and finds their chunks.
#pragma once

#include <atomic>
#include <optional>

#include "checkpoint/children.hpp"
#include "resolve/base.hpp"
#include "resolve/index.hpp"
#include "resolve/lazy.hpp"
#include "resolve/storage.hpp"

namespace portackpt::resolve {

// Nothing if the directory has none and does not look like a checkpoint either.
std::optional<Member> open_index(Storage& directory);

class Shards {
 public:
  // Turns each `sharded` of the tree into the dataset that it stands for.
  Shards(const Member& index, ResolvedTree& tree, Storage& directory);

  const Index& index() const { return index_; }
  // Lists the directory. After this, no tensor is larger than the files that hold it allow.
  void require() const;
  // Null for a node that the index holds itself.
  const ShardedTensor* tensor(NodeId node) const;
  // Opens the chunk's shard if need be.
  Stored find(NodeId tensor, std::size_t chunk) const;

 private:
  struct Shard {
    explicit Shard(Member opened)
        : member(std::move(opened)), tree(member.reader->tree()), chunks(member.reader->tree()) {}
    Member member;
    ResolvedTree tree;
    checkpoint::ChildIndex chunks;
    std::unique_ptr<const Base> base;  // another of the shards
  };
  const Shard& shard(std::size_t number) const;
  Member listed_base(const Pin& pin) const;
  std::unique_ptr<Shard> open(const std::string& name) const;

  const ResolvedTree& tree_;
  Storage& directory_;
  bool is_compressed_;
  Index index_;
  std::vector<Lazy<Shard>> shards_;
  mutable std::atomic<std::size_t> open_count_{0};
};

}  // namespace portackpt::resolve
