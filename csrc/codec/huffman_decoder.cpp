#include <algorithm>
#include <utility>

#include "codec/huffman.hpp"

namespace portackpt::codec {
namespace {

using hdf5::require;

constexpr std::size_t kPatterns = 1 << kLongestCode;
constexpr std::size_t kMostSymbols = 6;  // of one look-up
constexpr std::size_t kLookUps = 5;      // of one round, for which one word has enough bits
constexpr std::size_t kRoundBits = kLookUps * kLongestCode;
constexpr std::size_t kRoundBytes = (kLookUps - 1) * kMostSymbols + 8;

// What each pattern of the next bits starts with. The end of the block is no symbol and no bits, so
// a lane that meets it gets no further.
class Table {
 public:
  explicit Table(const Lengths& lengths, const std::array<std::uint16_t, kEndOfBlock + 1>& codes)
      : lengths_(lengths) {
    std::array<std::uint16_t, kPatterns> first{};  // a symbol, and above it its length
    first.fill(0xFF00);
    for (std::size_t symbol = 0; symbol < kEndOfBlock; ++symbol) {
      if (lengths[symbol] == 0) continue;
      for (std::size_t at = codes[symbol]; at < kPatterns;
           at += std::size_t{1} << lengths[symbol]) {
        first[at] = static_cast<std::uint16_t>(symbol | lengths[symbol] << 8);
      }
    }
    // A pattern is its first symbol and then a shorter pattern. Those of n bits start at 2^n.
    entries_[1] = 0;
    for (unsigned width = 1; width <= kLongestCode; ++width) {
      const std::size_t start = std::size_t{1} << width;
      for (std::size_t pattern = 0; pattern < start; ++pattern) {
        const unsigned length = first[pattern] >> 8;
        entries_[start + pattern] =
            length > width ? 0 : joined(first[pattern], entries_[(start + pattern) >> length]);
      }
    }
  }

  // Six bytes of symbols, their number, and the number of their bits.
  const unsigned char* at(std::uint64_t bits) const {
    return reinterpret_cast<const unsigned char*>(&entries_[kPatterns + bits % kPatterns]);
  }
  unsigned length_of(unsigned char symbol) const { return lengths_[symbol]; }

 private:
  std::uint64_t joined(std::uint64_t first, std::uint64_t rest) const {
    std::uint64_t count = rest >> 48 & 0xFF;
    std::uint64_t bits = rest >> 56;
    if (count == kMostSymbols) --count, bits -= lengths_[rest >> 40 & 0xFF];
    return (first & 0xFF) | (rest << 24 >> 16) | (count + 1) << 48 | (bits + (first >> 8)) << 56;
  }

  const Lengths& lengths_;
  std::array<std::uint64_t, 2 * kPatterns> entries_;
};

struct Lane {
  std::uint64_t position;  // in bits
  std::uint64_t end;
  char* out;
  char* out_end;

  // How many it can make without a look at either end.
  std::size_t safe_rounds() const {
    return std::min<std::size_t>((end - position) / kRoundBits,
                                 static_cast<std::size_t>(out_end - out) / kRoundBytes);
  }
};

PORTACKPT_INLINE std::uint64_t bits_at(const char* stream, std::uint64_t position) {
  return word_at(stream + position / 8) >> position % 8;
}

PORTACKPT_INLINE void look_up(const Table& table, std::uint64_t& bits, char*& out) {
  const unsigned char* entry = table.at(bits);
  bits >>= entry[7];
  const unsigned count = entry[kMostSymbols];
  std::memcpy(out, entry, 8);
  out += count;
}

// Goes on until one of the lanes is near its end.
template <std::size_t... kLane>
PORTACKPT_INLINE void decode_most(const Table& table, const char* stream, Lane* lanes,
                                  std::index_sequence<kLane...> /*all*/) {
  while (std::size_t rounds = std::min({lanes[kLane].safe_rounds()...})) {
    char* out[] = {lanes[kLane].out...};
    for (; rounds > 0; --rounds) {
      // How far the top bit has moved down tells how many bits the round has taken.
      std::uint64_t bits[] = {(bits_at(stream, lanes[kLane].position) | 1ULL << 63)...};
      static_assert(kLookUps == 5);
      (look_up(table, bits[kLane], out[kLane]), ...);
      (look_up(table, bits[kLane], out[kLane]), ...);
      (look_up(table, bits[kLane], out[kLane]), ...);
      (look_up(table, bits[kLane], out[kLane]), ...);
      (look_up(table, bits[kLane], out[kLane]), ...);
      ((lanes[kLane].position += 63 - highest_bit(bits[kLane])), ...);
    }
    require(((std::exchange(lanes[kLane].out, out[kLane]) != out[kLane]) && ...),
            "a block that ends early");
  }
}

PORTACKPT_INLINE void decode_lanes(const Table& table, const char* stream, Lane* lanes) {
  decode_most(table, stream, lanes, std::make_index_sequence<kLanes>());
  for (Lane* lane = lanes; lane < lanes + kLanes; ++lane) {
    decode_most(table, stream, lane, std::make_index_sequence<1>());
    for (; lane->out < lane->out_end && lane->position < lane->end; ++lane->out) {
      const unsigned char* entry = table.at(bits_at(stream, lane->position));
      require(entry[kMostSymbols] != 0, "a block that ends early");
      *lane->out = static_cast<char>(entry[0]);
      lane->position += table.length_of(entry[0]);
    }
    require(lane->out == lane->out_end && lane->position == lane->end, "a lane of another size");
  }
}

#ifdef PORTACKPT_MAY_HAVE_BMI2
__attribute__((target("bmi2,lzcnt"))) void decode_lanes_with_bmi2(const Table& table,
                                                                  const char* stream, Lane* lanes) {
  decode_lanes(table, stream, lanes);
}
#endif

}  // namespace

void get_coded(BitReader& in, const LaneBits& lane_bits, char* into, std::size_t size,
               [[maybe_unused]] Instructions instructions) {
  in.expect(kCodedStart, kCodedStartBits);
  in.expect(0, 3 * 3);
  in.expect(kLengthCodes, 3 * 16);
  Lengths lengths{};
  for (std::uint8_t& length : lengths) {
    length = static_cast<std::uint8_t>(reversed(static_cast<std::uint32_t>(in.get(4)), 4));
  }
  in.expect(kDistanceLengths, 2 * 4);
  const auto codes = codes_of(lengths);
  std::array<Lane, kLanes> lanes{};
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    const std::uint64_t start = in.position();
    in.skip(lane_bits[lane]);
    lanes[lane] = {start, in.position(), into + lane_start(lane, size),
                   into + lane_start(lane + 1, size)};
  }
  in.expect(codes[kEndOfBlock], lengths[kEndOfBlock]);
  const Table table(lengths, codes);
#ifdef PORTACKPT_MAY_HAVE_BMI2
  if (instructions == Instructions::best && __builtin_cpu_supports("bmi2")) {
    return decode_lanes_with_bmi2(table, in.data(), lanes.data());
  }
#endif
  decode_lanes(table, in.data(), lanes.data());
}

}  // namespace portackpt::codec
