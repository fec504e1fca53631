#include "checkpoint/dtypes.hpp"

#include "hdf5/datatype.hpp"

namespace portackpt::checkpoint {
namespace {

unsigned ieee_exponent_bits(unsigned size) { return size == 2 ? 5 : size == 4 ? 8 : 11; }

std::string datatype_of(Encoding encoding, unsigned size) {
  switch (encoding) {
    case Encoding::boolean:
      return hdf5::boolean_type();
    case Encoding::signed_integer:
      return hdf5::integer_type(size, true);
    case Encoding::unsigned_integer:
    case Encoding::bits:
      return hdf5::integer_type(size, false);
    case Encoding::ieee_float:
      return hdf5::float_type(size, ieee_exponent_bits(size));
    case Encoding::short_float:
      return hdf5::float_type(size, ieee_exponent_bits(2 * size));
    case Encoding::complex:
      return hdf5::complex_type(size / 2, ieee_exponent_bits(size / 2));
    case Encoding::text:
      break;
  }
  return {};
}

DTypeInfo describe(DType dtype, std::string_view name, std::uint32_t size, Encoding encoding) {
  // C++ keeps the word "bool" to itself.
  return {dtype, dtype == DType::boolean ? "bool" : name, size, encoding,
          datatype_of(encoding, size)};
}

}  // namespace

const std::vector<DTypeInfo>& dtypes() {
#define PORTACKPT_ROW(name, size, encoding) describe(DType::name, #name, size, Encoding::encoding),
  static const std::vector<DTypeInfo> table{PORTACKPT_DTYPES(PORTACKPT_ROW)};
#undef PORTACKPT_ROW
  return table;
}

std::optional<DType> dtype_named(std::string_view name) {
  for (const DTypeInfo& row : dtypes()) {
    if (row.name == name) return row.dtype;
  }
  return std::nullopt;
}

std::optional<DType> dtype_stored_as(std::string_view datatype) {
  for (const DTypeInfo& row : dtypes()) {
    if (row.datatype == datatype) return row.dtype;
  }
  return std::nullopt;
}

}  // namespace portackpt::checkpoint
