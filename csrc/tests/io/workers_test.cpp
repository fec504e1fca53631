#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "io/memory.hpp"
#include "io/parallel.hpp"
#include "tests/check.hpp"

namespace portackpt::tests {

TEST(every_task_runs_once_and_the_caller_is_told_of_all_bytes) {
  std::vector<std::atomic<int>> runs(1000);
  std::uint64_t reported = 0;
  const auto caller = std::this_thread::get_id();
  const auto task = [&](std::size_t index, std::size_t worker) {
    CHECK(worker < 4);
    ++runs[index];
    return std::uint64_t{3};
  };
  io::run_parallel(runs.size(), 4, task, [&](std::uint64_t bytes) {
    CHECK(std::this_thread::get_id() == caller);
    reported += bytes;
  });
  CHECK(std::all_of(runs.begin(), runs.end(), [](const auto& count) { return count == 1; }));
  CHECK(reported == 3000);
}

TEST(a_failing_task_stops_the_rest_and_its_error_reaches_the_caller) {
  for (const std::size_t workers : {1, 4}) {
    std::atomic<std::size_t> started{0};
    const auto task = [&](std::size_t /*index*/, std::size_t /*worker*/) -> std::uint64_t {
      ++started;
      throw std::runtime_error("broken");
    };
    CHECK_FAILS("other", "broken", io::run_parallel(1000, workers, task, {}));
    CHECK(started <= workers);
  }
}

TEST(blocks_are_aligned_and_outlive_their_neighbours) {
  const std::vector<std::uint64_t> sizes{1, 0, 3 << 20, 100, 5000, (1 << 20) + 1, 7};
  for (std::size_t dropped = 0; dropped < sizes.size(); ++dropped) {
    std::vector<io::Memory> blocks = io::allocate_many(sizes);
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const auto address = reinterpret_cast<std::uintptr_t>(blocks[i].get());
      CHECK(address % (sizes[i] >= 1 << 20 ? io::kPage : 64) == 0);
      std::memset(blocks[i].get(), static_cast<int>('a' + i), sizes[i]);
    }
    blocks[dropped].reset();
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      if (i == dropped) continue;
      CHECK(std::string_view(blocks[i].get(), sizes[i]) ==
            std::string(sizes[i], static_cast<char>('a' + i)));
    }
  }
}

TEST(sizes_that_would_overflow_are_refused) {
  CHECK_FAILS("other", "alloc", io::allocate_many({~std::uint64_t{0}, 128}));
}

}  // namespace portackpt::tests
