// What the reader and the writer say about the nodes of a tree. spec/format.md has the meanings.
#pragma once

#include <complex>
#include <cstdint>
#include <portackpt/dtype.hpp>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace portackpt {

using Shape = std::vector<std::int64_t>;

struct Attribute {
  std::string name;
  std::variant<std::string, std::int64_t, std::vector<std::int64_t>> value;
};

using Attributes = std::vector<Attribute>;

struct Info {
  std::string type;      // "tensor", "dict", "module", "int" and so on
  std::uint64_t id = 0;  // paths with the same id lead to the same node, as tied tensors do
  bool is_group = false;
  std::string device;  // where a tensor was when it was saved; empty for other nodes
  Attributes attributes;

  // Of a dataset.
  DType dtype = DType::uint8;
  Shape shape;
  std::size_t item_size = 0;
  std::uint64_t nbytes = 0;

  // Null if there is no attribute of that name and type.
  template <typename T>
  const T* attribute(std::string_view name) const {
    for (const Attribute& each : attributes) {
      if (each.name == name) return std::get_if<T>(&each.value);
    }
    return nullptr;
  }
};

// The name that spells a string key, and the key that a name spells: "a/b" is "a%2Fb".
std::string escape(std::string_view key);
std::string unescape(std::string_view name);

// `name` below `path`, which may be the root's empty one.
std::string join(std::string_view path, std::string_view name);

// As in messages: "float32[8, 8]".
std::string describe(DType dtype, const Shape& shape);

// The dtype of each C++ type. Specialise it for a type of your own, such as a 16-bit float.
template <typename T>
struct DTypeOf;

#define PORTACKPT_ELEMENT(type, dtype)           \
  template <>                                    \
  struct DTypeOf<type> {                         \
    static constexpr DType value = DType::dtype; \
  };
PORTACKPT_ELEMENT(bool, boolean)
PORTACKPT_ELEMENT(std::int8_t, int8)
PORTACKPT_ELEMENT(std::int16_t, int16)
PORTACKPT_ELEMENT(std::int32_t, int32)
PORTACKPT_ELEMENT(std::int64_t, int64)
PORTACKPT_ELEMENT(std::uint8_t, uint8)
PORTACKPT_ELEMENT(std::uint16_t, uint16)
PORTACKPT_ELEMENT(std::uint32_t, uint32)
PORTACKPT_ELEMENT(std::uint64_t, uint64)
PORTACKPT_ELEMENT(float, float32)
PORTACKPT_ELEMENT(double, float64)
PORTACKPT_ELEMENT(std::complex<float>, complex64)
PORTACKPT_ELEMENT(std::complex<double>, complex128)
#undef PORTACKPT_ELEMENT

}  // namespace portackpt
