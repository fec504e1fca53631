#include "codec/changes.hpp"

#include <algorithm>
#include <array>
#include <memory>

#include "codec/bits.hpp"
#include "codec/item_size.hpp"

namespace portackpt::codec {
namespace {

// A lower token is the number of elements to pass over before one that has changed.
constexpr unsigned char kSkip = 254, kRun = 255;
constexpr unsigned kShortestRun = kLongestToken + 1;

template <std::size_t kItem>
using Unit = std::conditional_t<
    kItem == 1, std::uint8_t,
    std::conditional_t<kItem == 2, std::uint16_t,
                       std::conditional_t<kItem == 4, std::uint32_t, std::uint64_t>>>;

// A bit for each of 64 elements. It has no branch, and compilers make vector code of it.
template <std::size_t kItem>
std::uint64_t differing(const char* before, const char* now) {
  std::array<char, 64> flags{};
  for (std::size_t i = 0; i < flags.size(); ++i) {
    Unit<kItem> any = 0;
    for (std::size_t at = 0; at < kItem; at += sizeof any) {
      Unit<kItem> a = 0, b = 0;
      std::memcpy(&a, before + i * kItem + at, sizeof a);
      std::memcpy(&b, now + i * kItem + at, sizeof b);
      any |= a ^ b;
    }
    flags[i] = static_cast<char>(any != 0);
  }
  constexpr std::uint64_t kGather = 0x0102040810204080;  // moves each byte's low bit to the top
  std::uint64_t bits = 0;
  for (std::size_t i = 0; i < flags.size(); i += 8) bits |= word_at(&flags[i]) * kGather >> 56 << i;
  return bits;
}

template <std::size_t kItem>
std::uint64_t differing(std::string_view before, std::string_view now, std::size_t at) {
  const std::size_t end = at + 64 * kItem;
  if (end <= before.size() && end <= now.size()) {
    return differing<kItem>(before.data() + at, now.data() + at);
  }
  std::uint64_t bits = 0;
  for (std::uint64_t bit = 1; at < std::min(end, now.size()); at += kItem, bit <<= 1) {
    if (at >= before.size() || before.substr(at, kItem) != now.substr(at, kItem)) bits |= bit;
  }
  return bits;
}

class PositionWriter {
 public:
  explicit PositionWriter(char* start) : next_(start) {}
  const char* end() const { return next_; }

  bool has_run_up_to(std::size_t element) const { return element == run_end_; }

  void add_one(std::size_t element) {
    std::size_t gap = element - passed_;
    if (gap >= (kLongestToken - 1) * kSkip) return add_run(element, 1);
    for (; gap >= kSkip; gap -= kSkip) *next_++ = static_cast<char>(kSkip);
    *next_++ = static_cast<char>(gap);
    passed_ = element + 1;
  }

  void add_run(std::size_t first, std::size_t count) {
    if (!has_run_up_to(first)) {
      *next_ = static_cast<char>(kRun);
      put(next_ + 1, first - passed_);
      next_ += kLongestToken;
      run_start_ = first;
    }
    passed_ = run_end_ = first + count;
    put(next_ - 2, run_end_ - run_start_ - 1);
  }

 private:
  static void put(char* at, std::size_t number) {
    const auto field = static_cast<std::uint16_t>(number);
    std::memcpy(at, &field, sizeof field);
  }

  char* next_;
  std::size_t passed_ = 0;
  std::size_t run_start_ = 0;
  std::size_t run_end_ = ~std::size_t{0};
};

template <std::size_t kItem>
Changes find(std::string_view before, std::string_view now) {
  // No token is longer than the elements that it passes are many.
  const std::size_t count = now.size() / kItem;
  const std::unique_ptr<char[]> room(new char[count + now.size()]);
  PositionWriter positions(room.get());
  char* values = room.get() + count;
  for (std::size_t first = 0; first < count; first += 64) {
    for (std::uint64_t bits = differing<kItem>(before, now, first * kItem); bits != 0;) {
      const unsigned bit = lowest_bit(bits);
      const std::size_t element = first + bit;
      const std::uint64_t same = ~(bits >> bit);
      if (same % (1 << kShortestRun) != 0 && !positions.has_run_up_to(element)) {
        positions.add_one(element);
        std::memcpy(values, now.data() + element * kItem, kItem);
        values += kItem;
        bits &= bits - 1;
        continue;
      }
      const std::size_t length = same == 0 ? 64 : lowest_bit(same);
      positions.add_run(element, length);
      values += now.copy(values, length * kItem, element * kItem);
      bits &= bits + (std::uint64_t{1} << bit);
    }
  }
  return {{static_cast<const char*>(room.get()), positions.end()}, {room.get() + count, values}};
}

template <std::size_t kItem>
bool apply(std::string_view positions, std::string_view values, std::uint64_t size,
           const Window window) {
  std::uint64_t at = 0;
  for (std::size_t next = 0; next < positions.size();) {
    const auto token = static_cast<unsigned char>(positions[next++]);
    std::uint64_t length = token == kSkip ? 0 : kItem;
    if (token == kRun) {
      std::array<std::uint16_t, 2> run{};
      if (positions.copy(reinterpret_cast<char*>(run.data()), 4, next) != 4) return false;
      next += 4;
      at += run[0] * kItem;
      length += run[1] * kItem;
    } else {
      at += token * kItem;
    }
    if (at + length > size || length > values.size()) return false;
    const std::uint64_t begin = std::max(at, window.begin);
    const std::uint64_t end = std::min(at + length, window.end);
    if (window.memory != nullptr && begin < end) {
      char* to = window.memory + (begin - window.begin);
      const char* from = values.data() + (begin - at);
      end - begin == kItem ? std::memcpy(to, from, kItem) : std::memcpy(to, from, end - begin);
    }
    values.remove_prefix(length);
    at += length;
  }
  return values.empty();
}

}  // namespace

Changes find_changes(std::string_view before, std::string_view now, std::size_t item_size) {
  return with_item_size(item_size,
                        [&](auto item) { return find<decltype(item)::value>(before, now); });
}

bool apply_changes(std::string_view positions, std::string_view values, std::size_t item_size,
                   std::uint64_t size, const Window& window) {
  return with_item_size(item_size, [&](auto item) {
    return apply<decltype(item)::value>(positions, values, size, window);
  });
}

}  // namespace portackpt::codec
