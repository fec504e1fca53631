// Reads extents of a file in parallel, summing block checksums on the way.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <vector>

#include "checkpoint/blocks.hpp"
#include "io/file.hpp"
#include "io/parallel.hpp"

namespace portackpt::checkpoint {

// With null memory, the bytes are only summed.
using ReadExtent = Extent<char>;

struct ReadOptions {
  bool verify = true;
  // Whether cold bytes stay in the page cache. By default they do if the file fits well in memory.
  std::optional<bool> keep_cached;
  io::Progress progress;
  // Each request is a whole dataset of float32, and its memory takes that as bfloat16. One that
  // has a value too large for that is returned with the damaged ones.
  bool to_bfloat16 = false;
  // The memory is compared with the file, and is not written.
  bool compares = false;
};

// The datasets that a comparison has found to differ, or that rounding has overflowed, by their
// addresses. Threads share it.
class Differences {
 public:
  void add(std::uint64_t dataset) {
    const std::lock_guard<std::mutex> lock(mutex_);
    datasets_.insert(dataset);
  }

  bool has(std::uint64_t dataset) const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return datasets_.count(dataset) != 0;
  }

 private:
  mutable std::mutex mutex_;
  std::unordered_set<std::uint64_t> datasets_;
};

void read_extents(io::Source& source, const std::vector<ReadExtent>& extents,
                  std::uint64_t block_size, const ReadOptions& options,
                  std::vector<std::uint32_t>& sums, Differences& differences);

}  // namespace portackpt::checkpoint
