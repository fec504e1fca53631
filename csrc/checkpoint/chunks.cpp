#include "checkpoint/chunks.hpp"

#include "checkpoint/blocks.hpp"

namespace portackpt::checkpoint {

using hdf5::require;

// HDF5 counts the bytes of an element as one more dimension.
bool Chunks::can_cut(const Dataset& dataset) {
  return dataset.size > 0 && dataset.dtype != DType::string && !dataset.shape.empty() &&
         dataset.shape.size() < hdf5::kMaxRank;
}

hdf5::Shape Chunks::choose_shape(const Dataset& dataset, std::uint64_t block_size) {
  hdf5::Shape shape(dataset.shape.size(), 1);
  std::uint64_t most = block_size / dataset.item_size;
  for (std::size_t axis = shape.size(); axis-- > 0 && most > 0;) {
    const std::uint64_t extent = dataset.shape[axis];
    shape[axis] = block_count(extent, block_count(extent, most));
    most /= extent;
  }
  return shape;
}

Chunks::Chunks(const Dataset& dataset, hdf5::Shape shape)
    : whole_(dataset.shape),
      shape_(std::move(shape)),
      item_size_(dataset.item_size),
      row_size_(dataset.item_size) {
  require(can_cut(dataset) && shape_.size() == whole_.size(), "a dataset that cannot have chunks");
  std::size_t axis = shape_.size() - 1;
  for (; axis > 0 && shape_[axis] == whole_[axis]; --axis) row_size_ *= whole_[axis];
  rows_ = shape_[axis];
  extent_ = whole_[axis];
  require(rows_ >= 1 && rows_ <= extent_, "chunks that are empty or exceed their dataset");
  count_ = in_slab_ = block_count(extent_, rows_);
  while (axis-- > 0) {
    require(shape_[axis] == 1, "chunks that are not consecutive elements");
    count_ *= whole_[axis];
  }
  require(count_ <= kMaxMetadataSize, "more chunks than a file can list");
}

void Chunks::write_index(std::string& out, std::uint64_t address) {
  root = address + hdf5::index_root(grid());
  hdf5::write_index(out, address, grid(), [this](std::uint64_t chunk) {
    const std::uint64_t size = bounds[chunk + 1] - bounds[chunk];
    return hdf5::ChunkPlace{bounds[chunk], size - codec::lane_table_size(item_size_)};
  });
}

// HDF5 libraries use parts of the index that we do not, so all of it has to be what we would write.
void Chunks::read_index(std::string_view& bytes, std::uint64_t& address) {
  const std::uint64_t begin = root - hdf5::index_root(grid());
  hdf5::Cursor cursor(bytes);
  cursor.take(begin - address);
  const std::string_view index = cursor.take(index_size());
  bytes = cursor.rest();
  address = begin + index.size();
  const std::uint64_t padded = size(0).padded;
  bounds = {hdf5::read_index_entry(index, grid(), 0).address};
  for (std::uint64_t chunk = 0; chunk < count_; ++chunk) {
    const std::uint64_t stored = hdf5::read_index_entry(index, grid(), chunk).size;
    require(padded <= stored * codec::kGreatestRatio,
            "a chunk that claims to expand further than any can");
    require(stored <= 2 * padded + 4096, "a chunk that is larger than any can be");
    bounds.push_back(bounds.back() + stored + codec::lane_table_size(item_size_));
  }
  std::string expected;
  write_index(expected, begin);
  require(index == expected, "an index of chunks outside the subset");
}

std::uint64_t checksum_count(const Dataset& dataset, std::uint64_t block_size) {
  return block_count(dataset.size, block_size) + (dataset.chunks ? dataset.chunks->count() : 0);
}

}  // namespace portackpt::checkpoint
