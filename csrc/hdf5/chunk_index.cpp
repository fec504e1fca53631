#include "hdf5/chunk_index.hpp"

#include <algorithm>

namespace portackpt::hdf5 {
namespace {

// HDF5 libraries read and rewrite a node with room for this many, however few it has.
constexpr std::uint64_t kChildren = 64;
constexpr std::uint64_t kNodeHeaderSize = 24;

std::uint64_t key_size(const ChunkGrid& grid) { return 8 + 8 * (grid.shape.size() + 1); }

std::uint64_t node_size(const ChunkGrid& grid) {
  return kNodeHeaderSize + kChildren * (key_size(grid) + 8) + key_size(grid);
}

std::uint64_t nodes_over(std::uint64_t children) { return (children + kChildren - 1) / kChildren; }

// The key after the last chunk is that chunk's far corner.
void write_key(std::string& out, const ChunkGrid& grid, std::uint64_t chunk, std::uint64_t size) {
  const bool is_end = chunk == grid.count;
  put<std::uint32_t>(out, size);
  put<std::uint32_t>(out, 0);  // no filter was skipped
  const std::size_t corner = out.size();
  out.resize(corner + 8 * grid.shape.size());
  chunk = std::min(chunk, grid.count - 1);
  for (std::size_t axis = grid.shape.size(); axis-- > 0;) {
    const std::uint64_t along = (grid.shape[axis] + grid.chunk[axis] - 1) / grid.chunk[axis];
    put_at<std::uint64_t>(out, corner + 8 * axis, (chunk % along + is_end) * grid.chunk[axis]);
    chunk /= along;
  }
  put<std::uint64_t>(out, is_end ? grid.item_size : 0);
}

}  // namespace

std::uint64_t index_size(const ChunkGrid& grid) { return index_root(grid) + node_size(grid); }

std::uint64_t index_root(const ChunkGrid& grid) {
  std::uint64_t before = 0;
  for (std::uint64_t nodes = nodes_over(grid.count); nodes > 1; nodes = nodes_over(nodes)) {
    before += nodes;
  }
  return before * node_size(grid);
}

void write_index(std::string& out, std::uint64_t address, const ChunkGrid& grid,
                 const std::function<ChunkPlace(std::uint64_t chunk)>& place_of) {
  const std::uint64_t size = node_size(grid);
  const auto key = [&](std::uint64_t chunk) {
    write_key(out, grid, std::min(chunk, grid.count),
              chunk < grid.count ? place_of(chunk).size : 0);
  };
  std::uint64_t children = grid.count;
  std::uint64_t chunks_in_child = 1;
  for (unsigned level = 0; level == 0 || children > 1; ++level) {
    const std::uint64_t level_below = address - children * size;
    for (std::uint64_t first = 0; first < children; first += kChildren, address += size) {
      const std::uint64_t end = std::min(first + kChildren, children);
      const std::size_t start = out.size();
      out += "TREE\1";
      put<std::uint8_t>(out, level);
      put<std::uint16_t>(out, end - first);
      put<std::uint64_t>(out, first > 0 ? address - size : kUndefinedAddress);
      put<std::uint64_t>(out, end < children ? address + size : kUndefinedAddress);
      for (std::uint64_t child = first; child < end; ++child) {
        key(child * chunks_in_child);
        put<std::uint64_t>(out, level == 0 ? place_of(child).address : level_below + child * size);
      }
      key(end * chunks_in_child);
      out.resize(start + size);
    }
    children = nodes_over(children);
    chunks_in_child *= kChildren;
  }
}

ChunkPlace read_index_entry(std::string_view index, const ChunkGrid& grid, std::uint64_t chunk) {
  Cursor cursor(index.substr(chunk / kChildren * node_size(grid) + kNodeHeaderSize +
                             chunk % kChildren * (key_size(grid) + 8)));
  const auto size = cursor.get<std::uint32_t>();
  cursor.take(key_size(grid) - 4);
  return {cursor.get<std::uint64_t>(), size};
}

}  // namespace portackpt::hdf5
