#include "io/atomic_file.hpp"

#include <atomic>
#include <cerrno>

#include "io/front_to_back.hpp"
#include "io/process.hpp"
#include "io/temporaries.hpp"

namespace portackpt::io {
namespace {

// Errors name the path that the caller gave, not the temporary file.
template <typename Call>
auto on_behalf_of(const std::string& path, const Call& call) {
  try {
    return call();
  } catch (const SystemError& error) {
    throw error.about(path);
  }
}

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

class AtomicFile : public Sink {
 public:
  AtomicFile(FileSystem& file_system, const std::string& path, std::string target,
             const std::optional<FileSystem::Status>& old)
      : file_system_(file_system), path_(path), target_(std::move(target)) {
    clear_abandoned(file_system, folder());  // first, since this file may need their room
    while (!file_) {
      temporary_ = temporary_path(file_system, folder());
      try {
        file_ = file_system.create(temporary_, old);
      } catch (const SystemError& error) {
        if (error.code().value() != EEXIST) throw error.about(path);
      }
    }
  }
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  ~AtomicFile() override {
    file_.reset();
    try {
      // A forked child holds a copy of this object, but the file is its parent's.
      if (!renamed_ && owner_ == process_id()) file_system_.discard(temporary_);
    } catch (const std::exception&) {
      // The failure that led here is the one to report.
    }
  }

  bool concurrent() const override { return file_->concurrent(); }
  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    return on_behalf_of(path_, [&] { return file_->write_some(offset, bytes); });
  }
  bool write_direct(std::uint64_t offset, std::string_view bytes) override {
    return on_behalf_of(path_, [&] { return file_->write_direct(offset, bytes); });
  }
  void reserve(std::uint64_t size) override {
    on_behalf_of(path_, [&] { file_->reserve(size); });
  }
  void allocate(std::uint64_t offset, std::uint64_t size) override {
    on_behalf_of(path_, [&] { file_->allocate(offset, size); });
  }
  void start_sync(std::uint64_t offset, std::size_t size) override {
    file_->start_sync(offset, size);
  }
  void sync() override {
    on_behalf_of(path_, [&] { file_->sync(); });
    durable_ = true;
  }
  void close() override {
    on_behalf_of(path_, [&] {
      file_->close();
      file_system_.rename(temporary_, target_);
    });
    renamed_ = true;
    try {
      if (durable_) file_system_.sync_directory(folder());
    } catch (const SystemError& error) {
      throw SystemError(error.code().value(), path_,
                        "the new file is in place, but a power cut could still undo that");
    }
  }

 private:
  std::string folder() const { return folder_of(target_); }

  FileSystem& file_system_;
  std::string path_;
  std::string target_;
  std::uint64_t owner_ = process_id();
  std::string temporary_;
  std::unique_ptr<Sink> file_;
  std::atomic<bool> durable_{false};
  bool renamed_ = false;
};

// Of the buckets that one kind of mount shows, some can and some cannot. It costs an empty file.
bool can_rename(FileSystem& file_system, const std::string& folder) {
  std::string name = temporary_path(file_system, folder);
  const auto file = file_system.create(name, std::nullopt);
  file->sync();
  file->close();
  bool renamed = false;
  try {
    const std::string other = temporary_path(file_system, folder);
    file_system.rename(name, other);
    name = other;
    renamed = true;
  } catch (const SystemError& error) {
    if (error.code().value() != ENOSYS) throw;
  }
  try {
    file_system.remove(name);
  } catch (const SystemError&) {
    // The mount may forbid deleting.
  }
  return renamed;
}

}  // namespace

std::unique_ptr<Sink> replace_atomically(FileSystem& file_system, const std::string& path) {
  const auto existing = file_system.status(path);
  if (existing && !existing->regular) return file_system.open_stream(path);
  const std::string target = file_system.resolve(path);
  auto sink = file_system.upload(target);
  if (!sink) return std::make_unique<AtomicFile>(file_system, path, target, existing);
  if (existing) {
    if (!on_behalf_of(path, [&] { return can_rename(file_system, folder_of(target)); })) {
      throw SystemError(
          EEXIST, path,
          "this mount cannot rename, so a kill while it replaced the file would leave "
          "neither checkpoint; save under a new name, or to the bucket's URL");
    }
    sink = std::make_unique<AtomicFile>(file_system, path, target, existing);
  }
  return front_to_back(file_system, std::move(sink));
}

}  // namespace portackpt::io
