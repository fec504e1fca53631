// The checksum that ends a zlib stream.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "codec/instructions.hpp"

#ifdef PORTACKPT_HAS_SSE2
#include <emmintrin.h>
#endif

namespace portackpt::codec {

class Adler32 {
 public:
  std::uint32_t value() const { return static_cast<std::uint32_t>(sums_ << 16 | sum_); }

  void add_zeros(std::uint64_t count) { sums_ = (sums_ + count * sum_) % kModulus; }

  void add(std::string_view bytes, [[maybe_unused]] Instructions instructions) {
    while (!bytes.empty()) {
      std::string_view piece = bytes.substr(0, kLongestPiece);
      bytes.remove_prefix(piece.size());
#ifdef PORTACKPT_HAS_SSE2
      if (instructions == Instructions::best) piece.remove_prefix(add_most(piece));
#endif
      std::uint64_t sum = sum_;
      std::uint64_t sums = sums_;
      for (const char byte : piece) sums += sum += static_cast<unsigned char>(byte);
      sum_ = sum % kModulus;
      sums_ = sums % kModulus;
    }
  }

 private:
  static constexpr std::uint64_t kModulus = 65521;
  static constexpr std::size_t kLongestPiece = 4096;  // so that a column's sum fits in 16 bits

#ifdef PORTACKPT_HAS_SSE2
  // Takes the bytes as rows of 16, and returns how many it has added.
  std::size_t add_most(std::string_view piece) {
    const std::size_t size = piece.size() / 16 * 16;
    const __m128i zero = _mm_setzero_si128();
    __m128i total = zero, totals_before = zero, left = zero, right = zero;
    for (std::size_t at = 0; at < size; at += 16) {
      const __m128i row = _mm_loadu_si128(reinterpret_cast<const __m128i*>(piece.data() + at));
      totals_before = _mm_add_epi64(totals_before, total);
      total = _mm_add_epi64(total, _mm_sad_epu8(row, zero));
      left = _mm_add_epi16(left, _mm_unpacklo_epi8(row, zero));
      right = _mm_add_epi16(right, _mm_unpackhi_epi8(row, zero));
    }
    std::uint16_t columns[16];
    std::uint64_t before[2];
    _mm_storeu_si128(reinterpret_cast<__m128i*>(columns), left);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(columns + 8), right);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(before), totals_before);
    sums_ += size * sum_ + 16 * (before[0] + before[1]);
    for (std::uint64_t column = 0; column < 16; ++column) {
      sum_ += columns[column];
      sums_ += (16 - column) * columns[column];
    }
    return size;
  }
#endif

  std::uint64_t sum_ = 1;
  std::uint64_t sums_ = 0;
};

}  // namespace portackpt::codec
