// Version 2 dataspace messages: a scalar, or a simple shape that cannot grow.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "hdf5/bytes.hpp"

namespace portackpt::hdf5 {

constexpr std::size_t kMaxRank = 32;

using Shape = std::vector<std::uint64_t>;

inline void write_dataspace(std::string& out, const Shape& shape) {
  put<std::uint8_t>(out, 2);  // version
  put<std::uint8_t>(out, shape.size());
  put<std::uint8_t>(out, 0);  // no maximum sizes
  put<std::uint8_t>(out, shape.empty() ? 0 : 1);
  for (const std::uint64_t size : shape) put<std::uint64_t>(out, size);
}

inline Shape read_dataspace(Cursor& cursor) {
  require(cursor.get<std::uint8_t>() == 2, "a dataspace of another version");
  const auto rank = cursor.get<std::uint8_t>();
  require(rank <= kMaxRank && cursor.get<std::uint8_t>() == 0 &&
              cursor.get<std::uint8_t>() == (rank == 0 ? 0 : 1),
          "a dataspace that is neither a scalar nor a fixed shape");
  Shape shape(rank);
  for (std::uint64_t& size : shape) size = cursor.get<std::uint64_t>();
  return shape;
}

}  // namespace portackpt::hdf5
