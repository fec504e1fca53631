// Version 1 datatype messages. The subset has one encoding for each type, so a reader recognises a
// type by comparing bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace portackpt::hdf5 {

std::string integer_type(unsigned size, bool is_signed);
std::string float_type(unsigned size, unsigned exponent_bits);
// An int8 enum of FALSE and TRUE.
std::string boolean_type();
// A compound of two floats, "r" and "i", each `part_size` bytes.
std::string complex_type(unsigned part_size, unsigned exponent_bits);
// UTF-8, padded with NULs to a size that is at least one.
std::string string_type(std::uint32_t size);

// The size of a string type; nothing for any other type.
std::optional<std::uint32_t> string_size(std::string_view datatype);

}  // namespace portackpt::hdf5
