#include "python/elements.hpp"

#include <algorithm>
#include <cstring>

#include "checkpoint/bfloat16.hpp"
#include "codec/changes.hpp"
#include "codec/instructions.hpp"
#include "io/machine.hpp"
#include "io/parallel.hpp"
#include "python/gil.hpp"
#include "python/streams.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace portackpt::python {
namespace {

constexpr std::size_t kTile = 64;  // elements each way, so that both sides stay in the cache
constexpr std::size_t kWorthAThread = 512 << 10;

struct Matrix {
  char* start;
  std::size_t row_step;  // in bytes
  Matrix at(std::size_t row, std::size_t offset) const {
    return {start + row * row_step + offset, row_step};
  }
};

template <std::size_t kItem>
void transpose_each(Matrix to, Matrix from, std::size_t rows, std::size_t columns) {
  for (std::size_t column = 0; column < columns; ++column) {
    for (std::size_t row = 0; row < rows; ++row) {
      std::memcpy(to.at(column, row * kItem).start, from.at(row, column * kItem).start, kItem);
    }
  }
}

// A square whose rows have 16 bytes. Interleaving its halves log2(rows) times transposes it.
template <std::size_t kItem>
void transpose_square(Matrix to, Matrix from) {
  constexpr std::size_t kRows = 16 / kItem;
#ifdef __SSE2__
  if constexpr (kItem == 2 || kItem == 4) {
    __m128i rows[kRows];
    __m128i next[kRows];
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kRows; ++i) std::memcpy(&rows[i], from.at(i, 0).start, 16);
#pragma GCC unroll 3
    for (std::size_t done = 1; done < kRows; done *= 2) {
#pragma GCC unroll 4
      for (std::size_t i = 0; i < kRows / 2; ++i) {
        const __m128i a = rows[i];
        const __m128i b = rows[i + kRows / 2];
        next[2 * i] = kItem == 2 ? _mm_unpacklo_epi16(a, b) : _mm_unpacklo_epi32(a, b);
        next[2 * i + 1] = kItem == 2 ? _mm_unpackhi_epi16(a, b) : _mm_unpackhi_epi32(a, b);
      }
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kRows; ++i) rows[i] = next[i];
    }
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kRows; ++i) std::memcpy(to.at(i, 0).start, &rows[i], 16);
    return;
  }
#endif
  transpose_each<kItem>(to, from, kRows, kRows);
}

template <std::size_t kItem>
void transpose_tile(Matrix to, Matrix from, std::size_t rows, std::size_t columns) {
  constexpr std::size_t kSide = 16 / kItem;
  if (rows % kSide != 0 || columns % kSide != 0)
    return transpose_each<kItem>(to, from, rows, columns);
  for (std::size_t column = 0; column < columns; column += kSide) {
    for (std::size_t row = 0; row < rows; row += kSide) {
      transpose_square<kItem>(to.at(column, row * kItem), from.at(row, column * kItem));
    }
  }
}

void transpose(std::uintptr_t to, std::size_t to_step, std::uintptr_t from, std::size_t from_step,
               std::size_t rows, std::size_t columns, std::size_t item) {
  const auto tile = item == 1   ? transpose_tile<1>
                    : item == 2 ? transpose_tile<2>
                    : item == 4 ? transpose_tile<4>
                    : item == 8 ? transpose_tile<8>
                                : transpose_tile<16>;
  const Matrix target{pointer_to(to), to_step};
  const Matrix source{pointer_to(from), from_step};
  const auto strip = [&](std::size_t index, std::size_t /*worker*/) {
    const std::size_t column = index * kTile;
    for (std::size_t row = 0; row < rows; row += kTile) {
      tile(target.at(column, row * item), source.at(row, column * item),
           std::min(kTile, rows - row), std::min(kTile, columns - column));
    }
    return std::uint64_t{0};
  };
  const std::size_t workers =
      std::min(io::usable_cores(), 1 + rows * columns * item / kWorthAThread);
  const WithoutGil released;
  io::run_parallel((columns + kTile - 1) / kTile, workers, strip, {});
}

// `exponents` has the exponent's bits of each float in a word. Adding one to an exponent that has
// them all set carries into the sign.
PORTACKPT_INLINE bool are_finite(std::string_view floats, std::uint64_t exponents) {
  const std::uint64_t ones = exponents & ~(exponents << 1);
  const std::uint64_t signs = (exponents << 1) & ~exponents;
  constexpr std::size_t kRun = 1024;  // a loop of a fixed length is one that compilers vectorise
  std::uint64_t found = 0;
  for (char padded[kRun] = {}; !floats.empty();
       floats.remove_prefix(std::min(kRun, floats.size()))) {
    const char* run = floats.data();
    if (floats.size() < kRun) run = static_cast<char*>(std::memcpy(padded, run, floats.size()));
    for (std::size_t at = 0; at < kRun; at += 8) {
      std::uint64_t word = 0;
      std::memcpy(&word, run + at, 8);
      found |= (word & exponents) + ones;
    }
  }
  return (found & signs) == 0;
}

#ifdef PORTACKPT_MAY_HAVE_AVX512
__attribute__((target("avx2"))) bool are_finite_with_avx2(std::string_view floats,
                                                          std::uint64_t exponents) {
  return are_finite(floats, exponents);
}
#endif

pybind11::list find_changes(std::uintptr_t before, std::size_t before_size, std::uintptr_t now,
                            std::size_t size, std::size_t item) {
  const std::string_view old(pointer_to(before), before_size), fresh(pointer_to(now), size);
  const std::size_t step = codec::kSegmentElements * item;
  std::vector<codec::Changes> found((size + step - 1) / step);
  const auto compare = [&](std::size_t index, std::size_t /*worker*/) {
    found[index] = codec::find_changes(old.substr(std::min(index * step, before_size), step),
                                       fresh.substr(index * step, step), item);
    return std::uint64_t{0};
  };
  {
    const WithoutGil released;
    io::run_parallel(found.size(), std::min(io::usable_cores(), 1 + size / kWorthAThread), compare,
                     {});
  }
  pybind11::list segments;
  for (const auto& [positions, values] : found) {
    segments.append(pybind11::make_tuple(pybind11::bytes(positions), pybind11::bytes(values)));
  }
  return segments;
}

}  // namespace

void bind_elements(pybind11::module_& module) {
  module.def("find_changes", find_changes);
  module.def("transpose", transpose);
  module.def("are_finite", [](std::uintptr_t start, std::size_t size, std::uint64_t exponents) {
    const WithoutGil released;
    const std::string_view floats(pointer_to(start), size);
#ifdef PORTACKPT_MAY_HAVE_AVX512
    if (__builtin_cpu_supports("avx2")) return are_finite_with_avx2(floats, exponents);
#endif
    return are_finite(floats, exponents);
  });
  module.def("round_to_bfloat16", [](std::uintptr_t to, std::uintptr_t from, std::size_t size) {
    const WithoutGil released;
    return checkpoint::round_to_bfloat16({pointer_to(from), size}, pointer_to(to));
  });
}

}  // namespace portackpt::python
