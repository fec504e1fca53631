// A checkpoint as one tree with whole tensors, whether their bytes lie in it, a base or shards.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "resolve/base.hpp"
#include "resolve/shards.hpp"

namespace portackpt::resolve {

// Bytes of a dataset, or of one box of it in C order. With null memory they are only verified.
struct Request {
  NodeId node;
  std::uint64_t start;
  std::uint64_t size;
  char* memory;
  const Box* box = nullptr;
};

// What a read has found damaged. The bytes that it gave for these nodes are not to be used.
struct Damage {
  std::vector<NodeId> nodes;
  std::string where;  // as in " in the shard a"; empty for the file that was named
};

// Opening checks the tree, and opens no other file. Many threads may use one at once.
class Checkpoint {
 public:
  // `storage` finds the base, and may be null for a file that has none.
  Checkpoint(std::shared_ptr<checkpoint::Reader> file, std::unique_ptr<Storage> storage);
  // Null if the directory has no index and does not look like a checkpoint either.
  static std::unique_ptr<Checkpoint> in_directory(std::unique_ptr<Storage> directory);

  const ResolvedTree& tree() const { return tree_; }
  // The file that holds the tree, and with it the inline datasets.
  const checkpoint::Reader& file() const { return *file_.reader; }
  // Null without that feature.
  const Base* base() const { return base_.get(); }
  const Shards* shards() const { return shards_.get(); }

  // Throws unless the other files are there. Until then, only the tree vouches for its sizes.
  void require_files() const;

  // Opens only the shards that the requests need, and verifies only the blocks that they touch.
  [[nodiscard]] Damage read(const std::vector<Request>& requests,
                            const checkpoint::ReadOptions& options) const;

  // Where a dataset lies in one piece, so that it can be mapped. Nothing if it is cut up,
  // compressed or a delta.
  std::optional<Stored> stored(NodeId node) const;
  // The room that a dataset takes in the checkpoint's own files. This opens its shards, but no
  // base.
  std::uint64_t stored_size(NodeId node) const;

 private:
  class Batches;
  Checkpoint(Member file, std::unique_ptr<Storage> storage);
  Stored find(NodeId unsharded) const;
  void route(const Request& request, const checkpoint::ReadOptions& options,
             Batches& batches) const;

  std::unique_ptr<Storage> storage_;
  Member file_;
  ResolvedTree tree_;
  std::unique_ptr<const Base> base_;
  std::unique_ptr<const Shards> shards_;
};

}  // namespace portackpt::resolve
