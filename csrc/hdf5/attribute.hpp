// Version 3 attribute messages that hold a string, an int64 or a list of int64.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "hdf5/bytes.hpp"

namespace portackpt::hdf5 {

// For the name and the value together; a message's size is a 16-bit field.
constexpr std::size_t kMaxAttributeSize = 64000;

struct Attribute {
  std::string name;
  std::variant<std::string, std::int64_t, std::vector<std::int64_t>> value;

  bool operator==(const Attribute& other) const {
    return name == other.name && value == other.value;
  }
};

using Attributes = std::vector<Attribute>;

// The bytes of the value as stored.
std::string_view value_bytes(const Attribute& attribute);

void write_attribute(std::string& out, const Attribute& attribute);
Attribute read_attribute(Cursor& cursor);

// Null if there is none of that name and type.
template <typename Value>
const Value* find(const Attributes& attributes, std::string_view name) {
  for (const Attribute& attribute : attributes) {
    if (attribute.name == name) return std::get_if<Value>(&attribute.value);
  }
  return nullptr;
}

}  // namespace portackpt::hdf5
