#include "codec/planes.hpp"

#include <cstring>
#include <utility>

#include "codec/item_size.hpp"

#ifdef PORTACKPT_HAS_SSE2
#include <emmintrin.h>
#elif defined(PORTACKPT_HAS_NEON)
#include <arm_neon.h>
#endif

namespace portackpt::codec {
namespace {

#ifdef PORTACKPT_HAS_SSE2
using Vector = __m128i;

// Of the 32 bytes of both, those at even places, or those at odd ones.
PORTACKPT_INLINE Vector unzip(Vector a, Vector b, bool odd) {
  const Vector low = _mm_set1_epi16(0xFF);
  return odd ? _mm_packus_epi16(_mm_srli_epi16(a, 8), _mm_srli_epi16(b, 8))
             : _mm_packus_epi16(_mm_and_si128(a, low), _mm_and_si128(b, low));
}

// One half of their bytes taken in turn.
PORTACKPT_INLINE Vector zip(Vector a, Vector b, bool second) {
  return second ? _mm_unpackhi_epi8(a, b) : _mm_unpacklo_epi8(a, b);
}
#elif defined(PORTACKPT_HAS_NEON)
using Vector = uint8x16_t;

PORTACKPT_INLINE Vector unzip(Vector a, Vector b, bool odd) {
  return odd ? vuzp2q_u8(a, b) : vuzp1q_u8(a, b);
}

PORTACKPT_INLINE Vector zip(Vector a, Vector b, bool second) {
  return second ? vzip2q_u8(a, b) : vzip1q_u8(a, b);
}
#endif

#if defined(PORTACKPT_HAS_SSE2) || defined(PORTACKPT_HAS_NEON)
// Sixteen elements are one vector for each plane, after as many rounds of unzipping as halve the
// item's size to one. The packs of indices keep the vectors in registers.
template <bool kShuffles, std::size_t kRounds, std::size_t... kIndex>
PORTACKPT_INLINE void mix(const Vector* from, char* to, std::size_t step,
                          std::index_sequence<kIndex...> all) {
  if constexpr (kRounds == 1) {
    (std::memcpy(to + kIndex * step, &from[kIndex], sizeof(Vector)), ...);
  } else {
    constexpr std::size_t kHalf = sizeof...(kIndex) / 2;
    const Vector next[] = {
        (kShuffles ? unzip(from[kIndex % kHalf * 2], from[kIndex % kHalf * 2 + 1], kIndex >= kHalf)
                   : zip(from[kIndex / 2], from[kIndex / 2 + kHalf], kIndex % 2 != 0))...};
    mix<kShuffles, kRounds / 2>(next, to, step, all);
  }
}

PORTACKPT_INLINE Vector vector_at(const char* bytes) {
  Vector vector;
  std::memcpy(&vector, bytes, sizeof vector);
  return vector;
}

// Returns how many elements it has moved.
template <bool kShuffles, std::size_t... kIndex>
std::size_t move_most(const char* from, std::size_t count, char* to,
                      std::index_sequence<kIndex...> all) {
  constexpr std::size_t kItem = sizeof...(kIndex);
  std::size_t at = 0;
  for (; at + 16 <= count; at += 16) {
    const Vector loaded[] = {
        vector_at(from + (kShuffles ? at * kItem + 16 * kIndex : at + count * kIndex))...};
    mix<kShuffles, kItem>(loaded, to + (kShuffles ? at : at * kItem), kShuffles ? count : 16, all);
  }
  return at;
}
#else
template <bool kShuffles, typename Indices>
std::size_t move_most(const char* /*from*/, std::size_t /*count*/, char* /*to*/, Indices /*all*/) {
  return 0;
}
#endif

template <bool kShuffles>
void move(const char* from, std::size_t count, std::size_t item_size, char* to,
          Instructions instructions) {
  with_item_size(item_size, [=](auto item) {
    std::size_t at = 0;
    if (instructions == Instructions::best) {
      at = move_most<kShuffles>(from, count, to, std::make_index_sequence<decltype(item)::value>());
    }
    for (; at < count; ++at) {
      for (std::size_t plane = 0; plane < item; ++plane) {
        const std::size_t in_planes = plane * count + at;
        const std::size_t in_elements = at * item + plane;
        to[kShuffles ? in_planes : in_elements] = from[kShuffles ? in_elements : in_planes];
      }
    }
  });
}

}  // namespace

void shuffle(const char* elements, std::size_t count, std::size_t item_size, char* planes,
             Instructions instructions) {
  move<true>(elements, count, item_size, planes, instructions);
}

void unshuffle(const char* planes, std::size_t count, std::size_t item_size, char* elements,
               Instructions instructions) {
  move<false>(planes, count, item_size, elements, instructions);
}

}  // namespace portackpt::codec
