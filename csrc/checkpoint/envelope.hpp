// The head and the seal: the fixed bytes at either end, which say what state a file is in.
#pragma once

#include <cstdint>
#include <string>

#include "io/file.hpp"

namespace portackpt::checkpoint {

constexpr std::uint32_t kFormatVersion = 1;
constexpr std::uint64_t kHeadSize = 64;
constexpr std::uint64_t kSealSize = 40;

// Addresses in the file: data, then from `metadata` the inline values, then from `headers` the
// object headers, of which `root` is the last, and from `end` the seal.
struct Envelope {
  std::uint64_t metadata = 0;
  std::uint64_t headers = 0;
  std::uint64_t root = 0;
  std::uint64_t end = 0;
  std::uint64_t node_count = 0;
  std::uint32_t metadata_crc = 0;
};

std::string write_head(const Envelope& envelope);
std::string write_seal(const Envelope& envelope);

void check_limits(const Envelope& envelope);

// Throws unless the file is sealed, of our version, and sound at both ends.
Envelope read_envelope(io::Source& source);

[[noreturn]] void throw_damaged(const std::string& what);

// Reads bytes that the file had when it was opened.
void read_present(io::Source& source, std::uint64_t offset, char* into, std::size_t size);

}  // namespace portackpt::checkpoint
