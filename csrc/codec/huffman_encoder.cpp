#include <algorithm>
#include <utility>
#include <vector>

#include "codec/huffman.hpp"

#ifdef PORTACKPT_MAY_HAVE_AVX512
#include <immintrin.h>
#endif

namespace portackpt::codec {
namespace {

using Counts = std::array<std::uint32_t, kEndOfBlock + 1>;

constexpr std::uint64_t kHeaderBits = kCodedStartBits + 3 * 19 + 4 * (kEndOfBlock + 3);

// Whether two bytes of a sample are equal hardly more often than chance has it.
bool looks_like_noise(std::string_view bytes) {
  constexpr std::size_t kWords = 256;
  if (bytes.size() < 8 * kWords) return false;
  const std::size_t step = bytes.size() / kWords;
  std::array<std::uint32_t, 256> seen{};
  std::uint64_t equal_pairs = 0;
  for (std::size_t i = 0; i < kWords; ++i) {
    // The places are uneven, or they might all lie in one column of a matrix.
    std::uint64_t word = word_at(bytes.data() + i * step + i * 40503 % (step - 7));
    for (int byte = 0; byte < 8; ++byte, word >>= 8) equal_pairs += seen[word & 255]++;
  }
  constexpr std::uint64_t kByChance = (8 * kWords) * (8 * kWords) / 2 / 256;
  return equal_pairs < kByChance * 5 / 4;
}

// With one table, each of a series of equal bytes would wait for the count before it.
Counts count(std::string_view bytes) {
  std::array<std::array<std::uint32_t, 264>, 8> tables{};
  const auto* next = reinterpret_cast<const unsigned char*>(bytes.data());
  const auto* const end = next + bytes.size();
  for (; end - next >= 8; next += 8) {
    ++tables[0][next[0]], ++tables[1][next[1]], ++tables[2][next[2]], ++tables[3][next[3]];
    ++tables[4][next[4]], ++tables[5][next[5]], ++tables[6][next[6]], ++tables[7][next[7]];
  }
  for (; next < end; ++next) ++tables[0][*next];
  Counts counts{};
  for (const auto& table : tables) {
    for (std::size_t symbol = 0; symbol < 256; ++symbol) counts[symbol] += table[symbol];
  }
  counts[kEndOfBlock] = 1;
  return counts;
}

// By package-merge, which gives the shortest output that a limit on the lengths allows.
Lengths best_lengths(const Counts& counts) {
  std::vector<std::pair<std::uint64_t, std::size_t>> leaves;
  for (std::size_t symbol = 0; symbol < counts.size(); ++symbol) {
    if (counts[symbol] != 0) leaves.emplace_back(counts[symbol], symbol);
  }
  std::sort(leaves.begin(), leaves.end());
  std::array<std::array<bool, 2 * kEndOfBlock + 2>, kLongestCode> is_leaf{};
  std::vector<std::uint64_t> below, weights;
  for (auto& level : is_leaf) {
    weights.clear();
    for (std::size_t leaf = 0, pair = 0; leaf < leaves.size() || pair + 1 < below.size();) {
      const std::uint64_t package = pair + 1 < below.size() ? below[pair] + below[pair + 1] : ~0ULL;
      const bool takes_leaf = leaf < leaves.size() && leaves[leaf].first <= package;
      level[weights.size()] = takes_leaf;
      weights.push_back(takes_leaf ? leaves[leaf++].first : package);
      if (!takes_leaf) pair += 2;
    }
    below.swap(weights);
  }
  Lengths lengths{};
  auto taken = static_cast<std::ptrdiff_t>(2 * leaves.size() - 2);
  for (auto level = is_leaf.rbegin(); level != is_leaf.rend(); ++level) {
    const std::ptrdiff_t longer = std::count(level->begin(), level->begin() + taken, true);
    std::for_each_n(leaves.begin(), longer, [&](const auto& leaf) { ++lengths[leaf.second]; });
    taken = 2 * (taken - longer);
  }
  return lengths;
}

// The writer is a copy, which the compiler can keep in registers.
PORTACKPT_INLINE BitWriter put_literals(BitWriter out, std::string_view bytes,
                                        const std::uint16_t* codes, const std::uint8_t* lengths) {
  const auto* next = reinterpret_cast<const unsigned char*>(bytes.data());
  const auto* const end = next + bytes.size();
  for (; end - next >= 5; next += 5) {
    std::uint64_t bits = codes[next[4]];
    unsigned count = lengths[next[4]];
    const auto prepend = [&](unsigned char symbol) {
      bits = bits << lengths[symbol] | codes[symbol];
      count += lengths[symbol];
    };
    prepend(next[3]), prepend(next[2]), prepend(next[1]), prepend(next[0]);
    out.put(bits, count);
  }
  for (; next < end; ++next) out.put(codes[*next], lengths[*next]);
  return out;
}

#ifdef PORTACKPT_MAY_HAVE_BMI2
__attribute__((target("bmi2"))) BitWriter put_literals_with_bmi2(BitWriter out,
                                                                 std::string_view bytes,
                                                                 const std::uint16_t* codes,
                                                                 const std::uint8_t* lengths) {
  return put_literals(out, bytes, codes, lengths);
}
#endif

#ifdef PORTACKPT_MAY_HAVE_AVX512
#define PORTACKPT_AVX512 __attribute__((target("bmi2,avx512f,avx512bw,avx512vbmi")))

using Words = std::uint64_t __attribute__((vector_size(64)));
using HalfWords = std::uint32_t __attribute__((vector_size(64)));

// Eight strings of bits, and their lengths.
struct Strings {
  Words bits;
  Words counts;
};

PORTACKPT_AVX512 inline __m512i looked_up(__m512i symbols, const std::uint8_t* table) {
  const __m512i low =
      _mm512_permutex2var_epi8(_mm512_loadu_si512(table), symbols, _mm512_loadu_si512(table + 64));
  const __m512i high = _mm512_permutex2var_epi8(_mm512_loadu_si512(table + 128), symbols,
                                                _mm512_loadu_si512(table + 192));
  return _mm512_mask_blend_epi8(_mm512_movepi8_mask(symbols), low, high);
}

// Each 16 bits are a code, and above its 12 bits its length.
PORTACKPT_AVX512 inline Strings joined_in_fours(__m512i entries) {
  const auto pairs = HalfWords(entries);
  const HalfWords first_count = pairs >> 12 & 15;
  const auto bits = Words((pairs & 0xFFF) | (pairs >> 16 & 0xFFF) << first_count);
  const auto counts = Words(first_count + (pairs >> 28));
  return {(bits & 0xFFFFFFFF) | (bits >> 32) << (counts & 63), (counts & 63) + (counts >> 32)};
}

// The codes of 64 bytes are joined side by side, into eight strings unless one gets too long.
PORTACKPT_AVX512 BitWriter put_literals_with_avx512(BitWriter given, std::string_view bytes,
                                                    const std::uint16_t* codes,
                                                    const std::uint8_t* lengths) {
  BitWriter out = given;
  std::array<std::uint8_t, 256> low_bytes{}, high_bytes{};
  for (std::size_t symbol = 0; symbol < 256; ++symbol) {
    low_bytes[symbol] = static_cast<std::uint8_t>(codes[symbol]);
    high_bytes[symbol] = static_cast<std::uint8_t>(codes[symbol] >> 8 | lengths[symbol] << 4);
  }
  // Unpacking splits each 16 bytes in half, so this puts the first four of each eight bytes there.
  const __m512i in_fours = _mm512_set4_epi32(0x0F0E0D0C, 0x07060504, 0x0B0A0908, 0x03020100);
  for (; bytes.size() >= 64; bytes.remove_prefix(64)) {
    const __m512i symbols = _mm512_shuffle_epi8(_mm512_loadu_si512(bytes.data()), in_fours);
    const __m512i low = looked_up(symbols, low_bytes.data());
    const __m512i high = looked_up(symbols, high_bytes.data());
    const Strings first = joined_in_fours(_mm512_unpacklo_epi8(low, high));
    const Strings second = joined_in_fours(_mm512_unpackhi_epi8(low, high));
    const Words counts = first.counts + second.counts;
    if (_mm512_cmpgt_epu64_mask(__m512i(counts), _mm512_set1_epi64(56)) != 0) {
      out = put_literals(out, bytes.substr(0, 64), codes, lengths);
      continue;
    }
    // Through memory, which is faster than taking a vector apart.
    alignas(64) volatile Words stored[] = {first.bits | second.bits << first.counts, counts};
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) out.put(stored[0][i], static_cast<unsigned>(stored[1][i]));
  }
  return put_literals(out, bytes, codes, lengths);
}
#endif

}  // namespace

