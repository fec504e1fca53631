#include "io/atomic_file.hpp"

#include <atomic>
#include <cerrno>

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

class AtomicFile : public Sink {
 public:
  AtomicFile(FileSystem& file_system, const std::string& path, std::optional<unsigned> mode)
      : file_system_(file_system),
        path_(path),
        target_(file_system.resolve(path)),
        owner_(file_system.process_tag()) {
    static std::atomic<unsigned> serial{0};
    while (!file_) {
      const std::string name = ".portackpt." + owner_ + "." + std::to_string(serial++) + ".tmp";
      temporary_ = folder() + name;
      try {
        file_ = file_system.create(temporary_, mode);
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
      if (!renamed_ && owner_ == file_system_.process_tag()) file_system_.remove(temporary_);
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
  void sync() override {
    on_behalf_of(path_, [&] { file_->sync(); });
    durable_ = true;
  }
  void close() override {
    on_behalf_of(path_, [&] {
      file_->close();
      file_system_.rename(temporary_, target_);
      renamed_ = true;
      if (durable_) file_system_.sync_directory(folder());
    });
  }

 private:
  std::string folder() const { return target_.substr(0, target_.rfind('/') + 1); }

  FileSystem& file_system_;
  std::string path_;
  std::string target_;
  std::string owner_;
  std::string temporary_;
  std::unique_ptr<Sink> file_;
  bool durable_ = false;
  bool renamed_ = false;
};

}  // namespace

std::unique_ptr<Sink> replace_atomically(FileSystem& file_system, const std::string& path) {
  const auto existing = file_system.status(path);
  if (!existing) return std::make_unique<AtomicFile>(file_system, path, std::nullopt);
  if (!existing->regular) return file_system.open_stream(path);
  return std::make_unique<AtomicFile>(file_system, path, existing->mode);
}

}  // namespace portackpt::io
