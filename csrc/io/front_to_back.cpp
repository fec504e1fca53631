#include "io/front_to_back.hpp"

#include <filesystem>

#include "io/process.hpp"
#include "io/temporaries.hpp"

namespace portackpt::io {
namespace {

class FrontToBack : public Sink {
 public:
  FrontToBack(FileSystem& file_system, std::unique_ptr<Sink> target)
      : file_system_(file_system), target_(std::move(target)) {}
  FrontToBack(const FrontToBack&) = delete;
  FrontToBack& operator=(const FrontToBack&) = delete;

  ~FrontToBack() override {
    if (!staged_) return;
    staged_.reset();
    try {
      if (owner_ == process_id()) file_system_.discard(staged_path_);
    } catch (const std::exception&) {
      // A later save clears it.
    }
  }

  void reserve(std::uint64_t /*size*/) override { is_in_order_ = true; }
  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    return (is_in_order_ ? *target_ : staged()).write_some(offset, bytes);
  }
  void sync() override { target_->sync(); }

  void close() override {
    if (!is_in_order_) {
      staged().close();
      const auto source = file_system_.open(staged_path_);
      std::string piece(8 << 20, '\0');
      std::uint64_t offset = 0;
      while (const std::size_t size = source->read_some(offset, piece.data(), piece.size())) {
        write_all(*target_, offset, {piece.data(), size});
        offset += size;
        check_signals();
      }
    }
    target_->close();
  }

 private:
  Sink& staged() {
    if (!staged_) {
      const std::string folder = std::filesystem::temp_directory_path().string() + '/';
      clear_abandoned(file_system_, folder);
      staged_path_ = temporary_path(file_system_, folder);
      constexpr unsigned kUnchanged = ~0U;
      staged_ =
          file_system_.create(staged_path_, FileSystem::Status{true, 0600, kUnchanged, kUnchanged});
    }
    return *staged_;
  }

  FileSystem& file_system_;
  std::unique_ptr<Sink> target_;
  bool is_in_order_ = false;
  std::uint64_t owner_ = process_id();
  std::string staged_path_;
  std::unique_ptr<Sink> staged_;
};

}  // namespace

std::unique_ptr<Sink> front_to_back(FileSystem& file_system, std::unique_ptr<Sink> target) {
  return std::make_unique<FrontToBack>(file_system, std::move(target));
}

}  // namespace portackpt::io
