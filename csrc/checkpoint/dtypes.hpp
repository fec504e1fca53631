// What the dtype table implies for each dtype.
#pragma once

#include <cstdint>
#include <optional>
#include <portackpt/dtype.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace portackpt::checkpoint {

enum class Encoding {
  boolean,
  signed_integer,
  unsigned_integer,
  ieee_float,
  complex,
  short_float,  // the top half of an IEEE float
  bits,         // an unsigned integer that holds the bit pattern
  text,
};

struct DTypeInfo {
  DType dtype;
  std::string_view name;
  std::uint32_t size;
  Encoding encoding;
  std::string datatype;  // the HDF5 message; empty for text, whose size varies

  // Whether a dataset names it in a `dtype` attribute, since HDF5 tools cannot.
  bool annotated() const { return encoding == Encoding::bits || encoding == Encoding::short_float; }
};

// In the order of DType.
const std::vector<DTypeInfo>& dtypes();

inline const DTypeInfo& info(DType dtype) { return dtypes()[static_cast<std::size_t>(dtype)]; }

std::optional<DType> dtype_named(std::string_view name);

// The dtype of a dataset that has this datatype and no `dtype` attribute.
std::optional<DType> dtype_stored_as(std::string_view datatype);

}  // namespace portackpt::checkpoint
