#include "io/crc32c.hpp"

#include <algorithm>
#include <numeric>

#include "io/memory.hpp"
#include "tests/check.hpp"

namespace portackpt::tests {
namespace {

std::uint32_t bit_by_bit(std::uint32_t state, std::string_view bytes) {
  for (const char byte : bytes) {
    state ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ ((state & 1) * 0x82F63B78);
  }
  return state;
}

}  // namespace

// The last four are those of RFC 3720, appendix B.4.
TEST(every_crc_kernel_gives_the_published_values) {
  std::string rising(32, '\0');
  std::iota(rising.begin(), rising.end(), '\0');
  for (const io::Crc32cKernel& kernel : io::crc32c_kernels()) {
    const auto crc = [&](const std::string& bytes) {
      return ~kernel.update(~0U, bytes.data(), bytes.size());
    };
    CHECK(crc("") == 0);
    CHECK(crc("123456789") == 0xE3069283);
    CHECK(crc(std::string(32, '\0')) == 0x8A9136AA);
    CHECK(crc(std::string(32, '\xFF')) == 0x62A8AB43);
    CHECK(crc(rising) == 0x46DD794E);
    CHECK(crc({rising.rbegin(), rising.rend()}) == 0x113FDB5C);
  }
}

// The sizes pass every threshold at which a kernel changes its stride.
TEST(every_crc_kernel_agrees_with_the_definition_at_every_size_and_alignment) {
  const std::string bytes = noise(8400);
  CHECK(std::string_view(io::crc32c_kernels().back().name) == "portable");
  for (const std::size_t start : {0, 1, 7}) {
    std::uint32_t expected = 0x12345678;
    for (std::size_t size = 0; start + size < bytes.size(); ++size) {
      for (const io::Crc32cKernel& kernel : io::crc32c_kernels()) {
        CHECK(kernel.update(0x12345678, &bytes[start], size) == expected);
      }
      expected = bit_by_bit(expected, {&bytes[start + size], 1});
    }
  }
}

TEST(a_copy_with_its_crc_agrees_with_the_definition_at_every_alignment) {
  const std::string bytes = noise(70'000);
  const io::Memory room = io::allocate(bytes.size() + 100);
  for (const std::size_t start : {0, 1, 32, 64}) {
    for (const std::size_t size : {0, 1, 511, 512, 513, 768, 65'536, 65'537, 69'999}) {
      const std::string_view some(&bytes[1], size);
      std::uint32_t sum = 0;
      for (std::uint32_t* wanted : {&sum, static_cast<std::uint32_t*>(nullptr)}) {
        std::fill_n(room.get(), bytes.size() + 100, '-');
        io::copy_in_bulk(room.get() + start, some, wanted);
        CHECK(std::string_view(room.get() + start, size + 1) == std::string(some) + "-");
      }
      CHECK(sum == ~bit_by_bit(~0U, some));
    }
  }
}

TEST(the_crcs_of_pieces_combine_into_that_of_the_whole) {
  const std::string bytes = noise(300'001);
  const std::uint32_t whole = ~bit_by_bit(~0U, bytes);
  for (const std::size_t cut : {0, 1, 4096, 262'144, 300'000, 300'001}) {
    const std::uint32_t head = io::crc32c(bytes.substr(0, cut));
    CHECK((io::crc32c_shift(head, bytes.size() - cut) ^ io::crc32c(bytes.substr(cut))) == whole);
  }
}

}  // namespace portackpt::tests
