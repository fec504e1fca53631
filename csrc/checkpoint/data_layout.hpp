// Gives datasets their places in the data and in the table of checksums.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "checkpoint/chunks.hpp"
#include "checkpoint/envelope.hpp"
#include "checkpoint/write_data.hpp"

namespace portackpt::checkpoint {

// Consecutive bytes of one dataset that are to be written.
struct Part {
  NodeId node;
  std::uint64_t start;
  std::string_view bytes;
};

struct DataLayout {
  // From this size on a dataset starts on a page, so direct I/O can read it in place.
  static constexpr std::uint64_t kPageAlignedFrom = 256 << 10;

  void add_checksums(Dataset& dataset) {
    dataset.first_block = checksums.size();
    const std::uint64_t count = checksums.size() + checksum_count(dataset, block_size);
    check_limit(4 * count, kMaxMetadataSize, "bytes of checksums");
    checksums.resize(count);
  }

  // A compressed dataset then grows chunk by chunk.
  void place(Dataset& dataset) {
    const bool is_large = dataset.size >= kPageAlignedFrom && !dataset.chunks;
    dataset.offset = io::round_up(end, is_large ? io::kPage : 64);
    end = dataset.offset + (dataset.chunks ? 0 : dataset.size);
  }

  std::uint64_t block_size;
  std::vector<std::uint32_t> checksums = {};
  std::uint64_t end = kHeadSize;
};

// For a dataset that lies at `address`, and is not compressed.
inline WriteExtent extent_of(const Part& part, const Dataset& dataset, std::uint64_t address) {
  const std::uint64_t begin = address + part.start;
  return {begin,   begin + part.bytes.size(), part.bytes.data(),
          address, address + dataset.size,    dataset.first_block};
}

}  // namespace portackpt::checkpoint
