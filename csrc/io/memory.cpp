#include "io/memory.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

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

#ifdef _WIN32
// Large pages need a privilege that processes do not usually have.
Memory map_pages(std::size_t size) {
  void* base = VirtualAlloc(nullptr, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (base == nullptr) throw std::bad_alloc();
  return {static_cast<char*>(base), [](char* start) { VirtualFree(start, 0, MEM_RELEASE); }};
}

std::uint64_t system_page() { return kPage; }
void release_pages(char* start, std::size_t size) { VirtualFree(start, size, MEM_DECOMMIT); }
#else
Memory map_pages(std::size_t size) {
  const std::size_t mapped = size + kHugePage;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  char* start = static_cast<char*>(base);
  start += round_up(address_of(start), kHugePage) - address_of(start);
  prefer_huge_pages(start, size);
  return {start, [base, mapped](char*) { munmap(base, mapped); }};
}

std::uint64_t system_page() { return static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)); }

void release_pages(char* start, std::size_t size) {
#ifdef __APPLE__
  madvise(start, size, MADV_FREE);  // there, MADV_DONTNEED keeps the contents
#else
  madvise(start, size, MADV_DONTNEED);
#endif
}
#endif

// A share of `arena` whose whole pages go back to the system when it is dropped.
Memory region_of(const Memory& arena, std::uint64_t begin, std::uint64_t end) {
  return {arena.get() + begin, [arena, size = end - begin](char* start) {
            static const std::uint64_t page = system_page();
            const std::uint64_t skipped = round_up(address_of(start), page) - address_of(start);
            if (size >= skipped + page) {
              release_pages(start + skipped, round_down(size - skipped, page));
            }
          }};
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] char* start, [[maybe_unused]] std::size_t size) {
#ifdef MADV_HUGEPAGE
  const std::uint64_t into_page = address_of(start) % system_page();
  madvise(start - into_page, size + into_page, MADV_HUGEPAGE);
#endif
}

Memory allocate(std::size_t size) {
  return size < kHugePage ? allocate_aligned(size, kPage) : map_pages(size);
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
