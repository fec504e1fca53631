#include "hdf5/lookup3.hpp"

#include <array>
#include <cstring>

namespace portackpt::hdf5 {
namespace {

std::uint32_t rotate(std::uint32_t x, int bits) { return (x << bits) | (x >> (32 - bits)); }

void mix(std::uint32_t& x, std::uint32_t y, std::uint32_t& z, int bits) {
  x = (x - z) ^ rotate(z, bits);
  z += y;
}

void finish(std::uint32_t& x, std::uint32_t y, int bits) { x = (x ^ y) - rotate(y, bits); }

}  // namespace

std::uint32_t lookup3(std::string_view bytes) {
  std::uint32_t a = 0xDEADBEEF + static_cast<std::uint32_t>(bytes.size());
  std::uint32_t b = a;
  std::uint32_t c = a;
  if (bytes.empty()) return c;
  const auto absorb = [&](std::size_t size) {
    std::array<std::uint32_t, 3> words{};
    std::memcpy(words.data(), bytes.data(), size);
    bytes.remove_prefix(size);
    a += words[0];
    b += words[1];
    c += words[2];
  };
  while (bytes.size() > 12) {
    absorb(12);
    mix(a, b, c, 4);
    mix(b, c, a, 6);
    mix(c, a, b, 8);
    mix(a, b, c, 16);
    mix(b, c, a, 19);
    mix(c, a, b, 4);
  }
  absorb(bytes.size());
  finish(c, b, 14);
  finish(a, c, 11);
  finish(b, a, 25);
  finish(c, b, 16);
  finish(a, c, 4);
  finish(b, a, 14);
  finish(c, b, 24);
  return c;
}

}  // namespace portackpt::hdf5
