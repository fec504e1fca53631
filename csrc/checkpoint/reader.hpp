#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "checkpoint/features.hpp"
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
  // A file that needs a feature other than the `known` ones is refused.
  explicit Reader(std::unique_ptr<io::Source> source, const Features& known = {});

  const Tree& tree() const { return tree_; }
  const Features& features() const { return features_; }
  const Dataset& dataset(NodeId node) const;
  std::string_view inline_bytes(const Dataset& dataset) const;
  std::string_view metadata() const { return {metadata_.get(), metadata_size_}; }
  std::uint64_t block_size() const { return block_size_; }
  // The table's entries for the dataset's blocks, as they are stored.
  std::string_view checksums(const Dataset& dataset) const;

  // Returns the nodes that failed their checksums; what was read for those is not to be used.
  // A comparison also returns those that differ.
  [[nodiscard]] std::vector<NodeId> read(const std::vector<ReadRequest>& requests,
                                         const ReadOptions& options) const;

  // A new copy-on-write mapping of the file, or null if the source has none.
  io::Memory map() const { return source_->map(); }

 private:
  class Reading;
  void check_orders() const;
  void find_checksums();

  std::unique_ptr<io::Source> source_;
  io::Memory metadata_;
  std::size_t metadata_size_ = 0;
  Tree tree_;
  Features features_;
  std::string_view checksums_;
  std::uint64_t block_size_ = 0;
};

}  // namespace portackpt::checkpoint
