// Memory for tensors and for I/O buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace portackpt::io {

// What direct I/O needs of offsets, sizes and addresses.
constexpr std::uint64_t kPage = 4096;

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit) {
  return value / unit * unit;
}
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return round_down(value + unit - 1, unit);
}

using Memory = std::shared_ptr<char>;

// Uninitialised, aligned to kPage, and on huge pages when large.
Memory allocate(std::size_t size);

// Asks for huge pages under memory that another allocator has just handed out.
void prefer_huge_pages(char* start, std::size_t size);

// The same for new blocks from another allocator, which are about to be filled. Its headers have
// put small pages where two blocks meet, and those are replaced with a huge one.
void prefer_huge_pages(const std::vector<std::pair<char*, std::size_t>>& blocks);

// Hands the pages that malloc keeps after `free` back to the system, where the allocator allows it.
void release_freed_memory();

// One block for each size, aligned to 64 bytes (large ones to kPage). They lie side by side, so
// that huge pages cover all of them. A block keeps only the pages of 2 MiB that it touches alive.
std::vector<Memory> allocate_many(const std::vector<std::uint64_t>& sizes);

// A buffer for each worker of a parallel job, made on first use.
class WorkerBuffers {
 public:
  explicit WorkerBuffers(std::size_t workers) : buffers_(workers) {}
  char* get(std::size_t worker, std::size_t size);

 private:
  struct Buffer {
    Memory memory;
    std::size_t size = 0;
  };
  std::vector<Buffer> buffers_;
};

}  // namespace portackpt::io
