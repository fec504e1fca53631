// How a transfer to or from a disk or a network is cut up.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "io/file.hpp"

namespace portackpt::checkpoint {

constexpr std::size_t kRequestsInFlight = 8;
constexpr std::uint64_t kMebibyte = 1 << 20;

// Each request in flight needs a buffer, so a smaller transfer makes do with smaller requests.
constexpr std::uint64_t request_size(std::uint64_t total) {
  return total >= 1024 * kMebibyte  ? 4 * kMebibyte
         : total >= 512 * kMebibyte ? 2 * kMebibyte
                                    : kMebibyte;
}

struct ReadPlan {
  std::uint64_t request_size;
  std::uint64_t largest_gap;  // cheaper to read than to skip
  std::size_t in_flight;
};

inline ReadPlan plan_reads(const io::ReadHints& hints, std::uint64_t total) {
  const std::size_t in_flight =
      hints.parallelism == 0 ? kRequestsInFlight : std::min<std::size_t>(hints.parallelism, 64);
  if (hints.request_size == 0) return {request_size(total), 16 << 10, in_flight};
  const std::uint64_t wanted = std::clamp(hints.request_size, kMebibyte / 16, 64 * kMebibyte);
  // A short transfer in full requests would leave most of them idle.
  const std::uint64_t size = std::clamp(total / kRequestsInFlight, wanted / 4, wanted);
  return {io::round_up(size, io::kPage), wanted / 16, in_flight};
}

}  // namespace portackpt::checkpoint
