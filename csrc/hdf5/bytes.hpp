// Little-endian fields, written to a string and read back with bounds checks.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "portackpt needs a little-endian processor"
#endif

namespace portackpt::hdf5 {

constexpr std::uint64_t kUndefinedAddress = ~std::uint64_t{0};

// The bytes are not in the subset. The message says what was found.
class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Malformed(otherwise);
}

template <typename Field, typename Value>
void put(std::string& out, Value value) {
  const auto field = static_cast<Field>(value);
  out.append(reinterpret_cast<const char*>(&field), sizeof field);
}

template <typename Field, typename Value>
void put_at(std::string& out, std::size_t position, Value value) {
  const auto field = static_cast<Field>(value);
  std::memcpy(&out[position], &field, sizeof field);
}

class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }
  std::string_view rest() const { return rest_; }

  std::string_view take(std::uint64_t size) {
    require(size <= rest_.size(), "a structure that runs past its end");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <typename Field>
  Field get() {
    Field field{};
    std::memcpy(&field, take(sizeof field).data(), sizeof field);
    return field;
  }

  void expect(std::string_view bytes, const char* otherwise) {
    require(take(bytes.size()) == bytes, otherwise);
  }

 private:
  std::string_view rest_;
};

}  // namespace portackpt::hdf5
