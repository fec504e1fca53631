#include "io/memory.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <map>
#include <new>

#include "io/machine.hpp"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace portackpt::io {
namespace {

constexpr std::uint64_t kHugePage = 2 << 20;
constexpr std::uint64_t kLargeBlock = 256 << 10;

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

// Consecutive pages of kHugePage, each of which goes back to the system on its own.
std::vector<Memory> map_separable_pages(std::size_t count) {
  const Memory all = map_pages(count * kHugePage);
  std::vector<Memory> pages;
  for (std::size_t i = 0; i < count; ++i) {
    pages.emplace_back(all.get() + i * kHugePage,
                       [all](char* start) { VirtualFree(start, kHugePage, MEM_DECOMMIT); });
  }
  return pages;
}
#else
std::uint64_t address_of(const char* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

// Unmapping a hole fails if the process has too many mappings. Then only the addresses stay.
void unmap(char* start, std::size_t size) {
  if (size != 0 && munmap(start, size) != 0) madvise(start, size, MADV_DONTNEED);
}

// `size` is a multiple of the system's page.
char* map_aligned(std::size_t size) {
  const std::size_t mapped = size + kHugePage;
  void* found = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (found == MAP_FAILED) throw std::bad_alloc();
  char* base = static_cast<char*>(found);
  const std::size_t skipped = round_up(address_of(base), kHugePage) - address_of(base);
  unmap(base, skipped);
  unmap(base + skipped + size, kHugePage - skipped);
  prefer_huge_pages(base + skipped, size);
  return base + skipped;
}

std::uint64_t system_page() { return static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)); }

Memory map_pages(std::size_t size) {
  size = round_up(size, system_page());
  return {map_aligned(size), [size](char* start) { unmap(start, size); }};
}

std::vector<Memory> map_separable_pages(std::size_t count) {
  char* base = map_aligned(count * kHugePage);
  std::vector<Memory> pages;
  pages.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    pages.emplace_back(base + i * kHugePage, [](char* start) { unmap(start, kHugePage); });
  }
  return pages;
}
#endif

}  // namespace

void prefer_huge_pages([[maybe_unused]] char* start, [[maybe_unused]] std::size_t size) {
#ifdef MADV_HUGEPAGE
  const std::uint64_t into_page = address_of(start) % system_page();
  madvise(start - into_page, size + into_page, MADV_HUGEPAGE);
#endif
}

void prefer_huge_pages([[maybe_unused]] const std::vector<std::pair<char*, std::size_t>>& blocks) {
#ifdef __linux__
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, from Linux 6.1. It ignores the system's setting.
  std::map<char*, std::size_t> shared;  // how much the blocks cover of each page that none fills
  for (const auto& [start, size] : blocks) {
    if (size >= kHugePage) prefer_huge_pages(start, size);
    const std::size_t skipped = address_of(start) % kHugePage;
    const std::size_t head = std::min<std::size_t>(size, (kHugePage - skipped) % kHugePage);
    const std::size_t tail = (size - head) % kHugePage;
    shared[start - skipped] += head;
    shared[start + size - tail] += tail;
  }
  if (!has_huge_pages()) return;
  for (const auto& [page, covered] : shared) {
    if (covered < kHugePage / 16 * 15) continue;
    prefer_huge_pages(page, kHugePage);
    madvise(page, kHugePage, kCollapse);
  }
#endif
}

void release_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

Memory allocate(std::size_t size) {
  return size < kHugePage ? allocate_aligned(size, kPage) : map_pages(size);
}

std::vector<Memory> allocate_many(const std::vector<std::uint64_t>& sizes) {
  // Small ones lie together. Strewn among the large ones, each would keep a page of theirs alive.
  std::vector<std::uint64_t> offsets(sizes.size());
  std::uint64_t total = 0;
  for (const bool large : {false, true}) {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      if ((sizes[i] >= kLargeBlock) != large) continue;
      offsets[i] = round_up(total, large ? kPage : 64);
      total = offsets[i] + sizes[i];
      if (std::max(sizes[i], total) >= std::uint64_t{1} << 60) throw std::bad_alloc();
    }
  }
  std::vector<Memory> blocks;
  blocks.reserve(sizes.size());
  if (total < kHugePage) {
    for (const std::uint64_t size : sizes) {
      blocks.push_back(allocate_aligned(size, size >= kLargeBlock ? kPage : 64));
    }
    return blocks;
  }
  const std::vector<Memory> pages = map_separable_pages(total / kHugePage + 1);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const Memory* first = &pages[offsets[i] / kHugePage];
    const Memory* last =
        &pages[(offsets[i] + std::max<std::uint64_t>(sizes[i], 1) - 1) / kHugePage];
    char* start = first->get() + offsets[i] % kHugePage;
    blocks.push_back(first == last
                         ? Memory(*first, start)
                         : Memory(std::make_shared<std::vector<Memory>>(first, last + 1), start));
  }
  return blocks;
}

char* WorkerBuffers::get(std::size_t worker, std::size_t size) {
  Buffer& buffer = buffers_[worker];
  if (buffer.size < size) buffer = {allocate(size), size};
  return buffer.memory.get();
}

}  // namespace portackpt::io
