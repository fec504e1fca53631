// How a transfer to or from a disk or a network is cut up.
#pragma once

#include <cstddef>
#include <cstdint>

namespace portackpt::checkpoint {

constexpr std::size_t kRequestsInFlight = 8;

// Each request in flight needs a buffer, so a smaller transfer makes do with smaller requests.
constexpr std::uint64_t request_size(std::uint64_t total) {
  constexpr std::uint64_t kMebibyte = 1 << 20;
  return total >= 1024 * kMebibyte  ? 4 * kMebibyte
         : total >= 512 * kMebibyte ? 2 * kMebibyte
                                    : kMebibyte;
}

}  // namespace portackpt::checkpoint
