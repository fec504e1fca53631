#include "io/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

namespace portackpt::io {
namespace {

constexpr std::uint64_t kHugePage = 2 << 20;
constexpr std::uint64_t kLargeBlock = 256 << 10;

std::uint64_t address_of(const char* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

Memory allocate_aligned(std::size_t size, std::size_t alignment) {
  const std::align_val_t aligned{alignment};
  return {static_cast<char*>(::operator new(size, aligned)),
          [aligned](char* memory) { ::operator delete(memory, aligned); }};
}

// A share of `arena` whose whole pages go back to the system when it is dropped.
Memory region_of(const Memory& arena, std::uint64_t begin, std::uint64_t end) {
  return {arena.get() + begin, [arena, size = end - begin](char* start) {
            static const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
            const std::uint64_t skipped = round_up(address_of(start), page) - address_of(start);
            if (size >= skipped + page) {
              madvise(start + skipped, round_down(size - skipped, page), MADV_DONTNEED);
            }
          }};
}

}  // namespace

Memory allocate(std::size_t size) {
  if (size < kHugePage) return allocate_aligned(size, kPage);
  const std::size_t mapped = size + kHugePage;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  char* start = static_cast<char*>(base);
  start += round_up(address_of(start), kHugePage) - address_of(start);
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);
#endif
  return {start, [base, mapped](char*) { munmap(base, mapped); }};
}

std::vector<Memory> allocate_many(const std::vector<std::uint64_t>& sizes) {
  std::vector<std::uint64_t> offsets;
  std::uint64_t total = 0;
  for (const std::uint64_t size : sizes) {
    offsets.push_back(round_up(total, size >= kLargeBlock ? kPage : 64));
    total = offsets.back() + size;
    if (size >= std::uint64_t{1} << 60 || total >= std::uint64_t{1} << 60) throw std::bad_alloc();
  }
  std::vector<Memory> blocks;
  if (total < kHugePage) {
    for (const std::uint64_t size : sizes) {
      blocks.push_back(allocate_aligned(size, size >= kLargeBlock ? kPage : 64));
    }
    return blocks;
  }
  const Memory arena = allocate(total);
  for (std::size_t first = 0, last = 0; first < sizes.size(); first = ++last) {
    while (last + 1 < sizes.size() && sizes[last] < kLargeBlock && sizes[last + 1] < kLargeBlock &&
           offsets[last + 1] - offsets[first] < kHugePage) {
      ++last;
    }
    const Memory region = region_of(arena, offsets[first], offsets[last] + sizes[last]);
    for (std::size_t i = first; i <= last; ++i) {
      blocks.emplace_back(region, arena.get() + offsets[i]);
    }
  }
  return blocks;
}

char* WorkerBuffers::get(std::size_t worker, std::size_t size) {
  Buffer& buffer = buffers_[worker];
  if (buffer.size < size) buffer = {allocate(size), size};
  return buffer.memory.get();
}

}  // namespace portackpt::io
