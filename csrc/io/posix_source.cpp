// Reading a file on a POSIX system.
#ifndef _WIN32

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

#include "io/descriptor.hpp"
#include "io/mapped_view.hpp"

namespace portackpt::io {
namespace {

#ifdef __linux__
// Whether the page cache holds each offset after `start`. Nothing if the file cannot be mapped.
std::optional<std::vector<bool>> resident(int fd, std::uint64_t start, std::size_t size,
                                          const std::vector<std::uint64_t>& offsets) {
  std::vector<bool> result(offsets.size());
  void* base = mmap(nullptr, size, PROT_NONE, MAP_SHARED, fd, static_cast<off_t>(start));
  if (base == MAP_FAILED) return std::nullopt;
  const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    unsigned char bits = 0;
    result[i] = mincore(static_cast<char*>(base) + round_down(offsets[i], page), 1, &bits) == 0 &&
                (bits & 1) != 0;
  }
  munmap(base, size);
  return result;
}
#endif

// Unlike mincore this starts to fetch what is missing, and not every file system offers it.
bool reads_without_waiting([[maybe_unused]] int fd, [[maybe_unused]] std::uint64_t offset) {
#ifdef RWF_NOWAIT
  char byte = 0;
  const iovec into{&byte, 1};
  return preadv2(fd, &into, 1, static_cast<off_t>(offset), RWF_NOWAIT) == 1;
#else
  return false;
#endif
}

class PosixSource : public Source {
 public:
  explicit PosixSource(const std::string& path) : file_(path, O_RDONLY) {
    struct stat status {};
    checked(path, [&] { return fstat(file_.fd(), &status); });
    if (S_ISDIR(status.st_mode)) throw SystemError(EISDIR, path);
    if (S_ISFIFO(status.st_mode)) {
      throw SystemError(ESPIPE, path,
                        "a checkpoint's index is at its end, so a pipe cannot be read by its name; "
                        "copy it to a file, or from Python pass it as an open file");
    }
    // Not st_size, which is 0 for a block device.
    size_ =
        static_cast<std::uint64_t>(checked(path, [&] { return lseek(file_.fd(), 0, SEEK_END); }));
    const auto medium = file_.medium();
    if (medium == Descriptor::Medium::network || medium == Descriptor::Medium::fuse) {
      hints_.request_size = 8 << 20;
    }
    hints_.reads_ahead = hints_.request_size == 0;
#ifdef __linux__
    // To a process that may not write a file, mincore reports every page, even one past the end.
    const auto beyond = resident(file_.fd(), round_up(size_, 1 << 30), 1, {0});
    sees_cache_ = beyond && !beyond->front();
#endif
  }

  std::uint64_t size() override { return size_; }
  ReadHints read_hints() const override { return hints_; }

  std::size_t read_some(std::uint64_t offset, char* into, std::size_t size) override {
    return static_cast<std::size_t>(checked(file_.path(), [&] {
      return pread(file_.fd(), into, std::min(size, kLargestCall), static_cast<off_t>(offset));
    }));
  }

  std::vector<bool> cached(const std::vector<std::uint64_t>& offsets) override {
#ifdef __linux__
    if (auto known = sees_cache_ ? resident(file_.fd(), 0, size_, offsets) : std::nullopt) {
      return std::move(*known);
    }
#endif
    std::vector<bool> result(offsets.size());
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      result[i] = reads_without_waiting(file_.fd(), offsets[i]);
      if (!result[i]) break;  // a file that is partly cold gains little from a closer look
    }
    return result;
  }

  // Only where `cached` is sure, or this could go to the disk for what is in memory.
  bool read_direct(std::uint64_t offset, char* into, std::size_t size) override {
    return sees_cache_ && file_.directly(size, [&](int fd) {
      return pread(fd, into, size, static_cast<off_t>(offset));
    });
  }

#ifdef __linux__
  std::unique_ptr<View> view(const std::vector<std::uint64_t>& offsets) override {
    const bool is_local = hints_.request_size == 0;
    if (!is_local || !has_large_pages(file_.fd(), size_, offsets)) return nullptr;
    return open_mapped_view(file_.fd(), size_);
  }
#endif

  Memory map() override {
    void* base =
        mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file_.fd(), 0);
    if (base == MAP_FAILED) {
      const int number = errno;
      throw SystemError(number, file_.path(), "the file cannot be mapped, so read it instead");
    }
    return {static_cast<char*>(base), [size = size_](char* start) { munmap(start, size); }};
  }

 private:
  Descriptor file_;
  std::uint64_t size_ = 0;
  ReadHints hints_;
  bool sees_cache_ = false;
};

}  // namespace

std::unique_ptr<Source> open_posix_source(const std::string& path) {
  return std::make_unique<PosixSource>(path);
}

}  // namespace portackpt::io

#endif
