// Compresses datasets in rounds. Other threads encode one round while the caller writes the last.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/data_layout.hpp"

namespace portackpt::checkpoint {

class Compressor {
 public:
  using Append = std::function<void(const std::vector<WriteExtent>&, const io::Progress&)>;

  // Without `append`, it only finds out where everything would lie.
  Compressor(Tree& tree, DataLayout& layout, Append append)
      : tree_(tree), layout_(layout), append_(std::move(append)) {}

  // The parts need not outlive the call. A dataset gets its place when its first bytes come.
  void write(const std::vector<Part>& parts, const io::Progress& progress);
  // Writes what is still held back.
  void flush(const io::Progress& progress);

  bool has_compressed() const { return has_compressed_; }

 private:
  // One whole chunk, or a part of a dataset that stays as it is.
  struct Unit {
    Part part;
    std::uint64_t slot = 0;  // where in the round's buffer a chunk is encoded
    const char* stored = nullptr;
    std::uint64_t stored_size = 0;
    std::uint32_t checksum = 0;
    PartialSums sums = {};
  };
  struct Round {
    std::vector<Unit> units;
    std::deque<std::string> joined;  // chunks that came in several parts
    std::uint64_t room = 0;
    std::uint64_t chunk_bytes = 0;
    std::uint64_t other_bytes = 0;
  };

  void choose_layouts(const std::vector<Part>& parts);
  void add_chunks(Part part, const io::Progress& progress);
  void turn(const io::Progress& progress);
  void encode(Round& round);

  Tree& tree_;
  DataLayout& layout_;
  Append append_;
  Round filling_;
  Round encoded_;
  std::string begun_;  // the chunk that the last part has ended in
  std::size_t turns_ = 0;
  std::uint64_t index_bytes_ = 0;
  bool has_compressed_ = false;
  io::WorkerBuffers rounds_{2};
  io::WorkerBuffers scratch_{io::kMaxWorkers};
};

}  // namespace portackpt::checkpoint
