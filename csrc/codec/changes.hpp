// The elements in which one segment of a tensor differs from its base: spec/incremental.md.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace portackpt::codec {

constexpr std::uint64_t kSegmentElements = 1 << 16;
constexpr std::uint64_t kLongestToken = 5;

struct Changes {
  std::string positions;
  std::string values;
};

// Elements are compared by their bits. Those past the end of `before` have all changed.
Changes find_changes(std::string_view before, std::string_view now, std::size_t item_size);

// The bytes of a segment from `begin` to `end`, which lie at `memory` unless that is null.
struct Window {
  std::uint64_t begin;
  std::uint64_t end;
  char* memory;
};

// False unless these are changes of a segment of `size` bytes. Any bytes are safe to pass.
[[nodiscard]] bool apply_changes(std::string_view positions, std::string_view values,
                                 std::size_t item_size, std::uint64_t size, const Window& window);

}  // namespace portackpt::codec
