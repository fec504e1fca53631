// Brings the metadata into memory. Usual amounts come in one request and are verified at once. More
// comes only as the parser gets to it, so what a file merely claims to hold costs nothing.
#pragma once

#include <cstdint>
#include <string_view>

#include "checkpoint/envelope.hpp"
#include "io/file.hpp"

namespace portackpt::checkpoint {

constexpr std::uint64_t kMetadataReadAtOnce = 64 << 20;

class StoredMetadata {
 public:
  StoredMetadata(io::Source& source, const Envelope& envelope);

  bool is_verified() const { return is_verified_; }
  // The bytes from an address on, of which only the fetched ones may be looked at.
  std::string_view from(std::uint64_t address) const;
  // Makes sure of one header message at `position`, and of the start of the next header.
  void fetch(const char* position);
  // Reads the inline values, once all headers were fetched, and verifies the whole.
  io::Memory finish();

 private:
  void read(std::uint64_t begin, std::uint64_t end);

  io::Source& source_;
  Envelope envelope_;
  std::uint64_t size_;
  io::Memory memory_;
  std::uint64_t begin_;  // of what is present, from the start of the metadata
  std::uint64_t end_;
  bool is_verified_ = false;
};

}  // namespace portackpt::checkpoint
