// Appends extents to a file in parallel, summing block checksums on the way.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "checkpoint/blocks.hpp"
#include "io/file.hpp"
#include "io/parallel.hpp"

namespace portackpt::checkpoint {

using WriteExtent = Extent<const char>;

// Bytes are gathered into a buffer, summed there and written from there. That aligns them for
// direct I/O, joins small tensors into large writes, and keeps the checksums true of the file even
// if another thread is changing a tensor.
class DataWriter {
 public:
  // `head` is the start of the file, and shorter than a page.
  DataWriter(io::Sink& sink, std::string head, std::uint64_t block_size, bool durable);

  // For a file whose size is not known in advance: the data is about to reach `end`.
  void allocate(std::uint64_t end);

  // The extents are in order and follow all earlier ones. Gaps are filled with zeros.
  void append(const std::vector<WriteExtent>& extents, const io::Progress& progress,
              std::vector<std::uint32_t>& sums);

  // Writes the last, partial page, with zeros up to `end`.
  void finish(std::uint64_t end);

 private:
  // Fills `window` with the file's bytes from `begin` to `end`; returns how many are data.
  std::uint64_t gather(const std::vector<WriteExtent>& extents, std::uint64_t begin,
                       std::uint64_t end, char* window, PartialSums& sums) const;
  void write_buffered(std::uint64_t offset, std::string_view bytes);

  io::Sink& sink_;
  std::uint64_t block_size_;
  bool durable_;
  std::uint64_t written_ = 0;  // a whole number of pages
  std::string held_;           // what follows them
  std::mutex unsynced_mutex_;
  std::uint64_t unsynced_ = 0;
  io::WorkerBuffers buffers_{io::kMaxWorkers};
};

}  // namespace portackpt::checkpoint
