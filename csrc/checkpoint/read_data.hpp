// Reads extents of a file in parallel, summing block checksums on the way.
#pragma once

#include <cstdint>
#include <optional>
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
  // Each request is a whole dataset of float32, and its memory takes that as bfloat16.
  bool to_bfloat16 = false;
};

void read_extents(io::Source& source, const std::vector<ReadExtent>& extents,
                  std::uint64_t block_size, const ReadOptions& options,
                  std::vector<std::uint32_t>& sums);

}  // namespace portackpt::checkpoint
