// The version 1 B-tree that lists a dataset's chunks. The subset has one encoding for each list.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "hdf5/dataspace.hpp"

namespace portackpt::hdf5 {

struct ChunkGrid {
  const Shape& shape;
  const Shape& chunk;
  std::uint32_t item_size;
  std::uint64_t count;  // of the chunks
};

struct ChunkPlace {
  std::uint64_t address;
  std::uint64_t size;
};

std::uint64_t index_size(const ChunkGrid& grid);

// The root is the last node, and this far from the start.
std::uint64_t index_root(const ChunkGrid& grid);

// Appends the index, which will lie at `address`. Chunks are numbered in C order.
void write_index(std::string& out, std::uint64_t address, const ChunkGrid& grid,
                 const std::function<ChunkPlace(std::uint64_t chunk)>& place_of);

// What an index of `index_size` bytes says of one chunk. Nothing else in it is looked at.
ChunkPlace read_index_entry(std::string_view index, const ChunkGrid& grid, std::uint64_t chunk);

}  // namespace portackpt::hdf5
