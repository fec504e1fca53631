// Deflate's order of bits: the first is the lowest of its byte.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "hdf5/bytes.hpp"

#if defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#endif

namespace portackpt::codec {

// Bits are moved a word at a time, so this many bytes have to exist after the last one.
constexpr std::size_t kSlack = 8;

inline std::uint64_t word_at(const char* bytes) {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// Of a word that is not zero.
#if defined(_MSC_VER) && !defined(__clang__)
inline unsigned lowest_bit(std::uint64_t word) {
  unsigned long found = 0;
  _BitScanForward64(&found, word);
  return found;
}
inline unsigned highest_bit(std::uint64_t word) {
  unsigned long found = 0;
  _BitScanReverse64(&found, word);
  return found;
}
#else
inline unsigned lowest_bit(std::uint64_t word) { return __builtin_ctzll(word); }
inline unsigned highest_bit(std::uint64_t word) { return 63 - __builtin_clzll(word); }
#endif

// A Huffman code is the one field that starts with its highest bit.
constexpr std::uint32_t reversed(std::uint32_t code, unsigned length) {
  std::uint32_t result = 0;
  for (unsigned i = 0; i < length; ++i) result = result << 1 | (code >> i & 1);
  return result;
}

class BitWriter {
 public:
  explicit BitWriter(char* start) : start_(start), next_(start) {}

  std::uint64_t position() const { return 8 * static_cast<std::uint64_t>(next_ - start_) + count_; }

  // At most 56 bits.
  void put(std::uint64_t bits, unsigned count) {
    held_ |= bits << count_;
    count_ += count;
    std::memcpy(next_, &held_, sizeof held_);
    next_ += count_ / 8;
    held_ >>= count_ & 56;
    count_ %= 8;
  }

  void align() { put(0, (8 - count_) % 8); }

  // After align().
  void put_bytes(std::string_view bytes) {
    std::memcpy(next_, bytes.data(), bytes.size());
    next_ += bytes.size();
  }

 private:
  char* start_;
  char* next_;
  std::uint64_t held_ = 0;
  unsigned count_ = 0;
};

// It takes a BitWriter's place where only the size is wanted.
struct BitCounter {
  void put(std::uint64_t /*bits*/, std::uint64_t count) { position += count; }
  void align() { position = (position + 7) / 8 * 8; }
  void put_bytes(std::string_view bytes) { position += 8 * bytes.size(); }

  std::uint64_t position = 0;
};

// Throws hdf5::Malformed at the end of the bytes.
class BitReader {
 public:
  explicit BitReader(std::string_view bytes) : bytes_(bytes) {}

  const char* data() const { return bytes_.data(); }
  std::uint64_t position() const { return position_; }
  std::uint64_t left() const { return 8 * bytes_.size() - position_; }

  // At most 56 bits. Those past the end mean nothing.
  std::uint64_t peek(unsigned count) const {
    return word_at(data() + position_ / 8) >> position_ % 8 & ((std::uint64_t{1} << count) - 1);
  }

  void skip(std::uint64_t count) {
    hdf5::require(count <= left(), "a stream that ends early");
    position_ += count;
  }

  std::uint64_t get(unsigned count) {
    const std::uint64_t bits = peek(count);
    skip(count);
    return bits;
  }

  void expect(std::uint64_t bits, unsigned count) {
    hdf5::require(get(count) == bits, "a stream outside the subset");
  }

  void align() { expect(0, left() % 8); }

  // After align().
  std::string_view get_bytes(std::size_t size) {
    skip(8 * size);
    return bytes_.substr(position_ / 8 - size, size);
  }

 private:
  std::string_view bytes_;
  std::uint64_t position_ = 0;
};

}  // namespace portackpt::codec
