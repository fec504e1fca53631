// The file interfaces on Linux, macOS and other POSIX systems.
#ifndef _WIN32

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <cerrno>
#include <filesystem>
#include <mutex>

#include "io/file.hpp"

namespace portackpt::io {
namespace {

// Linux moves under 2 GiB in one call, and macOS refuses to be asked for more.
constexpr std::size_t kLargestCall = 1 << 30;

template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

template <typename Call>
auto checked(const std::string& path, const Call& call) {
  const auto result = uninterrupted(call);
  if (result < 0) throw SystemError(errno, path);
  return result;
}

class Descriptor {
 public:
  Descriptor(std::string path, int flags, unsigned mode = 0)
      : path_(std::move(path)),
        fd_(checked(path_, [&] { return ::open(path_.c_str(), flags | O_CLOEXEC, mode); })) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (direct_ >= 0) ::close(direct_);
    if (fd_ >= 0) ::close(fd_);
  }

  int fd() const { return fd_; }
  const std::string& path() const { return path_; }

  // Network file systems report failed writes here. Linux has closed the file even after EINTR.
  void close() {
    if (direct_ >= 0) ::close(std::exchange(direct_, -1));
    if (::close(std::exchange(fd_, -1)) < 0 && errno != EINTR) throw SystemError(errno, path_);
  }

  // Runs `transfer` on a second descriptor that bypasses the page cache. It is opened through /proc
  // since the path may name another file by now. One refusal turns direct I/O off for good.
  template <typename Transfer>
  bool directly([[maybe_unused]] int flags, std::size_t size, const Transfer& transfer) {
#ifdef O_DIRECT
    std::call_once(opened_direct_, [&] {
      const std::string self = "/proc/self/fd/" + std::to_string(fd_);
      direct_ = ::open(self.c_str(), flags | O_DIRECT | O_CLOEXEC);
    });
#endif
    if (direct_ < 0 || refused_) return false;
    const ssize_t moved = uninterrupted([&] { return transfer(direct_); });
    if (moved < 0 && errno != EINVAL && errno != EFAULT) throw SystemError(errno, path_);
    if (moved < 0) refused_ = true;
    return moved == static_cast<ssize_t>(size);
  }

 private:
  std::string path_;
  int fd_;
  int direct_ = -1;
  std::once_flag opened_direct_;
  std::atomic<bool> refused_{false};
};

int flush_to_disk(int fd) {
#ifdef F_FULLFSYNC
  if (fcntl(fd, F_FULLFSYNC) == 0) return 0;  // macOS's fsync stops at the drive's cache
#endif
  return fsync(fd);
}

class PosixSource : public Source {
 public:
  explicit PosixSource(const std::string& path) : file_(path, O_RDONLY) {
    struct stat status {};
    checked(path, [&] { return fstat(file_.fd(), &status); });
    if (S_ISDIR(status.st_mode)) throw SystemError(EISDIR, path);
    size_ =
        static_cast<std::uint64_t>(checked(path, [&] { return lseek(file_.fd(), 0, SEEK_END); }));
  }

  std::uint64_t size() override { return size_; }

  std::size_t read_some(std::uint64_t offset, char* into, std::size_t size) override {
    return static_cast<std::size_t>(checked(file_.path(), [&] {
      return pread(file_.fd(), into, std::min(size, kLargestCall), static_cast<off_t>(offset));
    }));
  }

  std::vector<bool> cached(const std::vector<std::uint64_t>& offsets) override {
    std::vector<bool> result(offsets.size(), true);
#ifdef __linux__
    void* base = mmap(nullptr, size_, PROT_NONE, MAP_SHARED, file_.fd(), 0);
    if (base == MAP_FAILED) return result;
    const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      unsigned char resident = 1;
      mincore(static_cast<char*>(base) + round_down(offsets[i], page), 1, &resident);
      result[i] = (resident & 1) != 0;
    }
    munmap(base, size_);
#endif
    return result;
  }

  bool read_direct(std::uint64_t offset, char* into, std::size_t size) override {
    return file_.directly(
        O_RDONLY, size, [&](int fd) { return pread(fd, into, size, static_cast<off_t>(offset)); });
  }

  Memory map() override {
    void* base =
        mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file_.fd(), 0);
    if (base == MAP_FAILED) throw SystemError(errno, file_.path());
    return {static_cast<char*>(base), [size = size_](char* start) { munmap(start, size); }};
  }

 private:
  Descriptor file_;
  std::uint64_t size_ = 0;
};

