// Reads extents of a file in parallel, summing block checksums on the way.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <vector>

#include "checkpoint/blocks.hpp"
#include "codec/chunk.hpp"
#include "io/file.hpp"
#include "io/parallel.hpp"

namespace portackpt::checkpoint {

// A compressed chunk. It is read, verified and decoded whole.
struct ChunkRead {
  codec::ChunkSize size;
  std::uint32_t checksum;
  // These two have the addresses that the bytes would have if the dataset were not compressed.
  std::uint64_t begin;
  Extent<char> wanted;
};

// With null memory, the bytes are only summed. Of a chunk's, only `begin` and `end` count.
struct ReadExtent : Extent<char> {
  const ChunkRead* chunk = nullptr;

  std::uint64_t decoded_size() const { return chunk != nullptr ? chunk->size.used : end - begin; }
  std::uint64_t wanted_size() const {
    return chunk != nullptr ? chunk->wanted.end - chunk->wanted.begin : end - begin;
  }
};

struct ReadOptions {
  bool verify = true;  // a compressed chunk is verified in any case
  // Whether cold bytes stay in the page cache. By default they do if the file fits well in memory.
  std::optional<bool> keep_cached;
  io::Progress progress;
  // Each request is a whole dataset of float32, and its memory takes that as bfloat16. One that
  // has a value too large for that is returned with the damaged ones.
  bool to_bfloat16 = false;
  // The memory is compared with the file, and is not written.
  bool compares = false;
  // A large read that only copies or verifies may use the source's view. That borrows a signal
  // handler, so this is for code that is never unloaded.
  bool may_view = false;
};

// The datasets that a comparison has found to differ, that rounding has overflowed, or that have a
// damaged chunk, by their addresses. Threads share it.
class Differences {
 public:
  void add(std::uint64_t dataset) {
    const std::lock_guard<std::mutex> lock(mutex_);
    datasets_.insert(dataset);
  }

  bool empty() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return datasets_.empty();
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
