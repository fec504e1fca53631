// A deflate block of literals under a Huffman code of its own: spec/compression.md, "A coded
// plane".
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "codec/bits.hpp"
#include "codec/instructions.hpp"

namespace portackpt::codec {

constexpr unsigned kLongestCode = 11;
constexpr std::size_t kEndOfBlock = 256;

// The length of each symbol's code in bits, or zero if it has none.
using Lengths = std::array<std::uint8_t, kEndOfBlock + 1>;

// Each code waits for the one before it. So the bytes are cut into lanes, and a reader that is told
// how many bits each lane has decodes them side by side.
constexpr std::size_t kLanes = 4;
using LaneBits = std::array<std::uint32_t, kLanes>;

constexpr std::size_t lane_start(std::size_t lane, std::size_t size) {
  return lane * size / kLanes;
}

struct Code {
  Lengths lengths;
  std::uint64_t block_bits;
};

// The best code for these bytes, or nothing if that gains too little to be worth decoding.
std::optional<Code> choose_code(std::string_view bytes);

LaneBits put_coded(BitWriter& out, std::string_view bytes, const Lengths& lengths,
                   Instructions instructions);

// Throws hdf5::Malformed unless the block has exactly `size` bytes, in these lanes.
void get_coded(BitReader& in, const LaneBits& lanes, char* into, std::size_t size,
               Instructions instructions);

// The rest serves those two.

// A block that is not the last, with 257 literal codes, 2 distance codes and 19 length codes.
constexpr std::uint64_t kCodedStart = 2 << 1 | 1 << 8 | 15 << 13;
constexpr unsigned kCodedStartBits = 17;
// After three unused ones, the code for each length from 0 to 15 has four bits.
constexpr std::uint64_t kLengthCodes = 04444444444444444;
// Both distances have a code of one bit, since some inflaters want a complete code.
constexpr std::uint64_t kDistanceLengths = 0x88;

// With the first bit lowest. Throws hdf5::Malformed unless the code is complete.
std::array<std::uint16_t, kEndOfBlock + 1> codes_of(const Lengths& lengths);

}  // namespace portackpt::codec
