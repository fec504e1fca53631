// Reading a cached file through a mapping, under a guard that survives the loss of its pages.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "io/file.hpp"

namespace portackpt::io {

// On Linux only. Null if the file cannot be mapped or the guard cannot be set. While any view
// exists, the process's handler of SIGBUS is ours, and passes on each signal that is not a view's.
std::unique_ptr<View> open_mapped_view(int fd, std::uint64_t size);

// Whether the page cache holds most of these offsets in large pieces. Mapping small ones and
// unmapping them costs more than to copy them.
bool has_large_pages(int fd, std::uint64_t size, const std::vector<std::uint64_t>& offsets);

}  // namespace portackpt::io
