#include "codec/chunk.hpp"

#include <algorithm>
#include <type_traits>

#include "codec/adler32.hpp"
#include "codec/planes.hpp"

namespace portackpt::codec {
namespace {

constexpr std::uint64_t kZlibHeader = 0x0178;
// The first three bits of a block that is not the last.
constexpr std::uint64_t kStored = 0, kFixedCode = 2;
// The last block has the fixed code, and nothing but its end.
constexpr std::uint64_t kLastBlock = 3;
constexpr unsigned kLastBlockBits = 10;
constexpr std::size_t kLongestStored = 0xFFFF;

// Calls `put` with the fields of a block that repeats one byte. A reader compares them.
template <typename Put>
void spell_run(unsigned char byte, std::size_t size, const Put& put) {
  const auto literal = [&] {
    byte < 144 ? put(reversed(0x30 + byte, 8), 8) : put(reversed(0x100 + byte, 9), 9);
  };
  constexpr std::uint32_t kLongestMatch = reversed(0xC5, 8);
  constexpr unsigned kDistanceOfOne = 5;  // bits, all zero
  put(kFixedCode, 3);
  literal();
  for (--size; size >= 258; size -= 258) put(kLongestMatch, 8 + kDistanceOfOne);
  while (size >= 3) {
    const auto length = static_cast<std::uint32_t>(std::min<std::size_t>(size, 10));
    put(reversed(length - 2, 7), 7 + kDistanceOfOne);
    size -= length;
  }
  for (; size > 0; --size) literal();
  put(0, 7);
}

template <typename Out>
void put_run(Out& out, char byte, std::size_t size) {
  spell_run(static_cast<unsigned char>(byte), size,
            [&](std::uint64_t bits, unsigned count) { out.put(bits, count); });
}

void expect_run(BitReader& in, char byte, std::size_t size) {
  spell_run(static_cast<unsigned char>(byte), size,
            [&](std::uint64_t bits, unsigned count) { in.expect(bits, count); });
}

std::uint64_t stored_length(std::size_t size) { return size | (size ^ 0xFFFF) << 16; }

LaneBits put_block(BitWriter& out, std::string_view plane, const Code& code,
                   Instructions instructions) {
  return put_coded(out, plane, code.lengths, instructions);
}

LaneBits put_block(BitCounter& out, std::string_view /*plane*/, const Code& code,
                   Instructions /*instructions*/) {
  out.put(0, code.block_bits);
  return {};
}

template <typename Out>
LaneBits put_plane(Out& out, std::string_view plane, Instructions instructions) {
  if (plane.substr(1) == plane.substr(0, plane.size() - 1)) {
    put_run(out, plane[0], plane.size());
    return {};
  }
  if (const auto code = choose_code(plane)) return put_block(out, plane, *code, instructions);
  for (std::size_t at = 0; at < plane.size(); at += kLongestStored) {
    const std::string_view part = plane.substr(at, kLongestStored);
    out.put(kStored, 3);
    out.align();
    out.put(stored_length(part.size()), 32);
    out.put_bytes(part);
  }
  return {};
}

void get_plane(BitReader& in, const LaneBits& lanes, char* plane, std::size_t size,
               Instructions instructions) {
  if (in.peek(3) == kFixedCode) {
    const std::uint32_t code = reversed(static_cast<std::uint32_t>(in.peek(3 + 9) >> 3), 9);
    const auto byte = static_cast<char>(code < 0x190 ? code / 2 - 0x30 : code);
    expect_run(in, byte, size);
    std::memset(plane, byte, size);
    return;
  }
  if (in.peek(3) != kStored) return get_coded(in, lanes, plane, size, instructions);
  for (std::size_t at = 0; at < size; at += kLongestStored) {
    const std::size_t part = std::min(size - at, kLongestStored);
    in.expect(kStored, 3);
    in.align();
    in.expect(stored_length(part), 32);
    in.get_bytes(part).copy(plane + at, part);
  }
}

template <typename Out>
void put_chunk(Out& out, const char* elements, const ChunkSize& size, char* scratch,
               Instructions instructions) {
  const std::size_t count = size.used / size.item;
  const std::size_t padding = size.padded / size.item - count;
  shuffle(elements, count, size.item, scratch, instructions);
  Adler32 adler;
  std::array<LaneBits, 16> lanes{};
  out.put(kZlibHeader, 16);
  for (std::size_t number = 0; number < size.item; ++number) {
    const std::string_view plane(scratch + number * count, count);
    lanes.at(number) = put_plane(out, plane, instructions);
    if (padding > 0) put_run(out, 0, padding);
    if constexpr (std::is_same_v<Out, BitWriter>) adler.add(plane, instructions);
    adler.add_zeros(padding);
  }
  out.put(kLastBlock, kLastBlockBits);
  out.align();
  for (int shift = 24; shift >= 0; shift -= 8) out.put(adler.value() >> shift & 0xFF, 8);
  out.put_bytes({reinterpret_cast<const char*>(lanes.data()), lane_table_size(size.item)});
}

}  // namespace

std::size_t compress(const char* elements, const ChunkSize& size, char* scratch, char* into,
                     Instructions instructions) {
  BitWriter out(into);
  put_chunk(out, elements, size, scratch, instructions);
  return out.position() / 8;
}

std::size_t compressed_size(const char* elements, const ChunkSize& size, char* scratch) {
  BitCounter out;
  put_chunk(out, elements, size, scratch, Instructions::best);
  return out.position / 8;
}

// Adler-32 is not compared. The caller has stronger checksums of the input and of the output.
bool decompress(std::string_view stored, const ChunkSize& size, char* scratch, char* into,
                Instructions instructions) {
  static_assert(lane_table_size(1) >= kSlack);
  if (stored.size() < lane_table_size(size.item)) return false;
  const std::size_t count = size.used / size.item;
  const std::size_t padding = size.padded / size.item - count;
  const std::size_t stream_size = stored.size() - lane_table_size(size.item);
  BitReader in(stored.substr(0, stream_size));
  hdf5::Cursor lanes(stored.substr(stream_size));
  try {
    in.expect(kZlibHeader, 16);
    for (std::size_t number = 0; number < size.item; ++number) {
      get_plane(in, lanes.get<LaneBits>(), scratch + number * count, count, instructions);
      if (padding > 0) expect_run(in, 0, padding);
    }
    in.expect(kLastBlock, kLastBlockBits);
    in.align();
  } catch (const hdf5::Malformed&) {
    return false;
  }
  if (in.left() != 32) return false;
  unshuffle(scratch, count, size.item, into, instructions);
  return true;
}

}  // namespace portackpt::codec
