// One compressed chunk: a zlib stream of its planes, and then the sizes of their lanes.
// spec/compression.md has the layout.
#pragma once

#include <cstdint>
#include <string_view>

#include "codec/huffman.hpp"

namespace portackpt::codec {

// A run takes 13 bits for 258 bytes, and nothing else in a stream is as short.
constexpr std::uint64_t kGreatestRatio = 160;

struct ChunkSize {
  std::size_t item;    // 1, 2, 4, 8 or 16 bytes
  std::size_t used;    // the bytes that lie within the dataset
  std::size_t padded;  // HDF5 gives each chunk the same size, even at the dataset's edge
};

constexpr std::size_t lane_table_size(std::size_t item_size) {
  return item_size * sizeof(LaneBits);
}

// The room that `compress` needs, if no plane gains anything.
constexpr std::size_t room_for(const ChunkSize& size) {
  return size.padded + size.padded / 8192 + 128 * size.item + 32;
}

// Returns the size of the result. `scratch` has room for the used bytes.
std::size_t compress(const char* elements, const ChunkSize& size, char* scratch, char* into,
                     Instructions instructions = Instructions::best);

// What `compress` would return, in half its time.
std::size_t compressed_size(const char* elements, const ChunkSize& size, char* scratch);

// False if `stored` is no such chunk, and then `into` is as it was. Any bytes are safe to pass.
[[nodiscard]] bool decompress(std::string_view stored, const ChunkSize& size, char* scratch,
                              char* into, Instructions instructions = Instructions::best);

}  // namespace portackpt::codec
