// Spreads tasks over threads. No thread outlives a call, so a forked child misses none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace portackpt::io {

constexpr std::size_t kMaxWorkers = 16;

// Told how many more bytes are done, on the calling thread only. It throws to cancel the work.
using Progress = std::function<void(std::uint64_t bytes)>;

// Does one task and returns the bytes that it handled.
using Task = std::function<std::uint64_t(std::size_t index, std::size_t worker)>;

// The cores that this process may use, up to kMaxWorkers.
std::size_t usable_cores();

// Starts the tasks in order. After the first exception no more start, and it is rethrown once the
// running ones have ended.
void run_parallel(std::size_t count, std::size_t workers, const Task& task,
                  const Progress& progress);

}  // namespace portackpt::io
