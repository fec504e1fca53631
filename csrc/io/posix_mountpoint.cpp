// Writing through Mountpoint for Amazon S3, where a file is one upload.
#ifndef _WIN32

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <array>
#include <sstream>

#include "io/descriptor.hpp"
#include "io/process.hpp"

namespace portackpt::io {
namespace {

#ifdef __linux__
std::string mount_table() {
  const Descriptor file("/proc/self/mountinfo", O_RDONLY);
  std::string text;
  std::array<char, 4096> piece{};
  while (const auto size =
             checked(file.path(), [&] { return read(file.fd(), piece.data(), piece.size()); })) {
    text.append(piece.data(), static_cast<std::size_t>(size));
  }
  return text;
}

// By its name, since finding out by trial would leave an object that it may refuse to delete.
bool is_mountpoint(const std::string& folder) try {
  struct statfs system {};
  struct stat status {};
  checked(folder, [&] { return statfs(folder.c_str(), &system); });
  if (static_cast<std::uint32_t>(system.f_type) != kFuse) return false;
  checked(folder, [&] { return stat(folder.c_str(), &status); });
  const std::string device =
      " " + std::to_string(major(status.st_dev)) + ":" + std::to_string(minor(status.st_dev)) + " ";
  std::istringstream table(mount_table());
  for (std::string line; std::getline(table, line);) {
    if (line.find(device) < line.find('/') &&
        line.find(" mountpoint-s3 ", line.find(" - ")) != std::string::npos) {
      return true;
    }
  }
  return false;
} catch (const SystemError&) {
  return false;  // the save itself reports a folder that cannot be used
}
#else
bool is_mountpoint(const std::string& /*folder*/) { return false; }
#endif

class Upload : public Sink {
 public:
  explicit Upload(std::string path) : path_(std::move(path)) {}
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;

  // Closing would publish the part that was written. A write out of order makes Mountpoint abort
  // the upload instead, which nothing else does.
  ~Upload() override {
    if (!file_ || owner_ != process_id()) return;
    uninterrupted([&] { return pwrite(file_->fd(), "", 1, static_cast<off_t>(end_ + 1)); });
    file_.reset();
    unlink(path_.c_str());  // with --incremental-upload, a part is there already
  }

  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    if (!file_) file_ = std::make_unique<Descriptor>(path_, O_WRONLY | O_CREAT | O_EXCL, 0666U);
    const auto written = static_cast<std::size_t>(checked(path_, [&] {
      return pwrite(file_->fd(), bytes.data(), std::min(bytes.size(), kLargestCall),
                    static_cast<off_t>(offset));
    }));
    end_ = offset + written;
    return written;
  }

  // The sync ends the upload and reports on it, so it comes here and is not optional.
  void close() override {
    static_cast<void>(file_->sync());
    std::exchange(file_, nullptr)->close();
  }

 private:
  std::string path_;
  std::uint64_t owner_ = process_id();
  std::unique_ptr<Descriptor> file_;
  std::uint64_t end_ = 0;
};

}  // namespace

std::unique_ptr<Sink> open_mountpoint_upload(const std::string& path) {
  if (!is_mountpoint(path.substr(0, path.rfind('/') + 1) + ".")) return nullptr;
  return std::make_unique<Upload>(path);
}

}  // namespace portackpt::io

#endif
