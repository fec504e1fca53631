// The machine's limit: reads or writes with CRC32C, and no format. Sizes are multiples of 4096.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "io/crc32c.hpp"

namespace {

constexpr std::size_t kPiece = 256 << 10;
constexpr std::size_t kTask = 4 << 20;

void check(bool succeeded) {
  if (succeeded) return;
  std::perror("bare loop");
  std::abort();
}

// Calls `move(offset, size)` for each step of each task, and sums what it returns.
template <typename Move>
unsigned run(std::size_t size, std::size_t step, unsigned threads, const Move& move) {
  std::atomic<std::size_t> next{0};
  std::atomic<unsigned> sum{0};
  std::vector<std::thread> workers;
  for (unsigned i = 0; i < threads; ++i) {
    workers.emplace_back([&] {
      for (std::size_t task = next++ * kTask; task < size; task = next++ * kTask) {
        const std::size_t end = std::min(task + kTask, size);
        for (std::size_t at = task; at < end; at += step) sum ^= move(at, std::min(step, end - at));
      }
    });
  }
  for (std::thread& worker : workers) worker.join();
  return sum;
}

}  // namespace

extern "C" {

char* bare_allocate(std::size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  check(memory != MAP_FAILED);
  madvise(memory, size, MADV_HUGEPAGE);
  return static_cast<char*>(memory);
}

void bare_free(char* memory, std::size_t size) { munmap(memory, size); }

// Without `into`, the bytes are only summed.
unsigned bare_read(const char* path, char* into, std::size_t size, unsigned threads, bool direct,
                   bool checksum) {
  const int file = open(path, O_RDONLY | (direct ? O_DIRECT : 0));
  check(file >= 0);
  const unsigned sum = run(size, direct ? kTask : kPiece, threads, [&](auto at, auto count) {
    thread_local std::vector<char> scratch(kPiece);
    char* piece = into != nullptr ? into + at : scratch.data();
    check(pread(file, piece, count, static_cast<off_t>(at)) == static_cast<ssize_t>(count));
    return checksum ? portackpt::io::crc32c({piece, count}) : 0;
  });
  close(file);
  return sum;
}

// Through a mapping, which ends the process if the file shrinks. Without `into`, it sums the bytes.
unsigned bare_map(const char* path, char* into, std::size_t size, unsigned threads) {
  const int file = open(path, O_RDONLY);
  void* mapped = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  check(mapped != MAP_FAILED);
  const char* from = static_cast<const char*>(mapped);
  const unsigned sum = run(size, kTask, threads, [&](auto at, auto count) {
    if (into != nullptr) std::memcpy(into + at, from + at, count);
    return into == nullptr ? portackpt::io::crc32c({from + at, count}) : 0;
  });
  munmap(mapped, size);
  close(file);
  return sum;
}

unsigned bare_write(const char* path, const char* from, std::size_t size, unsigned threads,
                    bool durable) {
  const int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | (durable ? O_DIRECT : 0), 0644);
  check(file >= 0);
  fallocate(file, 0, 0, static_cast<off_t>(size));
  const unsigned sum = run(size, durable ? kTask : kPiece, threads, [&](auto at, auto count) {
    const unsigned crc = portackpt::io::crc32c({from + at, count});
    check(pwrite(file, from + at, count, static_cast<off_t>(at)) == static_cast<ssize_t>(count));
    return crc;
  });
  check(!durable || fsync(file) == 0);
  close(file);
  return sum;
}
}