std::array<std::uint16_t, kEndOfBlock + 1> codes_of(const Lengths& lengths) {
  std::array<std::uint32_t, 16> next{};
  for (const std::uint8_t length : lengths) ++next[length];
  std::uint32_t code = 0;
  for (unsigned length = 1; length < next.size(); ++length) {
    hdf5::require(length <= kLongestCode || next[length] == 0, "a code that is too long");
    code = 2 * (code + std::exchange(next[length], code));
  }
  hdf5::require(code == 1 << 16 && lengths[kEndOfBlock] != 0, "a code that is not complete");
  std::array<std::uint16_t, kEndOfBlock + 1> codes{};
  for (std::size_t symbol = 0; symbol < codes.size(); ++symbol) {
    codes[symbol] = static_cast<std::uint16_t>(reversed(next[lengths[symbol]]++, lengths[symbol]));
  }
  return codes;
}

std::optional<Code> choose_code(std::string_view bytes) {
  if (8 * bytes.size() <= kHeaderBits || looks_like_noise(bytes)) return std::nullopt;
  const Counts counts = count(bytes);
  const Lengths lengths = best_lengths(counts);
  std::uint64_t bits = kHeaderBits;
  for (std::size_t symbol = 0; symbol < counts.size(); ++symbol) {
    bits += std::uint64_t{counts[symbol]} * lengths[symbol];
  }
  return bits / 8 < bytes.size() - bytes.size() / 64 ? std::optional(Code{lengths, bits})
                                                     : std::nullopt;
}

