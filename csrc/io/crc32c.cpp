#include "io/crc32c.hpp"

#include <array>
#include <cstdlib>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#define PORTACKPT_CRC_TARGET __attribute__((target("sse4.2")))
#elif defined(__aarch64__)
#if defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif
#if defined(__clang__)
#define PORTACKPT_CRC_TARGET __attribute__((target("crc")))
#else
#define PORTACKPT_CRC_TARGET __attribute__((target("+crc")))
#endif
#endif

namespace portackpt::io {
namespace {

// Polynomials over GF(2) are bit-reflected here: the top bit is the coefficient of x^0.
constexpr std::uint32_t kPolynomial = 0x82F63B78;
constexpr std::uint32_t kOne = 0x80000000;

constexpr std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    product ^= (a & kOne) != 0 ? b : 0;
    b = (b >> 1) ^ ((b & 1) != 0 ? kPolynomial : 0);
  }
  return product;
}

constexpr std::uint32_t x_to_the(std::uint64_t exponent) {
  std::uint32_t result = kOne;
  for (std::uint32_t square = kOne >> 1; exponent != 0; exponent >>= 1) {
    if ((exponent & 1) != 0) result = multiply(result, square);
    square = multiply(square, square);
  }
  return result;
}

// Multiplies a register by one fixed power of x, a byte at a time.
class Shifter {
 public:
  explicit Shifter(std::uint64_t bytes) {
    const std::uint32_t factor = x_to_the(8 * bytes);
    for (std::uint32_t i = 0; i < table_.size(); ++i) {
      table_[i] = multiply((i % 256) << (8 * (i / 256)), factor);
    }
  }
  std::uint32_t operator()(std::uint32_t state) const {
    return table_[state & 255] ^ table_[256 + ((state >> 8) & 255)] ^
           table_[512 + ((state >> 16) & 255)] ^ table_[768 + (state >> 24)];
  }

 private:
  std::array<std::uint32_t, 1024> table_{};
};

std::uint64_t word_at(const char* data) {
  std::uint64_t word = 0;
  std::memcpy(&word, data, sizeof word);
  return word;
}

std::uint32_t update_portable(std::uint32_t state, const char* data, std::size_t size) {
  static const Shifter by_one(1), by_four(4), by_eight(8);
  for (; size >= 8; data += 8, size -= 8) {
    const std::uint64_t word = word_at(data) ^ state;
    state = by_eight(static_cast<std::uint32_t>(word)) ^
            by_four(static_cast<std::uint32_t>(word >> 32));
  }
  for (; size > 0; ++data, --size) state = by_one(state ^ static_cast<unsigned char>(*data));
  return state;
}

#if defined(__x86_64__)
PORTACKPT_CRC_TARGET inline std::uint32_t step_word(std::uint32_t state, const char* data) {
  return static_cast<std::uint32_t>(_mm_crc32_u64(state, word_at(data)));
}
PORTACKPT_CRC_TARGET inline std::uint32_t step_byte(std::uint32_t state, char byte) {
  return _mm_crc32_u8(state, static_cast<unsigned char>(byte));
}
#elif defined(__aarch64__)
// Older compilers hide the intrinsics unless the whole file is built for the extension.
PORTACKPT_CRC_TARGET inline std::uint32_t step_word(std::uint32_t state, const char* data) {
  asm("crc32cx %w0, %w0, %x1" : "+r"(state) : "r"(word_at(data)));
  return state;
}
PORTACKPT_CRC_TARGET inline std::uint32_t step_byte(std::uint32_t state, char byte) {
  asm("crc32cb %w0, %w0, %w1" : "+r"(state) : "r"(byte));
  return state;
}
#endif

#ifdef PORTACKPT_CRC_TARGET
// The instruction takes three cycles but can start on each, so three lanes run side by side.
PORTACKPT_CRC_TARGET std::uint32_t update_instruction(std::uint32_t state, const char* data,
                                                      std::size_t size) {
  constexpr std::size_t kLane = 1360;  // three of them nearly fill a page
  for (; size >= 3 * kLane; data += 3 * kLane, size -= 3 * kLane) {
    static const Shifter by_lane(kLane);
    std::uint32_t second = 0;
    std::uint32_t third = 0;
    for (std::size_t i = 0; i < kLane; i += 8) {
      state = step_word(state, data + i);
      second = step_word(second, data + kLane + i);
      third = step_word(third, data + 2 * kLane + i);
    }
    state = by_lane(by_lane(state) ^ second) ^ third;
  }
  for (; size >= 8; data += 8, size -= 8) state = step_word(state, data);
  for (; size > 0; ++data, --size) state = step_byte(state, *data);
  return state;
}
#endif

// On Windows, GCC does not align the stack for vectors of this width.
#if defined(__x86_64__) && !defined(_WIN32)
#define PORTACKPT_FOLD_TARGET __attribute__((target("sse4.2,avx512f,vpclmulqdq")))

