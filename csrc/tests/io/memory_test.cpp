#include "io/memory.hpp"

#include "tests/check.hpp"

namespace portackpt::tests {

TEST(asking_for_huge_pages_keeps_the_bytes_in_and_between_blocks) {
  std::string bytes = noise(100'003);
  while (bytes.size() < 8 << 20) bytes += bytes;
  const std::string before = bytes;
  char* start = bytes.data();
  io::prefer_huge_pages({{nullptr, 0},
                         {start + 1, 3 << 20},
                         {start + (3 << 20) + 80, 9},
                         {start + 3'150'000, 5 << 20}});
  CHECK(bytes == before);
}

}  // namespace portackpt::tests
