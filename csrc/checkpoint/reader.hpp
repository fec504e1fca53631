#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "checkpoint/read_data.hpp"
#include "checkpoint/tree.hpp"
#include "io/file.hpp"

namespace portackpt::checkpoint {

// Bytes of one dataset. With null memory they are only verified.
struct ReadRequest {
  NodeId node;
  std::uint64_t start;
  std::uint64_t size;
  char* memory;
};

// A sealed file. All of its metadata is checked on opening. Many threads may use it at once.
class Reader {
 public:
  // `is_index` says that the caller knows the feature `shards`.
  explicit Reader(std::unique_ptr<io::Source> source, bool is_index = false);

  const Tree& tree() const { return tree_; }
  const Dataset& dataset(NodeId node) const;
  std::string_view inline_bytes(const Dataset& dataset) const;

  // Returns the nodes that failed their checksums; what was read for those is not to be used.
  [[nodiscard]] std::vector<NodeId> read(const std::vector<ReadRequest>& requests,
                                         const ReadOptions& options) const;

  // A new copy-on-write mapping of the file, or null if the source has none.
  io::Memory map() const { return source_->map(); }

 private:
  void check_orders() const;
  void find_checksums();

  std::unique_ptr<io::Source> source_;
  io::Memory metadata_;
  Tree tree_;
  std::string_view checksums_;
  std::uint64_t block_size_ = 0;
};

}  // namespace portackpt::checkpoint
