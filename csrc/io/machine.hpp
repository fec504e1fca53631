// What this process may use of the machine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace portackpt::io {

constexpr std::size_t kMaxWorkers = 16;

// Threads for work that keeps a core busy: the cores that the affinity mask and the cgroup's quota
// allow, shared among LOCAL_WORLD_SIZE processes, up to kMaxWorkers. PORTACKPT_THREADS overrides
// it.
std::size_t usable_cores();

// For a thread of a pool that fills the cores already: to this thread, one is usable from now on.
void join_pool();

// Threads for work that mostly waits for a disk or a network. Only PORTACKPT_THREADS lowers them.
std::size_t waiting_threads(std::size_t wanted);

// Whether Linux has transparent huge pages, and its administrator has not turned them off.
bool has_huge_pages(const std::string& root = "");

// These two read Linux's files under `root`, and give nothing where they find no limit.
std::optional<std::size_t> cores_in_quota(const std::string& root = "");
// Bytes that are free or could be reclaimed, within the cgroup's limit.
std::optional<std::uint64_t> available_memory(const std::string& root = "");

}  // namespace portackpt::io
