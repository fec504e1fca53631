// All file I/O goes through these interfaces, so that tests can make any call fail.
#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "io/memory.hpp"

namespace portackpt::io {

class SystemError : public std::system_error {
 public:
  // `advice` is a literal, for where the system's own words would mislead.
  SystemError(int number, std::string path, const char* advice = nullptr)
      : std::system_error(number, std::generic_category(),
                          advice != nullptr ? path + ": " + advice : path),
        path_(std::move(path)),
        advice_(advice) {}
  const std::string& path() const noexcept { return path_; }
  const char* advice() const noexcept { return advice_; }
  SystemError about(const std::string& path) const { return {code().value(), path, advice_}; }

 private:
  std::string path_;
  const char* advice_;
};

// Called during a wait that may be long, such as for a pipe's reader or a large sync. A program
// that acts on signals later, as Python does, sets it once to a function that may throw.
inline void (*check_signals)() = [] {};

// The best way to read a source whose bytes are not in memory. Zero means as for a local disk.
struct ReadHints {
  std::uint64_t request_size = 0;  // to give one is to say that each request is slow
  std::size_t parallelism = 0;
  bool reads_ahead = false;  // the system fetches what follows a read by itself
};

// A source's bytes where they lie in memory, which spares the system's copy of them. Many threads
// may use it at once.
class View {
 public:
  virtual ~View() = default;
  // Whether this thread may `read`. That can change, so ask again before each few megabytes.
  virtual bool is_safe() const = 0;
  // Copies the bytes to `into` and sets `sum` to their CRC32C; either may be null. False if the
  // source was cut short or its disk has failed. The rest of the page where it was cut reads as
  // zero.
  virtual bool read(std::uint64_t offset, char* into, std::size_t size, std::uint32_t* sum) = 0;
};

// Bytes to read. Every method may be called from many threads at once.
class Source {
 public:
  virtual ~Source() = default;
  virtual std::uint64_t size() = 0;
  virtual ReadHints read_hints() const { return {}; }
  // May read less than asked; reads nothing only at the end.
  virtual std::size_t read_some(std::uint64_t offset, char* into, std::size_t size) = 0;
  // For each offset, whether reading there is a copy from memory rather than a wait for a device.
  virtual std::vector<bool> cached(const std::vector<std::uint64_t>& offsets) {
    return std::vector<bool>(offsets.size(), false);
  }
  // Reads past the page cache; all three arguments are multiples of kPage. False means "use
  // read_some instead".
  virtual bool read_direct(std::uint64_t /*offset*/, char* /*into*/, std::size_t /*size*/) {
    return false;
  }
  // Null unless a view is the faster way to read around these offsets, which are `cached`.
  virtual std::unique_ptr<View> view(const std::vector<std::uint64_t>& /*offsets*/) {
    return nullptr;
  }
  // A private, writable mapping of everything, or null where there can be none.
  virtual Memory map() { return nullptr; }
};

// Somewhere to write.
class Sink {
 public:
  virtual ~Sink() = default;
  // If not, writes come from one thread, and in order until the writer has to go back to the start.
  virtual bool concurrent() const { return false; }
  // Writes at least one byte.
  virtual std::size_t write_some(std::uint64_t offset, std::string_view bytes) = 0;
  // The counterpart of Source::read_direct.
  virtual bool write_direct(std::uint64_t /*offset*/, std::string_view /*bytes*/) { return false; }
  // Comes before any write, and only if the writer will not go back.
  virtual void reserve(std::uint64_t /*size*/) {}
  // Sets room aside for bytes that are about to be written, which makes writing them faster.
  virtual void allocate(std::uint64_t /*offset*/, std::uint64_t /*size*/) {}
  // Has the disk start on a range that is written, so that `sync` finds less to do.
  virtual void start_sync(std::uint64_t /*offset*/, std::size_t /*size*/) {}
  // May be called more than once, and beside writes.
  virtual void sync() {}
  virtual void close() {}
};

// Paths are the system's own bytes, or UTF-8 on Windows.
class FileSystem {
 public:
  struct Status {
    bool regular;
    unsigned mode = 0;
    unsigned owner = 0;
    unsigned group = 0;
  };
  using Visit = std::function<void(std::string_view name)>;

  virtual ~FileSystem() = default;
  virtual std::unique_ptr<Source> open(const std::string& path) = 0;
  // Fails if the path exists. The file gets the permissions of `like`, or else the usual ones.
  virtual std::unique_ptr<Sink> create(const std::string& path,
                                       const std::optional<Status>& like) = 0;
  // For a pipe or a device.
  virtual std::unique_ptr<Sink> open_stream(const std::string& path) = 0;
  // Null, except in a bucket that takes a file only from front to back and may be unable to rename.
  // There it writes the new file `path` itself, which appears on close() or if the process is
  // killed.
  virtual std::unique_ptr<Sink> upload(const std::string& /*path*/) { return nullptr; }
  // Of a destination, following links: nothing if it is absent, an error if it may not be written.
  virtual std::optional<Status> status(const std::string& path) = 0;
  // Of a regular file, following links. Nothing if the path leads to anything else, or nowhere.
  virtual std::optional<std::uint64_t> file_size(const std::string& path) = 0;
  // The absolute path that a write would reach, also through a link to a file that is not there.
  // Its separators are slashes on every system.
  virtual std::string resolve(const std::string& path) = 0;
  virtual void rename(const std::string& from, const std::string& to) = 0;
  virtual void remove(const std::string& path) = 0;
  // The same, but the file's room may come free only a little later.
  virtual void discard(const std::string& path) { remove(path); }
  virtual void sync_directory(const std::string& path) = 0;
  // As many of the folder's names as can be read.
  virtual void list(const std::string& folder, const Visit& visit) = 0;
  // Names this host and process, in characters that a file name can hold, without a dot.
  virtual std::string process_tag() = 0;
  // Removes a file that the process with this tag created, if that process has left it for good.
  virtual void remove_if_abandoned(const std::string& path, std::string_view tag) = 0;
};

FileSystem& native_file_system();

// False if the source ends first.
inline bool read_exactly(Source& source, std::uint64_t offset, char* into, std::size_t size) {
  for (std::size_t done = 0, got = 0; done < size; done += got) {
    got = source.read_some(offset + done, into + done, size - done);
    if (got == 0) return false;
  }
  return true;
}

inline void write_all(Sink& sink, std::uint64_t offset, std::string_view bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const std::size_t written = sink.write_some(offset + done, bytes.substr(done));
    if (written == 0) throw SystemError(EIO, "a destination that takes no more bytes");
    done += written;
  }
}

}  // namespace portackpt::io
