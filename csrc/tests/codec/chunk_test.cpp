#include "codec/chunk.hpp"

#include <algorithm>
#include <utility>

#include "codec/adler32.hpp"
#include "codec/planes.hpp"
#include "io/crc32c.hpp"
#include "tests/codec/samples.hpp"

namespace portackpt::tests {
namespace {

using codec::ChunkSize;
using codec::Instructions;

constexpr std::size_t kItemSizes[] = {1, 2, 4, 8, 16};
constexpr Instructions kBoth[] = {Instructions::portable, Instructions::best};

std::string compress(std::string_view bytes, const ChunkSize& size, Instructions instructions) {
  Exact elements(bytes), scratch(size.used), into(codec::room_for(size));
  const std::size_t stored =
      codec::compress(elements.data(), size, scratch.data(), into.data(), instructions);
  CHECK(stored <= into.view().size());
  CHECK(stored == codec::compressed_size(elements.data(), size, scratch.data()));
  return {into.data(), stored};
}

// Nothing if it is refused. Both choices of instructions have to agree.
std::optional<std::string> decompress(std::string_view chunk, const ChunkSize& size) {
  std::vector<std::optional<std::string>> results;
  for (const Instructions instructions : kBoth) {
    Exact stored(chunk), scratch(size.used), into(size.used);
    if (codec::decompress(stored.view(), size, scratch.data(), into.data(), instructions)) {
      results.emplace_back(into.view());
    } else {
      CHECK(into.view() == Exact(size.used).view());
      results.emplace_back();
    }
  }
  CHECK(results[0] == results[1]);
  return results[0];
}

// Returns the chunk. `padding` is in elements.
std::string round_trip(const std::string& bytes, std::size_t item = 1, std::size_t padding = 0) {
  const ChunkSize size{item, bytes.size(), bytes.size() + padding * item};
  const std::string chunk = compress(bytes, size, Instructions::best);
  CHECK(chunk == compress(bytes, size, Instructions::portable));
  CHECK(decompress(chunk, size) == bytes);
  CHECK(size.padded <= codec::kGreatestRatio * (chunk.size() - codec::lane_table_size(item)));
  return chunk;
}

// Byte n comes as often as the nth Fibonacci number says, which makes the longest codes.
std::string skewed(int symbols) {
  std::string sorted;
  for (std::size_t count = 1, next = 2; symbols-- > 0; count = std::exchange(next, count + next)) {
    sorted.append(count, static_cast<char>(symbols));
  }
  std::string bytes;
  for (std::size_t i = 0; i < sorted.size(); ++i) bytes += sorted[i * 7919 % sorted.size()];
  return bytes;
}

}  // namespace

TEST(plane_n_holds_byte_n_of_each_element) {
  for (const std::size_t item : kItemSizes) {
    for (const std::size_t count : {1, 15, 16, 17, 31, 32, 50}) {
      Exact elements(noise(item * count));
      std::string expected;
      for (std::size_t i = 0; i < item * count; ++i) {
        expected += elements.view()[i % count * item + i / count];
      }
      for (const Instructions instructions : kBoth) {
        Exact planes(item * count), back(item * count);
        codec::shuffle(elements.data(), count, item, planes.data(), instructions);
        codec::unshuffle(planes.data(), count, item, back.data(), instructions);
        CHECK(planes.view() == expected && back.view() == elements.view());
      }
    }
  }
}

// The expected values are from zlib.
TEST(adler32_is_zlibs) {
  for (const Instructions instructions : kBoth) {
    codec::Adler32 adler;
    adler.add("Wikipedia", instructions);
    CHECK(adler.value() == 0x11E60398);
    adler.add(std::string(70'001, '\xFF'), instructions);
    adler.add_zeros(100'000);
    adler.add("The quick brown fox jumps over the lazy dog", instructions);
    CHECK(adler.value() == 0x76A282F0);
  }
}

TEST(a_chunk_comes_back_at_each_item_size_and_padding) {
  for (const std::size_t item : kItemSizes) {
    for (const std::size_t count : {1, 2, 15, 16, 17, 138, 139, 203, 1001, 2047, 2048}) {
      const std::string bytes = compressible(item * count, item);
      const std::size_t stored = round_trip(bytes, item).size();
      CHECK(count < 1000 || stored < bytes.size() * 4 / 5);
      round_trip(bytes, item, count % 3 == 0 ? 1 : 300 + count);
    }
  }
}

TEST(noise_is_stored_in_blocks_of_65535_bytes) {
  constexpr std::size_t kFrame = 2 + 2 + 4 + 16;  // header, last block, Adler-32 and lanes
  const std::string bytes = noise(2 * 65'535 + 1);
  for (const std::size_t size : {65'534, 65'535, 65'536, 2 * 65'535, 2 * 65'535 + 1}) {
    CHECK(round_trip(bytes.substr(0, size)).size() == size + (size + 65'534) / 65'535 * 5 + kFrame);
  }
  round_trip(bytes.substr(0, 2 * 65'535), 2, 1);
}

TEST(a_run_comes_back_at_each_length_and_of_each_byte) {
  for (const std::size_t around : {1, 250, 510}) {
    for (std::size_t size = around; size < around + 24; ++size) {
      CHECK(round_trip(std::string(size, 'a')).size() < 70);
      round_trip("ab", 1, size);
    }
  }
  for (int byte = 0; byte < 256; ++byte) round_trip(std::string(3, static_cast<char>(byte)));
  round_trip(std::string(1 << 20, '\0'), 2);
}

TEST(no_code_is_longer_than_eleven_bits) {
  for (const int symbols : {10, 11, 12, 20}) {
    const std::string chunk = round_trip(skewed(symbols));
    codec::BitReader in(chunk);
    in.skip(16 + 17 + 3 * 19);  // to the lengths
    int longest = 0;
    for (int symbol = 0; symbol < symbols; ++symbol) {
      longest = std::max<int>(longest, codec::reversed(static_cast<std::uint32_t>(in.get(4)), 4));
    }
    CHECK(longest == std::min(symbols, 11));
  }
}

// Lanes that pass many bytes for each bit, and few, side by side.
TEST(lanes_of_the_shortest_and_the_longest_codes_come_back) {
  for (const std::size_t at : {0, 2900, 6000, 11'300}) {
    round_trip(std::string(12'003, '\0').replace(at, 700, noise(700)));
    round_trip(std::string(12'003, '\0').replace(at, 1, "x"));
  }
}

// Python's zlib has inflated these chunks, and a change of the encoder has to be meant.
TEST(a_chunk_has_the_same_bytes_on_every_platform) {
  std::string chunks = round_trip(skewed(16));
  for (const std::size_t item : kItemSizes) {
    chunks += round_trip(compressible(3001 * item, item), item, 7);
  }
  CHECK(io::crc32c(chunks) == 0x7EE970B7);
}

TEST(a_chunk_that_is_cut_lengthened_or_of_another_size_is_refused) {
  const std::string chunk = round_trip(compressible(4 * 300, 4), 4, 5);
  for (std::size_t size = 0; size < chunk.size(); size += size < 80 ? 1 : 7) {
    CHECK(!decompress(chunk.substr(0, size), {4, 1200, 1220}));
    const std::size_t lanes = chunk.size() - codec::lane_table_size(4);
    if (size < lanes)
      CHECK(!decompress(chunk.substr(0, size) + chunk.substr(lanes), {4, 1200, 1220}));
  }
  CHECK(!decompress(chunk + '\0', {4, 1200, 1220}));
  for (const ChunkSize size : {ChunkSize{4, 1196, 1216},
                               {4, 1204, 1224},
                               {4, 1200, 1200},
                               {4, 1200, 1224},
                               {2, 1200, 1220},
                               {8, 1200, 1240}}) {
    CHECK(!decompress(chunk, size));
  }
}

// The checksums notice those that decode. This shows that no such chunk is unsafe.
TEST(a_chunk_with_a_flipped_bit_is_refused_or_decoded_within_its_buffers) {
  const std::string bytes = compressible(4 * 400, 4);
  const std::string chunk = round_trip(bytes, 4, 5);
  int refused = 0, changed = 0;
  for (std::size_t bit = 0; bit < 8 * chunk.size(); bit += 11) {
    const auto result = decompress(flipped(chunk, bit), {4, 1600, 1620});
    refused += !result;
    changed += result && *result != bytes;
  }
  CHECK(refused > 100 && changed > 100);
}

TEST(lanes_that_end_in_other_places_are_refused) {
  const std::string chunk = round_trip(compressible(2000));
  for (std::size_t at = chunk.size() - 16; at < chunk.size() - 4; at += 4) {
    const std::uint64_t both = codec::word_at(&chunk[at]);
    for (const std::uint64_t bits : {std::uint64_t{1}, std::uint64_t{56}, both >> 32}) {
      std::string changed = chunk;
      hdf5::put_at<std::uint64_t>(changed, at, both + bits - (bits << 32));
      CHECK(!decompress(changed, {1, 2000, 2000}));
    }
  }
}

}  // namespace portackpt::tests
