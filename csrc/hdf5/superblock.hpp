// The version 2 superblock, at the start of the file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace portackpt::hdf5 {

constexpr std::string_view kSignature = "\x89HDF\r\n\x1A\n";
constexpr std::size_t kSuperblockSize = 48;

struct Superblock {
  std::uint64_t end_of_file;
  std::uint64_t root;
};

void write_superblock(std::string& out, const Superblock& superblock);

// Nothing, unless the bytes start with exactly what write_superblock writes.
std::optional<Superblock> read_superblock(std::string_view bytes);

}  // namespace portackpt::hdf5
