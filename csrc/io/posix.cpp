// Names and folders on Linux, macOS and other POSIX systems.
#ifndef _WIN32

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <ctime>
#include <filesystem>
#include <thread>

#include "io/descriptor.hpp"
#include "io/process.hpp"

namespace portackpt::io {
namespace {

constexpr std::time_t kDay = 86'400;

// Of the name itself, not of what it links to.
std::optional<struct stat> look_at(const std::string& path) {
  struct stat status {};
  if (uninterrupted([&] { return lstat(path.c_str(), &status); }) < 0) return std::nullopt;
  return status;
}

// Nothing if the path is no link.
std::optional<std::string> link_target(const std::string& link, const std::string& given) {
  std::string target(PATH_MAX, '\0');
  const ssize_t size =
      uninterrupted([&] { return readlink(link.c_str(), target.data(), target.size()); });
  if (size < 0) {
    const int number = errno;
    if (number == EINVAL || number == ENOENT || number == ENOSYS) return std::nullopt;
    throw SystemError(number, given);
  }
  target.resize(static_cast<std::size_t>(size));
  // This is how /dev/fd/N reads when its file has no name. A file of that name would be lost work.
  constexpr std::string_view kMark = " (deleted)";
  if (target.size() > kMark.size() && target.substr(target.size() - kMark.size()) == kMark &&
      target.front() == '/' && !look_at(target)) {
    throw SystemError(ENOENT, given,
                      "a file without a name cannot be replaced; save under a name, or from Python "
                      "pass the open file");
  }
  return target;
}

class PosixFileSystem : public FileSystem {
 public:
  std::unique_ptr<Source> open(const std::string& path) override { return open_posix_source(path); }
  std::unique_ptr<Sink> create(const std::string& path,
                               const std::optional<Status>& like) override {
    return create_posix_file(path, like);
  }
  std::unique_ptr<Sink> open_stream(const std::string& path) override {
    return open_posix_stream(path);
  }
  std::unique_ptr<Sink> upload(const std::string& path) override {
    return open_mountpoint_upload(path);
  }

  std::optional<Status> status(const std::string& path) override {
    struct stat status {};
    if (uninterrupted([&] { return stat(path.c_str(), &status); }) < 0) {
      const int number = errno;
      if (number == ENOENT) return std::nullopt;
      throw SystemError(number, path);
    }
    // Only a plain "no" counts. The file may be gone by now, and old containers answer EPERM to
    // every such question.
    if (uninterrupted([&] { return faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS); }) < 0) {
      const int number = errno;
      if (number == EACCES || number == EROFS) throw SystemError(number, path);
    }
    return Status{S_ISREG(status.st_mode), status.st_mode & 0777U, status.st_uid, status.st_gid};
  }

  std::optional<std::uint64_t> file_size(const std::string& path) override {
    struct stat status {};
    if (uninterrupted([&] { return stat(path.c_str(), &status); }) < 0) {
      // A disk that does not answer must not pass for one that lacks the file.
      const int number = errno;
      for (const int absent : {ENOENT, ENOTDIR, ELOOP, ENAMETOOLONG, EINVAL, EILSEQ}) {
        if (number == absent) return std::nullopt;
      }
      throw SystemError(number, path);
    }
    if (!S_ISREG(status.st_mode)) return std::nullopt;
    return static_cast<std::uint64_t>(status.st_size);
  }

  std::string resolve(const std::string& path) override {
    constexpr int kMaxLinks = 40;
    std::error_code error;
    std::filesystem::path current = std::filesystem::absolute(path, error);
    if (error) throw SystemError(path.empty() ? ENOENT : error.value(), path);
    for (int links = 0; links <= kMaxLinks; ++links) {
      const auto target = link_target(current.string(), path);
      if (!target) return current.string();
      current = current.parent_path() / *target;
    }
    throw SystemError(ELOOP, path);
  }

  void rename(const std::string& from, const std::string& to) override {
    const auto ours = look_at(from);
    if (uninterrupted([&] { return ::rename(from.c_str(), to.c_str()); }) == 0) return;
    const int number = errno;
    // NFS can rename, lose the reply and then fail the repeated request.
    const auto there = look_at(to);
    if (ours && there && ours->st_dev == there->st_dev && ours->st_ino == there->st_ino &&
        !look_at(from)) {
      return;
    }
    if (number == EEXIST) throw SystemError(number, to, kMayNotOverwrite);
    if (number != EBUSY) throw SystemError(number, to);
    throw SystemError(EBUSY, to,
                      "a file that is mounted on its own cannot be replaced, so the old one is "
                      "kept; mount its folder instead");
  }

  void remove(const std::string& path) override {
    checked(path, [&] { return unlink(path.c_str()); });
  }

  // A file's blocks are freed by its last close, which is left to another thread.
  void discard(const std::string& path) override {
    const auto status = look_at(path);
    const bool is_large = status && static_cast<std::uint64_t>(status->st_size) >= kSlowToWaitFor;
    std::unique_ptr<Descriptor> last;
    try {
      if (is_large) last = std::make_unique<Descriptor>(path, O_RDONLY);
    } catch (const SystemError&) {
      // Then the removal frees them.
    }
    remove(path);
    if (last) std::thread([held = std::move(last)] {}).detach();
  }

  // Some file systems cannot sync a directory, and a drop box cannot be opened.
  void sync_directory(const std::string& path) override {
    try {
      static_cast<void>(Descriptor(path, O_RDONLY | O_DIRECTORY).sync());
    } catch (const SystemError& error) {
      if (error.code().value() != EACCES) throw;
    }
  }

  void list(const std::string& folder, const Visit& visit) override {
    const auto close = [](DIR* directory) { closedir(directory); };
    const std::unique_ptr<DIR, decltype(close)> directory(opendir(folder.c_str()), close);
    if (!directory) return;
    while (const dirent* entry = readdir(directory.get())) visit(entry->d_name);
  }

  std::string process_tag() override { return tag_of(this_process()); }

  void remove_if_abandoned(const std::string& path, std::string_view tag) override {
    const auto writer = process_tagged(tag);
    const auto status = writer ? look_at(path) : std::nullopt;
    if (!writer || !status || !S_ISREG(status->st_mode)) return;
    if (has_ended(*writer, status->st_mtime)) return remove(path);
    // A writer holds a lock on its file. Another container of this machine is sure to see that
    // lock, but another machine may not.
    const bool is_stale = std::time(nullptr) - status->st_mtime > kDay;
    if (!is_stale && !is_in_another_container(*writer)) return;
    const Descriptor file(path, O_RDONLY);
    const Descriptor::Lock lock = file.lock();
    if (lock == Descriptor::Lock::taken || (is_stale && lock != Descriptor::Lock::busy))
      remove(path);
  }
};

}  // namespace

FileSystem& native_file_system() {
  static PosixFileSystem file_system;
  return file_system;
}

}  // namespace portackpt::io

#endif
