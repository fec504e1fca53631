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

#ifdef PORTACKPT_MAY_HAVE_AVX2
__attribute__((target("avx2"))) __m256i round_eight(const char* floats) {
  const __m256 values = _mm256_loadu_ps(reinterpret_cast<const float*>(floats));
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i sum = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  return _mm256_blendv_epi8(_mm256_srli_epi32(sum, 16), _mm256_set1_epi32(kNan), is_nan);
}

// Returns how many bytes of `floats` it has done.
__attribute__((target("avx2"))) std::size_t round_most(std::string_view floats, char* into) {
  std::size_t at = 0;
  for (; at + 64 <= floats.size(); at += 64) {
    const char* from = floats.data() + at;
    const __m256i packed = _mm256_packus_epi32(round_eight(from), round_eight(from + 32));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(into + at / 2),
                        _mm256_permute4x64_epi64(packed, 0xd8));
  }
  return at;
}
#endif

}  // namespace

void round_to_bfloat16(std::string_view floats, char* into) {
  std::size_t at = 0;
#ifdef PORTACKPT_MAY_HAVE_AVX2
  if (__builtin_cpu_supports("avx2")) at = round_most(floats, into);
#endif
  for (; at + 4 <= floats.size(); at += 4) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, floats.data() + at, 4);
    const auto nearest = static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    const std::uint16_t rounded = (bits & 0x7fffffff) > 0x7f800000 ? kNan : nearest;
    std::memcpy(into + at / 2, &rounded, 2);
  }
}

}  // namespace portackpt::checkpoint
