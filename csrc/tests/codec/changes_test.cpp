#include "codec/changes.hpp"

#include "tests/codec/samples.hpp"

namespace portackpt::tests {
namespace {

using codec::Changes;
using Places = std::vector<std::size_t>;

Places range(std::size_t first, std::size_t end, std::size_t step = 1) {
  Places places;
  for (; first < end; first += step) places.push_back(first);
  return places;
}

// One byte of each of these elements differs.
std::string changed_at(std::string bytes, const Places& places, std::size_t item) {
  for (const std::size_t place : places) bytes[place * item + place % item] ^= 0x40;
  return bytes;
}

bool applies(const Changes& changes, std::size_t item, std::size_t size, codec::Window window) {
  return codec::apply_changes(Exact(changes.positions).view(), Exact(changes.values).view(), item,
                              size, window);
}

Changes round_trip(const std::string& before, const std::string& now, std::size_t item) {
  const Changes changes = codec::find_changes(Exact(before).view(), Exact(now).view(), item);
  Exact memory((before + std::string(now.size(), '\0')).substr(0, now.size()));
  CHECK(applies(changes, item, now.size(), {0, now.size(), memory.data()}));
  CHECK(memory.view() == now && changes.positions.size() <= now.size() / item);
  return changes;
}

}  // namespace

// The tokens are those of spec/incremental.md.
TEST(changes_are_spelled_as_gaps_skips_and_runs) {
  const std::string before(codec::kSegmentElements, '\0');
  const auto spells = [&](const Places& places, const char* tokens) {
    const Changes changes = round_trip(before, changed_at(before, places, 1), 1);
    return changes.positions == from_hex(tokens) && changes.values.size() == places.size();
  };
  CHECK(spells({}, ""));
  CHECK(spells({0, 1, 255, 510}, "00 00 FD FE 00"));
  CHECK(spells({1015}, "FE FE FE FD") && spells({1016}, "FF F803 0000"));
  CHECK(spells(range(3, 8), "03 00 00 00 00") && spells(range(3, 9), "FF 0300 0500"));
  CHECK(spells(range(50, 200), "FF 3200 9500"));
  CHECK(spells({65'535}, "FF FFFF 0000") && spells(range(0, 65'536), "FF 0000 FFFF"));
}

TEST(changes_come_back_at_each_item_size_and_hold_only_the_changed_values) {
  for (const std::size_t item : {1, 2, 4, 8, 16}) {
    for (const std::size_t count : {1, 63, 64, 65, 1500}) {
      const std::string before = noise(count * item);
      Places scattered;
      for (const std::size_t place : range(0, count)) {
        if (before[place] % 4 != 0) scattered.push_back(place);
      }
      for (const Places& places : {range(0, count), range(0, count, 2), range(60, count, 1100),
                                   range(count - 1, count), scattered}) {
        const Changes changes = round_trip(before, changed_at(before, places, item), item);
        CHECK(changes.values.size() == places.size() * item);
      }
    }
  }
}

TEST(elements_past_the_end_of_the_base_have_all_changed) {
  const std::string zeros(4 * 200, '\0');
  for (const std::size_t count : {0, 1, 64, 127, 199, 200}) {
    CHECK(round_trip(zeros.substr(0, 4 * count), zeros, 4).values.size() == 4 * (200 - count));
    CHECK(round_trip(zeros, zeros.substr(0, 4 * count), 4).values.empty());
  }
}

TEST(each_window_gets_its_part_of_the_changes) {
  const std::string before = noise(4 * 20);
  const std::string now = changed_at(before, {0, 2, 5, 6, 7, 8, 9, 10, 11, 19}, 4);
  const Changes changes = round_trip(before, now, 4);
  for (std::size_t begin = 0; begin < now.size(); ++begin) {
    for (std::size_t end = begin + 1; end <= now.size(); end += 3) {
      Exact memory(before.substr(begin, end - begin));
      CHECK(applies(changes, 4, now.size(), {begin, end, memory.data()}));
      CHECK(memory.view() == now.substr(begin, end - begin));
    }
  }
}

TEST(damaged_changes_are_refused_or_stay_within_their_segment) {
  const std::string before = noise(2 * 1400);
  const std::string now = changed_at(before, {3, 4, 5, 6, 7, 8, 9, 20, 300, 1399}, 2);
  const auto [positions, values] = round_trip(before, now, 2);
  // The window reaches further, as it does for each segment of a read but the last.
  const auto fits = [](const Changes& changes, std::size_t size) {
    const bool is_sound = applies(changes, 2, size, {0, 1 << 20, Exact(size).data()});
    CHECK(is_sound == applies(changes, 2, size, {0, size, nullptr}));
    return is_sound;
  };
  CHECK(fits({positions, values}, 2800) && !fits({positions, values}, 2798));
  CHECK(!fits({positions, values + "ab"}, 2800));
  for (std::size_t size = 0; size < values.size(); ++size) {
    CHECK(!fits({positions, values.substr(0, size)}, 2800));
    CHECK(size >= positions.size() || !fits({positions.substr(0, size), values}, 2800));
  }
  std::size_t refused = 0;
  for (std::size_t bit = 0; bit < 8 * positions.size(); ++bit) {
    refused += !fits({flipped(positions, bit), values}, 2800);
  }
  CHECK(refused > 4 * positions.size() && refused < 8 * positions.size());
}

}  // namespace portackpt::tests
