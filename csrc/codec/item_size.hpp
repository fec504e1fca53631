// Loops over elements are compiled for each size that a dtype has.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <type_traits>

namespace portackpt::codec {

template <typename Call>
auto with_item_size(std::size_t size, const Call& call) {
  switch (size) {
    case 1:
      return call(std::integral_constant<std::size_t, 1>());
    case 2:
      return call(std::integral_constant<std::size_t, 2>());
    case 4:
      return call(std::integral_constant<std::size_t, 4>());
    case 8:
      return call(std::integral_constant<std::size_t, 8>());
    case 16:
      return call(std::integral_constant<std::size_t, 16>());
    default:
      throw std::invalid_argument("no dtype has elements of this size");
  }
}

}  // namespace portackpt::codec
