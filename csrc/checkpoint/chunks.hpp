// How a compressed dataset is cut into chunks, and where they lie: spec/compression.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tree.hpp"
#include "codec/chunk.hpp"
#include "hdf5/chunk_index.hpp"

namespace portackpt::checkpoint {

// Each chunk is consecutive bytes of the dataset: some rows along one axis, whole in the axes after
// it. So a range of bytes is a range of chunks.
class Chunks {
 public:
  static bool can_cut(const Dataset& dataset);
  // The shape of at most `block_size` bytes that leaves the least padding.
  static hdf5::Shape choose_shape(const Dataset& dataset, std::uint64_t block_size);

  // Throws hdf5::Malformed unless this is such a shape.
  Chunks(const Dataset& dataset, hdf5::Shape shape);

  const hdf5::Shape& shape() const { return shape_; }
  std::uint64_t count() const { return count_; }
  // The first byte of a chunk in the dataset. `count()` gives the dataset's size.
  std::uint64_t start(std::uint64_t chunk) const {
    return (chunk / in_slab_ * extent_ + chunk % in_slab_ * rows_) * row_size_;
  }
  std::uint64_t holding(std::uint64_t byte) const {
    return byte / row_size_ / extent_ * in_slab_ + byte / row_size_ % extent_ / rows_;
  }
  codec::ChunkSize size(std::uint64_t chunk) const {
    return {item_size_, start(chunk + 1) - start(chunk), rows_ * row_size_};
  }

  std::uint64_t index_size() const { return hdf5::index_size(grid()); }
  // Appends the index, which will lie at `address`, and notes its root.
  void write_index(std::string& out, std::uint64_t address);
  // Finds `bounds` in the `bytes` at `address`, and takes the index and what precedes it off them.
  void read_index(std::string_view& bytes, std::uint64_t& address);

  std::uint64_t root = 0;  // the address of the index's root
  // The address of each chunk, and the end of the last one.
  std::vector<std::uint64_t> bounds;

 private:
  hdf5::ChunkGrid grid() const { return {whole_, shape_, item_size_, count_}; }

  hdf5::Shape whole_;
  hdf5::Shape shape_;
  std::uint32_t item_size_;
  std::uint64_t row_size_;
  std::uint64_t rows_ = 0;     // of a chunk
  std::uint64_t extent_ = 0;   // the rows of a slab, which is whole along the axis
  std::uint64_t in_slab_ = 0;  // chunks
  std::uint64_t count_ = 0;
};

inline std::uint64_t stored_size(const Dataset& dataset) {
  return dataset.chunks ? dataset.chunks->bounds.back() - dataset.offset : dataset.size;
}

// Its entries in the table of checksums: one for each block, and then one for each chunk.
std::uint64_t checksum_count(const Dataset& dataset, std::uint64_t block_size);

}  // namespace portackpt::checkpoint