LaneBits put_coded(BitWriter& out, std::string_view bytes, const Lengths& lengths,
                   [[maybe_unused]] Instructions instructions) {
  out.put(kCodedStart, kCodedStartBits);
  out.put(0, 3 * 3);
  out.put(kLengthCodes, 3 * 16);
  for (const std::uint8_t length : lengths) out.put(reversed(length, 4), 4);
  out.put(kDistanceLengths, 2 * 4);
  const auto codes = codes_of(lengths);
  auto* put_lane = put_literals;
#ifdef PORTACKPT_MAY_HAVE_BMI2
  if (instructions == Instructions::best && __builtin_cpu_supports("bmi2")) {
    put_lane = put_literals_with_bmi2;
  }
#endif
#ifdef PORTACKPT_MAY_HAVE_AVX512
  if (instructions == Instructions::best && __builtin_cpu_supports("avx512vbmi")) {
    put_lane = put_literals_with_avx512;
  }
#endif
  LaneBits lanes{};
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    const std::uint64_t before = out.position();
    const std::size_t start = lane_start(lane, bytes.size());
    const std::string_view part = bytes.substr(start, lane_start(lane + 1, bytes.size()) - start);
    out = put_lane(out, part, codes.data(), lengths.data());
    lanes[lane] = static_cast<std::uint32_t>(out.position() - before);
  }
  out.put(codes[kEndOfBlock], lengths[kEndOfBlock]);
  return lanes;
}

}  // namespace portackpt::codec
