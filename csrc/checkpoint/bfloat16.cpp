#include "checkpoint/bfloat16.hpp"

#include <cstdint>
#include <cstring>

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32)
#define PORTACKPT_MAY_HAVE_AVX2
#include <immintrin.h>
#endif

namespace portackpt::checkpoint {
namespace {

constexpr std::uint16_t kNan = 0x7fc0;
// The finite values that round to an infinity have these bits under this mask.
constexpr int kTooLarge = 0x7f7f8000, kTooLargeMask = 0x7fff8000;

#ifdef PORTACKPT_MAY_HAVE_AVX2
__attribute__((target("avx2"))) __m256i round_eight(const char* floats, __m256i& too_large) {
  const __m256 values = _mm256_loadu_ps(reinterpret_cast<const float*>(floats));
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i masked = _mm256_and_si256(bits, _mm256_set1_epi32(kTooLargeMask));
  too_large = _mm256_or_si256(too_large, _mm256_cmpeq_epi32(masked, _mm256_set1_epi32(kTooLarge)));
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i sum = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  return _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(kNan), is_nan);
}

// Returns how many bytes of `floats` it has done.
__attribute__((target("avx2"))) std::size_t round_most(std::string_view floats, char* into,
                                                       bool& overflows) {
  std::size_t at = 0;
  __m256i too_large = _mm256_setzero_si256();
  for (; at + 64 <= floats.size(); at += 64) {
    const char* from = floats.data() + at;
    const __m256i packed =
        _mm256_packus_epi32(round_eight(from, too_large), round_eight(from + 32, too_large));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(into + at / 2),
                        _mm256_permute4x64_epi64(packed, 0xd8));
  }
  overflows = _mm256_movemask_epi8(too_large) != 0;
  return at;
}
#endif

}  // namespace

bool round_to_bfloat16(std::string_view floats, char* into) {
  bool overflows = false;
  std::size_t at = 0;
#ifdef PORTACKPT_MAY_HAVE_AVX2
  if (__builtin_cpu_supports("avx2")) at = round_most(floats, into, overflows);
#endif
  for (; at + 4 <= floats.size(); at += 4) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, floats.data() + at, 4);
    const auto nearest = static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    const std::uint16_t rounded = (bits & 0x7fffffff) > 0x7f800000 ? kNan : nearest;
    std::memcpy(into + at / 2, &rounded, 2);
    overflows = overflows || (bits & kTooLargeMask) == kTooLarge;
  }
  return overflows;
}

}  // namespace portackpt::checkpoint
