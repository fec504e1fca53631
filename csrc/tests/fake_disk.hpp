// A file system in memory whose calls can be shortened or failed, and whose power can be cut.
#pragma once

#include <limits>
#include <map>
#include <mutex>
#include <set>

#include "io/file.hpp"

namespace portackpt::tests {

class FakeDisk : public io::FileSystem {
 public:
  // How it behaves.
  std::size_t largest_transfer = std::numeric_limits<std::size_t>::max();
  std::size_t failing_call = 0;  // counted from 1; it throws EIO
  bool stays_down = false;       // so do all later calls, as if the machine had stopped
  bool concurrent = true;
  bool cached = true;
  bool direct = false;
  io::ReadHints hints;
  std::set<std::string, std::less<>> ended;  // the tags of processes that are gone

  // What it has seen.
  std::vector<std::string> calls;
  std::uint64_t bytes_read = 0;
  std::uint64_t names_listed = 0;
  bool written_in_order = true;

  void put(const std::string& path, const std::string& bytes);
  std::string& bytes(const std::string& path) { return names_.at(path)->bytes; }
  std::size_t file_count() const { return names_.size(); }
  // Forgets unsynced bytes, and unsynced names too unless they happened to reach the disk.
  void cut_power(bool names_survive);

  std::unique_ptr<io::Source> open(const std::string& path) override;
  std::unique_ptr<io::Sink> create(const std::string& path,
                                   const std::optional<Status>& like) override;
  std::unique_ptr<io::Sink> open_stream(const std::string& path) override;
  std::optional<Status> status(const std::string& path) override;
  std::optional<std::uint64_t> file_size(const std::string& path) override;
  std::string resolve(const std::string& path) override;
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  void sync_directory(const std::string& path) override;
  void list(const std::string& folder, const Visit& visit) override;
  std::string process_tag() override { return "host-1"; }
  void remove_if_abandoned(const std::string& path, std::string_view tag) override {
    if (ended.count(tag) != 0) remove(path);
  }

 private:
  struct File {
    std::string bytes;
    std::string synced;
  };
  class FileSource;
  class FileSink;

  [[nodiscard]] std::unique_lock<std::mutex> enter(const char* call);

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<File>> names_;
  std::map<std::string, std::shared_ptr<File>> synced_names_;
};

}  // namespace portackpt::tests
