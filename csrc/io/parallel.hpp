// Spreads tasks over threads. No thread outlives a call, so a forked child misses none.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "io/machine.hpp"

namespace portackpt::io {

// Told how many more bytes are done, on the calling thread only. It throws to cancel the work.
using Progress = std::function<void(std::uint64_t bytes)>;

// Does one task and returns the bytes that it handled.
using Task = std::function<std::uint64_t(std::size_t index, std::size_t worker)>;

// Starts the tasks in order. After the first exception no more start, and it is rethrown once the
// running ones have ended.
void run_parallel(std::size_t count, std::size_t workers, const Task& task,
                  const Progress& progress);

}  // namespace portackpt::io
