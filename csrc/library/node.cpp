#include <charconv>
#include <portackpt/node.hpp>

#include "checkpoint/dtypes.hpp"

namespace portackpt {

std::string_view name_of(DType dtype) { return checkpoint::info(dtype).name; }
std::optional<DType> dtype_of(std::string_view name) { return checkpoint::dtype_named(name); }
std::size_t size_of(DType dtype) { return checkpoint::info(dtype).size; }

std::string escape(std::string_view key) {
  if (key.empty()) return "%";
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string name;
  std::size_t surrogate_end = 0;
  for (std::size_t i = 0; i < key.size(); ++i) {
    const auto byte = static_cast<unsigned char>(key[i]);
    if (byte == 0xED && i + 1 < key.size() && static_cast<unsigned char>(key[i + 1]) >= 0xA0) {
      surrogate_end = i + 3;
    }
    const bool leads = i == 0 && (byte == '.' || byte == '@');
    if (leads || byte == '%' || byte == '/' || byte < 0x20 || byte == 0x7F || i < surrogate_end) {
      name += {'%', kDigits[byte >> 4], kDigits[byte & 15]};
    } else {
      name += key[i];
    }
  }
  return name;
}

std::string unescape(std::string_view name) {
  if (name == "%") return {};
  std::string key;
  for (std::size_t i = 0; i < name.size(); ++i) {
    const char* digits = name.data() + i + 1;
    unsigned char byte = 0;
    const bool is_escape = name[i] == '%' && i + 2 < name.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    key += is_escape ? static_cast<char>(byte) : name[i];
    if (is_escape) i += 2;
  }
  return key;
}

std::string join(std::string_view path, std::string_view name) {
  return std::string(path).append(path.empty() ? "" : "/").append(name);
}

}  // namespace portackpt
