// CRC32C (Castagnoli), with the fastest implementation that the processor has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace portackpt::io {

std::uint32_t crc32c(std::string_view bytes);

// For large transfers, since the copy may go past the processor's cache. `sum`, unless it is null,
// gets the CRC32C of the bytes that arrive, even if the source changes meanwhile.
void copy_in_bulk(char* into, std::string_view bytes, std::uint32_t* sum);

// crc32c(a + b) == crc32c_shift(crc32c(a), b.size()) ^ crc32c(b). So the pieces of a block can be
// summed in any order, by any thread.
std::uint32_t crc32c_shift(std::uint32_t crc, std::uint64_t following_bytes);

struct Crc32cKernel {
  const char* name;
  // Advances the bare register, without the inversions at either end.
  std::uint32_t (*update)(std::uint32_t state, const char* data, std::size_t size);
};

// Those that can run here, fastest first; the last is the portable one.
const std::vector<Crc32cKernel>& crc32c_kernels();

// The one that crc32c() uses: the first, or the last if PORTACKPT_PORTABLE_CRC is set in the
// environment.
const Crc32cKernel& crc32c_kernel();

}  // namespace portackpt::io
