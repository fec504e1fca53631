#include "hdf5/datatype.hpp"

#include "hdf5/bytes.hpp"

namespace portackpt::hdf5 {
namespace {

enum class Class : unsigned {
  integer = 0,
  floating = 1,
  string = 3,
  compound = 6,
  enumeration = 8
};

std::string header(Class type_class, unsigned bit_fields, std::uint32_t size) {
  constexpr unsigned kVersion = 1;
  std::string out;
  put<std::uint32_t>(out, static_cast<unsigned>(type_class) | kVersion << 4 | bit_fields << 8);
  put<std::uint32_t>(out, size);
  return out;
}

void put_member_name(std::string& out, std::string_view name) {
  out += name;
  out.append(8 - name.size() % 8, '\0');
}

}  // namespace

std::string integer_type(unsigned size, bool is_signed) {
  std::string out = header(Class::integer, is_signed ? 0x08 : 0, size);
  put<std::uint16_t>(out, 0);  // bit offset
  put<std::uint16_t>(out, 8 * size);
  return out;
}

std::string float_type(unsigned size, unsigned exponent_bits) {
  constexpr unsigned kImpliedLeadingOne = 0x20;
  const unsigned sign_bit = 8 * size - 1;
  const unsigned mantissa_bits = sign_bit - exponent_bits;
  std::string out = header(Class::floating, kImpliedLeadingOne | sign_bit << 8, size);
  put<std::uint16_t>(out, 0);  // bit offset
  put<std::uint16_t>(out, 8 * size);
  put<std::uint8_t>(out, mantissa_bits);  // where the exponent starts
  put<std::uint8_t>(out, exponent_bits);
  put<std::uint8_t>(out, 0);  // where the mantissa starts
  put<std::uint8_t>(out, mantissa_bits);
  put<std::uint32_t>(out, (1U << (exponent_bits - 1)) - 1);  // bias
  return out;
}

std::string boolean_type() {
  std::string out = header(Class::enumeration, 2, 1) + integer_type(1, true);
  put_member_name(out, "FALSE");
  put_member_name(out, "TRUE");
  put<std::uint8_t>(out, 0);
  put<std::uint8_t>(out, 1);
  return out;
}

std::string complex_type(unsigned part_size, unsigned exponent_bits) {
  constexpr std::size_t kUnusedArrayFields = 28;
  std::string out = header(Class::compound, 2, 2 * part_size);
  for (const unsigned offset : {0U, part_size}) {
    put_member_name(out, offset == 0 ? "r" : "i");
    put<std::uint32_t>(out, offset);
    out.append(kUnusedArrayFields, '\0');
    out += float_type(part_size, exponent_bits);
  }
  return out;
}

std::string string_type(std::uint32_t size) {
  constexpr unsigned kNulPaddedUtf8 = 0x11;
  return header(Class::string, kNulPaddedUtf8, size);
}

std::optional<std::uint32_t> string_size(std::string_view datatype) {
  if (datatype.size() != 8) return std::nullopt;
  static const std::string before_size = string_type(0).substr(0, 4);
  const auto size = Cursor(datatype.substr(4)).get<std::uint32_t>();
  if (size == 0 || datatype.substr(0, 4) != before_size) return std::nullopt;
  return size;
}

}  // namespace portackpt::hdf5