// Replaces each 16 bytes of `earlier` by a polynomial that has the same remainder `kBytes` further
// on, and adds the bytes that are there.
template <std::uint64_t kBytes>
PORTACKPT_FOLD_TARGET inline __m512i fold(__m512i earlier, __m512i later) {
  constexpr long long kLow = x_to_the(8 * kBytes + 31);
  constexpr long long kHigh = x_to_the(8 * kBytes - 33);
  const __m512i factors = _mm512_set4_epi64(kHigh, kLow, kHigh, kLow);
  constexpr int kXorOfThree = 0x96;
  return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(earlier, factors, 0x00),
                                   _mm512_clmulepi64_epi128(earlier, factors, 0x11), later,
                                   kXorOfThree);
}

template <bool kCopies>
PORTACKPT_FOLD_TARGET inline __m512i load(const char* data, char* into, std::size_t at) {
  const __m512i line = _mm512_loadu_si512(data + at);
  if constexpr (kCopies) _mm512_stream_si512(reinterpret_cast<__m512i*>(into + at), line);
  return line;
}

// `size` is a positive multiple of 256. If it copies, `into` is aligned to 64.
template <bool kCopies>
PORTACKPT_FOLD_TARGET std::uint32_t fold_all(std::uint32_t state, const char* data, char* into,
                                             std::size_t size) {
  __m512i a = _mm512_xor_si512(load<kCopies>(data, into, 0),
                               _mm512_maskz_set1_epi32(1, static_cast<int>(state)));
  __m512i b = load<kCopies>(data, into, 64);
  __m512i c = load<kCopies>(data, into, 128);
  __m512i d = load<kCopies>(data, into, 192);
  for (std::size_t at = 256; at < size; at += 256) {
    a = fold<256>(a, load<kCopies>(data, into, at));
    b = fold<256>(b, load<kCopies>(data, into, at + 64));
    c = fold<256>(c, load<kCopies>(data, into, at + 128));
    d = fold<256>(d, load<kCopies>(data, into, at + 192));
  }
  if constexpr (kCopies) _mm_sfence();
  std::array<char, 64> rest{};
  _mm512_storeu_si512(rest.data(), fold<128>(fold<64>(a, b), fold<64>(c, d)));
  return update_instruction(0, rest.data(), rest.size());
}

std::uint32_t update_folding(std::uint32_t state, const char* data, std::size_t size) {
  if (size < 512) return update_instruction(state, data, size);
  const std::size_t most = size / 256 * 256;
  return update_instruction(fold_all<false>(state, data, nullptr, most), data + most, size - most);
}
#endif

std::vector<Crc32cKernel> detect_kernels() {
  std::vector<Crc32cKernel> kernels;
#ifdef PORTACKPT_FOLD_TARGET
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) {
    kernels.push_back({"avx512", update_folding});
  }
#endif
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) kernels.push_back({"sse4.2", update_instruction});
#elif defined(__aarch64__) && defined(__linux__)
  if ((getauxval(AT_HWCAP) & HWCAP_CRC32) != 0) kernels.push_back({"armv8", update_instruction});
#elif defined(__aarch64__) && defined(__APPLE__)
  kernels.push_back({"armv8", update_instruction});
#endif
  kernels.push_back({"portable", update_portable});
  return kernels;
}

}  // namespace

const std::vector<Crc32cKernel>& crc32c_kernels() {
  static const std::vector<Crc32cKernel> kernels = detect_kernels();
  return kernels;
}

const Crc32cKernel& crc32c_kernel() {
  static const bool portable = std::getenv("PORTACKPT_PORTABLE_CRC") != nullptr;
  return portable ? crc32c_kernels().back() : crc32c_kernels().front();
}

std::uint32_t crc32c(std::string_view bytes) {
  static const auto update = crc32c_kernel().update;
  return ~update(~std::uint32_t{0}, bytes.data(), bytes.size());
}

void copy_in_bulk(char* into, std::string_view bytes, std::uint32_t* sum) {
  const auto update = crc32c_kernel().update;
  std::uint32_t state = ~std::uint32_t{0};
  std::size_t done = 0;
#ifdef PORTACKPT_FOLD_TARGET
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(into) % 64 == 0;
  if (update == update_folding && is_aligned && bytes.size() >= 512) {
    done = bytes.size() / 256 * 256;
    state = fold_all<true>(state, bytes.data(), into, done);
  }
#endif
  if (sum == nullptr) {
    bytes.copy(into + done, bytes.size() - done, done);
    return;
  }
  for (constexpr std::size_t kStep = 64 << 10; done < bytes.size(); done += kStep) {
    const std::size_t size = bytes.copy(into + done, kStep, done);
    state = update(state, into + done, size);
  }
  *sum = ~state;
}

std::uint32_t crc32c_shift(std::uint32_t crc, std::uint64_t following_bytes) {
  return following_bytes == 0 ? crc : multiply(crc, x_to_the(8 * following_bytes));
}

}  // namespace portackpt::io
