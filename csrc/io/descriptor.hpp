// An open file on a POSIX system, and the rules that all system calls on it share.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "io/file.hpp"

namespace portackpt::io {

static_assert(sizeof(off_t) == 8, "compile with -D_FILE_OFFSET_BITS=64");

// Linux moves under 2 GiB in one call, and macOS refuses to be asked for more.
constexpr std::size_t kLargestCall = 1 << 30;

// Syncing or freeing this much can take a disk seconds, and no signal breaks into either.
constexpr std::uint64_t kSlowToWaitFor = 256 << 20;

// Linux's number for every file system in user space, and so for mounted buckets and virtiofs.
constexpr std::uint32_t kFuse = 0x65735546;

constexpr const char* kMayNotOverwrite =
    "this mount will not replace the file, so the old one is kept; close its readers and mount "
    "with --allow-overwrite, or save under another name";

template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

template <typename Call>
auto checked(const std::string& path, const Call& call) {
  const auto result = uninterrupted(call);
  const int number = errno;  // making the exception allocates, which may change it
  if (result < 0) throw SystemError(number, path);
  return result;
}

// For a call that may wait for ever, as on a pipe: a signal gets the chance to cancel it.
template <typename Call>
auto cancellable(const std::string& path, const Call& call) {
  return checked(path, [&] {
    const auto result = call();
    if (result < 0 && errno == EINTR) {
      check_signals();
      errno = EINTR;
    }
    return result;
  });
}

class Descriptor {
 public:
  Descriptor(std::string path, int flags, unsigned mode = 0);
  // A second descriptor of the same open file.
  explicit Descriptor(const Descriptor* original);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  int fd() const { return fd_; }
  const std::string& path() const { return path_; }

  enum class Medium { disk, memory, network, fuse };
  Medium medium() const;

  // Exclusive if the file is open for writing, and else shared. It lasts until the last descriptor
  // of this open file is closed, and it never waits.
  enum class Lock { taken, busy, unavailable };
  Lock lock() const;

  // False if this kind of file, or its file system, cannot be synced.
  [[nodiscard]] bool sync();
  void close();

  // Runs `transfer` on a second descriptor that bypasses the page cache, and tells whether it moved
  // `size` bytes. One refusal turns direct I/O off for good.
  bool directly(std::size_t size, const std::function<ssize_t(int fd)>& transfer);

 private:
  int direct_fd();

  std::string path_;
  int flags_;
  int fd_;
  std::atomic<int> direct_{-1};
  std::atomic<bool> refused_{false};
};

// What the POSIX FileSystem opens.
std::unique_ptr<Source> open_posix_source(const std::string& path);
std::unique_ptr<Sink> create_posix_file(const std::string& path,
                                        const std::optional<FileSystem::Status>& like);
std::unique_ptr<Sink> open_posix_stream(const std::string& path);
std::unique_ptr<Sink> open_mountpoint_upload(const std::string& path);

}  // namespace portackpt::io
