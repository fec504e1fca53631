#include "io/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace portackpt::io {

void run_parallel(std::size_t count, std::size_t workers, const Task& task,
                  const Progress& progress) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kReportEvery = std::chrono::milliseconds(100);
  std::atomic<std::size_t> next{0};
  std::atomic<std::uint64_t> unreported{0};
  std::mutex mutex;
  std::exception_ptr failure;

  const auto work = [&](std::size_t worker) {
    try {
      auto reported = Clock::now();
      for (std::size_t index = next++; index < count; index = next++) {
        unreported += task(index, worker);
        if (worker == 0 && progress && Clock::now() - reported > kReportEvery) {
          progress(unreported.exchange(0));
          reported = Clock::now();
        }
      }
    } catch (...) {
      next = count;
      const std::lock_guard<std::mutex> lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  };

  std::vector<std::thread> threads;
  threads.reserve(workers);
  for (std::size_t worker = 1; worker < std::min(workers, count); ++worker) {
    try {
      threads.emplace_back(work, worker);
    } catch (const std::exception&) {
      break;  // out of threads or memory; those that started do all the work
    }
  }
  work(0);
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
  if (progress) progress(unreported);
}

}  // namespace portackpt::io
