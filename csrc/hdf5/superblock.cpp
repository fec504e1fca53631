#include "hdf5/superblock.hpp"

#include "hdf5/bytes.hpp"
#include "hdf5/lookup3.hpp"

namespace portackpt::hdf5 {

void write_superblock(std::string& out, const Superblock& superblock) {
  const std::size_t start = out.size();
  out += kSignature;
  put<std::uint8_t>(out, 2);                   // version
  put<std::uint8_t>(out, 8);                   // size of offsets
  put<std::uint8_t>(out, 8);                   // size of lengths
  put<std::uint8_t>(out, 0);                   // consistency flags
  put<std::uint64_t>(out, 0);                  // base address
  put<std::uint64_t>(out, kUndefinedAddress);  // extension
  put<std::uint64_t>(out, superblock.end_of_file);
  put<std::uint64_t>(out, superblock.root);
  put<std::uint32_t>(out, lookup3(std::string_view(out).substr(start)));
}

std::optional<Superblock> read_superblock(std::string_view bytes) {
  constexpr std::size_t kConstantPart = 28;
  if (bytes.size() < kSuperblockSize) return std::nullopt;
  Cursor cursor(bytes.substr(kConstantPart));
  const Superblock superblock{cursor.get<std::uint64_t>(), cursor.get<std::uint64_t>()};
  std::string expected;
  write_superblock(expected, superblock);
  if (bytes.substr(0, kSuperblockSize) != expected) return std::nullopt;
  return superblock;
}

}  // namespace portackpt::hdf5
