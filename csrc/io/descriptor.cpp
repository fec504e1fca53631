#ifndef _WIN32

#include "io/descriptor.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/vfs.h>
#endif

#include <chrono>
#include <thread>

namespace portackpt::io {
namespace {

// A fork during a direct transfer to private memory can corrupt it (see open(2)), so the two take
// turns. These are counters because a child could not unlock what other threads held.
std::atomic<int> transfers{0};
std::atomic<int> forks{0};

void wait_for_none(const std::atomic<int>& count) {
  while (count > 0) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

void before_fork() {
  ++forks;
  wait_for_none(transfers);
}

const bool kForksWait = pthread_atfork(
                            before_fork, [] { --forks; }, [] { forks = transfers = 0; }) == 0;

class NoFork {
 public:
  NoFork() {
    for (++transfers; forks > 0; ++transfers) {
      --transfers;
      wait_for_none(forks);
    }
  }
  NoFork(const NoFork&) = delete;
  NoFork& operator=(const NoFork&) = delete;
  ~NoFork() { --transfers; }
};

bool is_unsupported(int number) {
  // The second and third are one number on Linux only.
  for (const int each : {EINVAL, ENOTSUP, EOPNOTSUPP, ENOSYS, ENOTTY}) {
    if (number == each) return true;
  }
  return false;
}

// Zero or the error. The descriptor is gone either way, even after EINTR.
int close_once(int fd) { return fd < 0 || ::close(fd) == 0 || errno == EINTR ? 0 : errno; }

}  // namespace

Descriptor::Descriptor(std::string path, int flags, unsigned mode)
    : path_(std::move(path)),
      flags_(flags | O_CLOEXEC | O_NOCTTY),
      fd_(cancellable(path_, [&] { return ::open(path_.c_str(), flags_, mode); })) {}

Descriptor::Descriptor(const Descriptor* original)
    : path_(original->path_),
      flags_(original->flags_),
      fd_(checked(path_, [&] { return fcntl(original->fd_, F_DUPFD_CLOEXEC, 0); })) {}

Descriptor::~Descriptor() {
  close_once(direct_);
  close_once(fd_);
}

Descriptor::Medium Descriptor::medium() const {
#ifdef __linux__
  struct statfs status {};
  if (uninterrupted([&] { return fstatfs(fd_, &status); }) < 0) return Medium::disk;
  switch (static_cast<std::uint32_t>(status.f_type)) {
    case 0x01021994:  // tmpfs
      return Medium::memory;
    case kFuse:
      return Medium::fuse;
    case 0x00006969:  // NFS
    case 0xff534d42:  // CIFS
    case 0xfe534d42:  // SMB2
    case 0x01021997:  // 9P
    case 0x00c36400:  // Ceph
    case 0x0bd00bd0:  // Lustre
    case 0x47504653:  // GPFS
    case 0x19830326:  // BeeGFS
      return Medium::network;
    default:
      break;
  }
#endif
  return Medium::disk;
}

// Of one byte far past the end, since SMB refuses transfers to what another descriptor has locked.
// Each container may have a FUSE mount of its own, which keeps its locks to itself.
Descriptor::Lock Descriptor::lock() const {
#ifdef F_OFD_SETLK
  if (medium() == Medium::fuse) return Lock::unavailable;
  struct flock range {};
  range.l_type = (flags_ & O_ACCMODE) == O_RDONLY ? F_RDLCK : F_WRLCK;
  range.l_start = off_t{1} << 62;
  range.l_len = 1;
  if (uninterrupted([&] { return fcntl(fd_, F_OFD_SETLK, &range); }) == 0) return Lock::taken;
  if (errno == EAGAIN || errno == EACCES) return Lock::busy;
#endif
  return Lock::unavailable;
}

bool Descriptor::sync() {
  int result = -1;
  errno = ENOTSUP;
#ifdef F_FULLFSYNC
  // macOS's fsync stops at the drive's cache.
  result = uninterrupted([&] { return fcntl(fd_, F_FULLFSYNC); });
#endif
  // Never after a real failure: a second try can succeed although the bytes are lost.
  if (result < 0 && is_unsupported(errno)) result = uninterrupted([&] { return fsync(fd_); });
  const int number = errno;
  if (result < 0 && !is_unsupported(number)) throw SystemError(number, path_);
  return result == 0;
}

// A network file system reports a failed write once, to whichever descriptor is closed first.
void Descriptor::close() {
  const int first = close_once(direct_.exchange(-1));
  const int second = close_once(std::exchange(fd_, -1));
  if (first != 0 || second != 0) throw SystemError(first != 0 ? first : second, path_);
}

// Through /proc, since the path may name another file by now. Without a lock, which a forked child
// could find taken: threads that race each open one, and all but the first close theirs.
int Descriptor::direct_fd() {
#ifdef O_DIRECT
  if (direct_ < 0) {
    const std::string self = "/proc/self/fd/" + std::to_string(fd_);
    const int flags = (flags_ & ~(O_CREAT | O_EXCL)) | O_DIRECT;
    int none = -1;
    const int opened = uninterrupted([&] { return ::open(self.c_str(), flags); });
    if (direct_.compare_exchange_strong(none, opened)) return opened;
    if (const int number = close_once(opened)) throw SystemError(number, path_);
  }
#endif
  return direct_;
}

bool Descriptor::directly(std::size_t size, const std::function<ssize_t(int fd)>& transfer) {
  if (refused_ || !kForksWait) return false;
  if (const int fd = direct_fd(); fd >= 0) {
    const NoFork no_fork;
    const ssize_t moved = uninterrupted([&] { return transfer(fd); });
    if (moved >= 0) return moved == static_cast<ssize_t>(size);
    const int number = errno;
    // EFAULT and ENOMEM: this memory cannot be pinned.
    if (!is_unsupported(number) && number != EFAULT && number != ENOMEM) {
      throw SystemError(number, path_);
    }
  }
  refused_ = true;
  return false;
}

}  // namespace portackpt::io

#endif
