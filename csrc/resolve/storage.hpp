// Where the other files of a checkpoint come from: its base, or its index and shards.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "io/file.hpp"

namespace portackpt::resolve {

// A process may have as few as 256 files open, and a checkpoint thousands of shards.
constexpr std::size_t kMostOpenFiles = 128;

// A *name* is a bare file name, which has been checked and is to be taken literally. A *location*
// is the storage's own word for one file, and appears in messages. Many threads may call at once.
class Storage {
 public:
  virtual ~Storage() = default;
  // Where a file of this name may lie, the likeliest first. A directory of shards gives one.
  virtual std::vector<std::string> locate(const std::string& name) = 0;
  // Other files that may be the base with this digest. It is the last resort, so it may be slow.
  virtual std::vector<std::string> search(const std::string& /*digest*/) { return {}; }
  // Null if no regular file is there.
  virtual std::unique_ptr<io::Source> open(const std::string& location) = 0;
  // The sizes of the files in a directory, by name: at least of its shards and of `.metadata`.
  virtual std::map<std::string, std::uint64_t> sizes() { return {}; }
  // Further shards than these are opened anew for each read.
  virtual std::size_t most_open() const { return kMostOpenFiles; }
};

}  // namespace portackpt::resolve
