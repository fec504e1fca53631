// Bytes that compress, and buffers whose ends a sanitizer watches.
#pragma once

#include <vector>

#include "tests/check.hpp"

namespace portackpt::tests {

// The bytes of an element are, in turn: of a few values, noise, of many values, and constant.
inline std::string compressible(std::size_t size, std::size_t item_size = 1, unsigned seed = 1) {
  constexpr unsigned char kMasks[] = {0x13, 0xFF, 0x6F, 0};
  std::string bytes = noise(size + 1, seed);
  char* const at = bytes.data();
  for (std::size_t i = 0; i < size; ++i) {
    const std::size_t plane = i % item_size % 4;
    at[i] = static_cast<char>(at[i] & (plane == 1 ? at[i] : at[i + 1]) & kMasks[plane]);
  }
  bytes.pop_back();
  return bytes;
}

// A string has spare room, and a null after its end.
class Exact {
 public:
  explicit Exact(std::string_view bytes) : bytes_(bytes.begin(), bytes.end()) {}
  explicit Exact(std::size_t size) : Exact(std::string(size, '?')) {}

  char* data() { return bytes_.data(); }
  std::string_view view() const { return {bytes_.data(), bytes_.size()}; }

 private:
  std::vector<char> bytes_;
};

inline std::string flipped(std::string bytes, std::size_t bit) {
  bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << bit % 8));
  return bytes;
}

}  // namespace portackpt::tests