class PosixSink : public Sink {
 public:
  PosixSink(const std::string& path, std::optional<unsigned> mode)
      : file_(path, O_WRONLY | O_CREAT | O_EXCL, mode.value_or(0666)) {
    // Undoes the umask. A file system without modes refuses, and then there is nothing to keep.
    if (mode) fchmod(file_.fd(), static_cast<mode_t>(*mode));
  }

  bool concurrent() const override { return true; }

  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    return static_cast<std::size_t>(checked(file_.path(), [&] {
      return pwrite(file_.fd(), bytes.data(), std::min(bytes.size(), kLargestCall),
                    static_cast<off_t>(offset));
    }));
  }

  bool write_direct(std::uint64_t offset, std::string_view bytes) override {
    return file_.directly(O_WRONLY, bytes.size(), [&](int fd) {
      return pwrite(fd, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    });
  }

  void reserve([[maybe_unused]] std::uint64_t size) override {
#ifdef __linux__
    // Not posix_fallocate, which writes to every block where the file system cannot reserve.
    const int result =
        uninterrupted([&] { return fallocate(file_.fd(), 0, 0, static_cast<off_t>(size)); });
    if (result < 0 && (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
      throw SystemError(errno, file_.path());
    }
#endif
  }

  void sync() override {
    checked(file_.path(), [&] { return flush_to_disk(file_.fd()); });
  }
  void close() override { file_.close(); }

 private:
  Descriptor file_;
};

class PosixStream : public Sink {
 public:
  explicit PosixStream(const std::string& path) : file_(path, O_WRONLY) {}

  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    if (offset != position_) throw SystemError(ESPIPE, file_.path());
    const auto written = static_cast<std::size_t>(checked(file_.path(), [&] {
      return write(file_.fd(), bytes.data(), std::min(bytes.size(), kLargestCall));
    }));
    position_ += written;
    return written;
  }
  void close() override { file_.close(); }

 private:
  Descriptor file_;
  std::uint64_t position_ = 0;
};

class PosixFileSystem : public FileSystem {
 public:
  std::unique_ptr<Source> open(const std::string& path) override {
    return std::make_unique<PosixSource>(path);
  }
  std::unique_ptr<Sink> create(const std::string& path, std::optional<unsigned> mode) override {
    return std::make_unique<PosixSink>(path, mode);
  }
  std::unique_ptr<Sink> open_stream(const std::string& path) override {
    return std::make_unique<PosixStream>(path);
  }

  std::optional<Status> status(const std::string& path) override {
    struct stat status {};
    if (stat(path.c_str(), &status) < 0) {
      if (errno == ENOENT) return std::nullopt;
      throw SystemError(errno, path);
    }
    checked(path, [&] { return faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS); });
    return Status{S_ISREG(status.st_mode), status.st_mode & 0777U};
  }

  std::string resolve(const std::string& path) override {
    namespace fs = std::filesystem;
    constexpr int kMaxLinks = 40;
    std::error_code error;
    fs::path current = fs::absolute(path, error);
    if (error) throw SystemError(ENOENT, path);
    for (int links = 0; links < kMaxLinks; ++links) {
      const fs::path target = fs::read_symlink(current, error);
      if (error) return current.string();
      current = current.parent_path() / target;
    }
    throw SystemError(ELOOP, path);
  }

  void rename(const std::string& from, const std::string& to) override {
    checked(to, [&] { return ::rename(from.c_str(), to.c_str()); });
  }
  void remove(const std::string& path) override {
    checked(path, [&] { return unlink(path.c_str()); });
  }

  void sync_directory(const std::string& path) override {
    try {
      const Descriptor directory(path, O_RDONLY | O_DIRECTORY);
      checked(path, [&] { return flush_to_disk(directory.fd()); });
    } catch (const SystemError& error) {
      // Some file systems cannot sync a directory, and a drop box cannot be opened.
      const int number = error.code().value();
      if (number != EINVAL && number != ENOTSUP && number != EACCES) throw;
    }
  }

  std::string process_tag() override {
    std::array<char, 65> host{};
    gethostname(host.data(), host.size() - 1);
    std::string tag = host.data();
    std::replace_if(
        tag.begin(), tag.end(), [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
    return tag + "." + std::to_string(getpid());
  }
};

}  // namespace

FileSystem& native_file_system() {
  static PosixFileSystem file_system;
  return file_system;
}

}  // namespace portackpt::io

#endif
