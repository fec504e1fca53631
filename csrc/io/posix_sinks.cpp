// Writing a file, a pipe or a device on a POSIX system.
#ifndef _WIN32

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>

#include "io/descriptor.hpp"

namespace portackpt::io {
namespace {

// After a cancellation the thread goes on alone, and keeps the file open until it is done.
bool sync_cancellably(const std::shared_ptr<Descriptor>& file) {
  std::packaged_task<bool()> task([file] { return file->sync(); });
  std::future<bool> synced = task.get_future();
  try {
    std::thread(std::move(task)).detach();
  } catch (const std::system_error&) {
    return file->sync();
  }
  while (synced.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    check_signals();
  }
  return synced.get();
}

// FUSE may be a bucket. That streams a file which comes in order, stages or refuses any other, and
// may upload or seal it at each sync. So there the one sync waits for close().
class PosixFile : public Sink {
 public:
  // Private until it has the old file's group. What the system refuses to keep is let go: only root
  // can give a file away, and some file systems have no modes.
  PosixFile(const std::string& path, const std::optional<FileSystem::Status>& like)
      : file_(std::make_shared<Descriptor>(path, O_WRONLY | O_CREAT | O_EXCL,
                                           like ? like->mode & 0700U : 0666U)),
        medium_(file_->medium()) {
    hold();
    if (!like) return;
    uninterrupted([&] { return fchown(file_->fd(), static_cast<uid_t>(-1), like->group); });
    uninterrupted([&] { return fchmod(file_->fd(), static_cast<mode_t>(like->mode)); });
    uninterrupted([&] { return fchown(file_->fd(), like->owner, static_cast<gid_t>(-1)); });
  }

  bool concurrent() const override { return medium_ != Descriptor::Medium::fuse; }

  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    return static_cast<std::size_t>(checked(file_->path(), [&] {
      return pwrite(file_->fd(), bytes.data(), std::min(bytes.size(), kLargestCall),
                    static_cast<off_t>(offset));
    }));
  }

  bool write_direct(std::uint64_t offset, std::string_view bytes) override {
    const bool done = file_->directly(bytes.size(), [&](int fd) {
      return pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    });
    if (done) unsynced_direct_ += bytes.size();
    return done;
  }

  void reserve(std::uint64_t size) override { allocate(0, size); }

  // Not posix_fallocate, which writes to every block where the file system cannot reserve. Nor in
  // memory, where reserving takes as long as writing and Ctrl-C would have to wait for it.
  void allocate([[maybe_unused]] std::uint64_t offset,
                [[maybe_unused]] std::uint64_t size) override {
#ifdef __linux__
    if (medium_ == Descriptor::Medium::memory) return;
    const int number =
        fallocate(file_->fd(), 0, static_cast<off_t>(offset), static_cast<off_t>(size)) < 0 ? errno
                                                                                            : 0;
    if (number == ENOSPC || number == EDQUOT || number == EFBIG || number == EIO) {
      throw SystemError(number, file_->path());
    }
#endif
  }

#ifdef __linux__
  // It does not wait, so it leaves any error of the disk for `sync` to report.
  void start_sync(std::uint64_t offset, std::size_t size) override {
    if (medium_ == Descriptor::Medium::fuse) return;
    static_cast<void>(sync_file_range(file_->fd(), static_cast<off_t>(offset),
                                      static_cast<off_t>(size), SYNC_FILE_RANGE_WRITE));
  }
#endif

  void sync() override {
    if (medium_ == Descriptor::Medium::fuse) {
      owes_sync_ = true;
    } else {
      // Direct writes may have got no further than the disk's own cache.
      sync_now(unsynced_direct_.exchange(0) >= kSlowToWaitFor);
    }
  }
  void close() override {
    if (owes_sync_) sync_now(true);
    file_->close();
  }

 private:
  // The lock tells other containers that the file is in use. It has to outlast close(), until the
  // file is renamed. If one of them came first, the file is gone or about to go.
  void hold() {
    const Descriptor::Lock lock = file_->lock();
    if (lock == Descriptor::Lock::unavailable) return;
    if (lock == Descriptor::Lock::busy ||
        (access(file_->path().c_str(), F_OK) < 0 && errno == ENOENT)) {
      unlink(file_->path().c_str());
      throw SystemError(EEXIST, file_->path());  // so the caller takes another name
    }
    try {
      lock_ = std::make_unique<Descriptor>(file_.get());
    } catch (const SystemError&) {
      unlink(file_->path().c_str());
      throw;
    }
  }

  void sync_now(bool is_slow) {
    if (is_slow ? sync_cancellably(file_) : file_->sync()) return;
    throw SystemError(ENOTSUP, file_->path(),
                      "this file system cannot sync a file; save with fsync turned off");
  }

  std::shared_ptr<Descriptor> file_;
  std::unique_ptr<Descriptor> lock_;
  Descriptor::Medium medium_;
  std::atomic<std::uint64_t> unsynced_direct_{0};
  bool owes_sync_ = false;
};

class PosixStream : public Sink {
 public:
  explicit PosixStream(const std::string& path) : file_(path, O_WRONLY) {}

  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    if (offset != position_) throw SystemError(ESPIPE, file_.path());
    const auto written = static_cast<std::size_t>(cancellable(file_.path(), [&] {
      return write(file_.fd(), bytes.data(), std::min(bytes.size(), kLargestCall));
    }));
    position_ += written;
    if (written < bytes.size()) check_signals();  // once a byte has gone, there is no EINTR
    return written;
  }
  void sync() override { static_cast<void>(file_.sync()); }  // of these only a block device can
  void close() override { file_.close(); }

 private:
  Descriptor file_;
  std::uint64_t position_ = 0;
};

}  // namespace

std::unique_ptr<Sink> create_posix_file(const std::string& path,
                                        const std::optional<FileSystem::Status>& like) {
  return std::make_unique<PosixFile>(path, like);
}

std::unique_ptr<Sink> open_posix_stream(const std::string& path) {
  return std::make_unique<PosixStream>(path);
}

}  // namespace portackpt::io

#endif
