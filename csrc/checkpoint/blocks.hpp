// Block checksums, summed piece by piece while each piece is in the processor's cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "io/crc32c.hpp"

namespace portackpt::checkpoint {

constexpr std::uint64_t kDefaultBlockSize = 256 << 10;

// Small enough that a piece is still in a core's own cache after it was copied.
constexpr std::uint64_t kPieceSize = 256 << 10;

constexpr bool is_block_size(std::uint64_t size) {
  return size >= 64 && size <= (16 << 20) && (size & (size - 1)) == 0;
}

constexpr std::uint64_t block_count(std::uint64_t size, std::uint64_t block_size) {
  return (size + block_size - 1) / block_size;
}

// Consecutive bytes of one dataset, and the memory that they come from or go to.
template <typename Byte>
struct Extent {
  std::uint64_t begin;  // in the file
  std::uint64_t end;
  Byte* memory;  // for the byte at `begin`
  std::uint64_t dataset_begin;
  std::uint64_t dataset_end;
  std::uint64_t first_sum;  // block n of the dataset is summed at first_sum + n, modulo 2^64
};

// As `first_sum`: the bytes have a checksum already.
constexpr std::uint64_t kNoSums = std::uint64_t{1} << 63;

// One task's contributions to block checksums.
class PartialSums {
 public:
  template <typename Byte>
  void add(const Extent<Byte>& extent, std::uint64_t block_size, std::uint64_t offset,
           std::string_view bytes) {
    if (extent.first_sum == kNoSums) return;
    add(extent, block_size, offset, offset + bytes.size(), [&](std::uint64_t at, std::size_t size) {
      return io::crc32c(bytes.substr(at - offset, size));
    });
  }

  // Calls `sum_of(offset, size)` for each part of the range that lies in one block.
  template <typename Byte, typename Sum>
  void add(const Extent<Byte>& extent, std::uint64_t block_size, std::uint64_t offset,
           std::uint64_t end, const Sum& sum_of) {
    while (offset < end) {
      const std::uint64_t block = (offset - extent.dataset_begin) / block_size;
      const std::uint64_t block_end =
          std::min(extent.dataset_begin + (block + 1) * block_size, extent.dataset_end);
      const std::uint64_t stop = std::min(end, block_end);
      const std::uint32_t sum = sum_of(offset, stop - offset);
      parts_.push_back({extent.first_sum + block, io::crc32c_shift(sum, block_end - stop)});
      offset = stop;
    }
  }

  void merge_into(std::vector<std::uint32_t>& sums) const {
    for (const Part& part : parts_) sums[part.index] ^= part.value;
  }

 private:
  struct Part {
    std::uint64_t index;
    std::uint32_t value;
  };
  std::vector<Part> parts_;
};

}  // namespace portackpt::checkpoint
