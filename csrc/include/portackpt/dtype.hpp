#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

// The one dtype table: name, bytes per element, and how HDF5 holds it (spec/format.md, "Dtypes").
// A dtype's position is its code, so new ones go at the end.
#define PORTACKPT_DTYPES(X)      \
  X(boolean, 1, boolean)         \
  X(int8, 1, signed_integer)     \
  X(int16, 2, signed_integer)    \
  X(int32, 4, signed_integer)    \
  X(int64, 8, signed_integer)    \
  X(uint8, 1, unsigned_integer)  \
  X(uint16, 2, unsigned_integer) \
  X(uint32, 4, unsigned_integer) \
  X(uint64, 8, unsigned_integer) \
  X(float16, 2, ieee_float)      \
  X(float32, 4, ieee_float)      \
  X(float64, 8, ieee_float)      \
  X(complex32, 4, complex)       \
  X(complex64, 8, complex)       \
  X(complex128, 16, complex)     \
  X(bfloat16, 2, short_float)    \
  X(float8_e5m2, 1, short_float) \
  X(float8_e4m3fn, 1, bits)      \
  X(float8_e4m3fnuz, 1, bits)    \
  X(float8_e5m2fnuz, 1, bits)    \
  X(float8_e8m0fnu, 1, bits)     \
  X(float4_e2m1fn_x2, 1, bits)   \
  X(int1, 1, bits)               \
  X(int2, 1, bits)               \
  X(int3, 1, bits)               \
  X(int4, 1, bits)               \
  X(int5, 1, bits)               \
  X(int6, 1, bits)               \
  X(int7, 1, bits)               \
  X(uint1, 1, bits)              \
  X(uint2, 1, bits)              \
  X(uint3, 1, bits)              \
  X(uint4, 1, bits)              \
  X(uint5, 1, bits)              \
  X(uint6, 1, bits)              \
  X(uint7, 1, bits)              \
  X(bits1x8, 1, bits)            \
  X(bits2x4, 1, bits)            \
  X(bits4x2, 1, bits)            \
  X(bits8, 1, bits)              \
  X(bits16, 2, bits)             \
  X(string, 0, text)             \
  X(bcomplex32, 4, bits)         \
  X(float4_e2m1fn, 1, bits)      \
  X(float6_e2m3fn, 1, bits)      \
  X(float6_e3m2fn, 1, bits)      \
  X(float8_e3m4, 1, bits)        \
  X(float8_e4m3, 1, bits)        \
  X(float8_e4m3b11fnuz, 1, bits)

namespace portackpt {

enum class DType : std::uint8_t {
#define PORTACKPT_ENUMERATOR(name, size, encoding) name,
  PORTACKPT_DTYPES(PORTACKPT_ENUMERATOR)
#undef PORTACKPT_ENUMERATOR
};

// As the format and torch spell it: "float32", "bool".
std::string_view name_of(DType dtype);
std::optional<DType> dtype_of(std::string_view name);

// Bytes per element. Zero for a string, whose size each dataset sets.
std::size_t size_of(DType dtype);

}  // namespace portackpt
