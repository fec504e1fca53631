#include "tests/fake_disk.hpp"

#include "tests/check.hpp"

namespace portackpt::tests {
namespace {

void check_direct(std::uint64_t offset, const char* memory, std::size_t size) {
  CHECK((offset | reinterpret_cast<std::uintptr_t>(memory) | size) % io::kPage == 0);
}

}  // namespace

class FakeDisk::FileSource : public io::Source {
 public:
  FileSource(FakeDisk& disk, std::shared_ptr<File> file)
      : disk_(disk), file_(std::move(file)), size_(file_->bytes.size()) {}

  std::uint64_t size() override { return size_; }
  io::ReadHints read_hints() const override { return disk_.hints; }
  std::size_t read_some(std::uint64_t offset, char* into, std::size_t size) override {
    return copy("read", offset, into, std::min(size, disk_.largest_transfer));
  }
  std::vector<bool> cached(const std::vector<std::uint64_t>& offsets) override {
    return std::vector<bool>(offsets.size(), disk_.cached);
  }
  bool read_direct(std::uint64_t offset, char* into, std::size_t size) override {
    check_direct(offset, into, size);
    return disk_.direct && copy("read_direct", offset, into, size) == size;
  }

 private:
  std::size_t copy(const char* call, std::uint64_t offset, char* into, std::size_t size) {
    const auto lock = disk_.enter(call);
    if (offset >= file_->bytes.size()) return 0;
    const std::size_t copied = file_->bytes.copy(into, size, offset);
    disk_.bytes_read += copied;
    return copied;
  }

  FakeDisk& disk_;
  std::shared_ptr<File> file_;
  std::uint64_t size_;
};

class FakeDisk::FileSink : public io::Sink {
 public:
  FileSink(FakeDisk& disk, std::shared_ptr<File> file) : disk_(disk), file_(std::move(file)) {}

  bool concurrent() const override { return disk_.concurrent; }
  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    return copy("write", offset, bytes.substr(0, disk_.largest_transfer));
  }
  bool write_direct(std::uint64_t offset, std::string_view bytes) override {
    check_direct(offset, bytes.data(), bytes.size());
    return disk_.direct && copy("write_direct", offset, bytes) == bytes.size();
  }
  void reserve(std::uint64_t /*size*/) override { const auto lock = disk_.enter("reserve"); }
  void sync() override {
    const auto lock = disk_.enter("sync");
    file_->synced = file_->bytes;
  }
  void close() override { const auto lock = disk_.enter("close"); }

 private:
  std::size_t copy(const char* call, std::uint64_t offset, std::string_view bytes) {
    const auto lock = disk_.enter(call);
    std::string& stored = file_->bytes;
    if (offset != stored.size()) disk_.written_in_order = false;
    // Not zeros, so that a gap which the writer leaves unwritten shows.
    if (stored.size() < offset + bytes.size()) stored.resize(offset + bytes.size(), '?');
    return bytes.copy(&stored[offset], bytes.size());
  }

  FakeDisk& disk_;
  std::shared_ptr<File> file_;
};

std::unique_lock<std::mutex> FakeDisk::enter(const char* call) {
  std::unique_lock<std::mutex> lock(mutex_);
  calls.emplace_back(call);
  const bool is_down = stays_down && calls.size() > failing_call;
  if (calls.size() == failing_call || is_down) throw io::SystemError(EIO, call);
  return lock;
}

void FakeDisk::put(const std::string& path, const std::string& bytes) {
  synced_names_[path] = names_[path] = std::make_shared<File>(File{bytes, bytes});
}

void FakeDisk::cut_power(bool names_survive) {
  if (!names_survive) names_ = synced_names_;
  for (const auto& [name, file] : names_) file->bytes = file->synced;
}

std::unique_ptr<io::Source> FakeDisk::open(const std::string& path) {
  const auto lock = enter("open");
  if (!path.empty() && path.back() == '/') throw io::SystemError(EISDIR, path);
  return std::make_unique<FileSource>(*this, names_.at(path));
}

std::unique_ptr<io::Sink> FakeDisk::create(const std::string& path,
                                           const std::optional<Status>& /*like*/) {
  const auto lock = enter("create");
  if (names_.count(path) != 0) throw io::SystemError(EEXIST, path);
  return std::make_unique<FileSink>(*this, names_[path] = std::make_shared<File>());
}

std::unique_ptr<io::Sink> FakeDisk::open_stream(const std::string& path) {
  throw io::SystemError(ENODEV, path);
}

std::optional<io::FileSystem::Status> FakeDisk::status(const std::string& path) {
  const auto lock = enter("status");
  if (names_.count(path) == 0) return std::nullopt;
  return Status{true, 0644};
}

std::optional<std::uint64_t> FakeDisk::file_size(const std::string& path) {
  const auto lock = enter("file_size");
  if (names_.count(path) == 0) return std::nullopt;
  return names_[path]->bytes.size();
}

std::string FakeDisk::resolve(const std::string& path) {
  const auto lock = enter("resolve");
  return path;
}

void FakeDisk::rename(const std::string& from, const std::string& to) {
  const auto lock = enter("rename");
  names_[to] = names_.at(from);
  names_.erase(from);
}

void FakeDisk::remove(const std::string& path) {
  const auto lock = enter("remove");
  names_.erase(path);
}

void FakeDisk::list(const std::string& folder, const Visit& visit) {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (const auto& [path, file] : names_) {
    if (path.rfind(folder, 0) != 0) continue;
    ++names_listed;
    visit(std::string_view(path).substr(folder.size()));
  }
}

void FakeDisk::sync_directory(const std::string& /*path*/) {
  const auto lock = enter("sync_directory");
  synced_names_ = names_;
}

}  // namespace portackpt::tests
