// Which of the processor's instructions the codec may use. Each choice gives the same bytes.
#pragma once

#if defined(__x86_64__) || defined(_M_X64)
#define PORTACKPT_HAS_SSE2
#elif defined(__aarch64__)
#define PORTACKPT_HAS_NEON
#endif

#if defined(__x86_64__) && defined(__GNUC__)
#define PORTACKPT_MAY_HAVE_BMI2
#define PORTACKPT_INLINE __attribute__((always_inline)) inline
#else
#define PORTACKPT_INLINE inline
#endif

// On Windows, GCC does not align the stack for vectors of this width.
#if defined(PORTACKPT_MAY_HAVE_BMI2) && !defined(_WIN32)
#define PORTACKPT_MAY_HAVE_AVX512
#endif

namespace portackpt::codec {

enum class Instructions { portable, best };

}  // namespace portackpt::codec
