// Reads extents of a file in parallel, summing block checksums on the way.
#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/blocks.hpp"
#include "io/file.hpp"
#include "io/parallel.hpp"

namespace portackpt::checkpoint {

// With null memory, the bytes are only summed.
using ReadExtent = Extent<char>;

struct ReadOptions {
  bool verify = true;
  // Keeps cold bytes in the page cache, for a caller that will read them again.
  bool keep_cached = false;
  io::Progress progress;
};

void read_extents(io::Source& source, const std::vector<ReadExtent>& extents,
                  std::uint64_t block_size, const ReadOptions& options,
                  std::vector<std::uint32_t>& sums);

}  // namespace portackpt::checkpoint
