#include "io/machine.hpp"

#ifdef __linux__
#include <sched.h>
#endif
#ifndef _WIN32
#include <pthread.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>
#include <vector>

namespace portackpt::io {
namespace {

using Number = std::optional<std::uint64_t>;

// With a newline before each line, so that a line's start can be searched for.
std::string lines_of(const std::string& path) {
  std::string text(8192, '\n');
  std::FILE* file = std::fopen(path.c_str(), "r");
  if (file == nullptr) return {};
  text.resize(1 + std::fread(&text[1], 1, text.size() - 1, file));
  static_cast<void>(std::fclose(file));
  return text;
}

// Nothing where the kernel writes "max" or -1.
Number number_after(const std::string& text, std::string_view label = "\n") {
  const std::size_t found = text.find(label);
  if (found == std::string::npos) return std::nullopt;
  const char* start = text.c_str() + found + label.size();
  char* end = nullptr;
  const long long value = std::strtoll(start, &end, 10);
  return end == start || value < 0 ? std::nullopt : Number(value);
}

// The folders of the process's cgroup and of those above it, in version 2 and in version 1. In a
// container the deeper ones may not exist, since its own is mounted as the top.
std::vector<std::string> cgroups(const std::string& root, const std::string& controller) {
  const std::string text = lines_of(root + "/proc/self/cgroup");
  std::vector<std::string> folders;
  for (std::size_t start = 1, end = 0; (end = text.find('\n', start)) != std::string::npos;
       start = end + 1) {
    const std::string line = text.substr(start, end - start);
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string names = line.substr(first + 1, second - first - 1);
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == std::string::npos) {
      continue;
    }
    const std::string top = root + "/sys/fs/cgroup/" + (names.empty() ? "" : controller);
    const std::string path = line.substr(second + 1) + "/";
    for (std::size_t at = 0; (at = path.find('/', at)) != std::string::npos;) {
      folders.push_back(top + path.substr(0, ++at));
    }
  }
  return folders;
}

void lower(Number& least, std::uint64_t value) { least = std::min(least.value_or(value), value); }

std::size_t setting(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? 0 : number_after(text, "").value_or(0);
}

// Found once in each process, and without a lock, which a forked child could find taken.
std::atomic<std::size_t> known_cores{0};
std::atomic<std::size_t> chosen_threads{0};
#ifndef _WIN32
[[maybe_unused]] const int kForgets = pthread_atfork(nullptr, nullptr, [] { known_cores = 0; });
#endif

thread_local bool in_pool = false;

std::size_t count_cores() {
  std::size_t cores = std::thread::hardware_concurrency();
  cores = std::min(cores, cores_in_quota().value_or(cores));
  const std::size_t ranks = std::max<std::size_t>(setting("LOCAL_WORLD_SIZE"), 1);
  cores = (cores + ranks - 1) / ranks;
#ifdef __linux__
  // A launcher may have given each rank its own cores already, so the mask is not divided.
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    cores = std::min(cores, static_cast<std::size_t>(CPU_COUNT(&allowed)));
  }
#endif
  return std::clamp<std::size_t>(cores, 1, kMaxWorkers);
}

}  // namespace

std::size_t usable_cores() {
  if (known_cores == 0) {
    chosen_threads = std::min<std::size_t>(setting("PORTACKPT_THREADS"), 256);
    known_cores = chosen_threads != 0 ? chosen_threads.load() : count_cores();
  }
  return in_pool ? 1 : known_cores.load();
}

void join_pool() { in_pool = true; }

std::size_t waiting_threads(std::size_t wanted) {
  const std::size_t cores = usable_cores();
  return chosen_threads != 0 ? std::min(wanted, cores) : wanted;
}

bool has_huge_pages(const std::string& root) {
  const std::string modes = lines_of(root + "/sys/kernel/mm/transparent_hugepage/enabled");
  return !modes.empty() && modes.find("[never]") == std::string::npos;
}

std::optional<std::size_t> cores_in_quota(const std::string& root) {
  Number least;
  for (const std::string& folder : cgroups(root, "cpu")) {
    const std::string both = lines_of(folder + "cpu.max");
    const bool is_old = both.empty();
    const Number quota = number_after(is_old ? lines_of(folder + "cpu.cfs_quota_us") : both);
    const Number period =
        is_old ? number_after(lines_of(folder + "cpu.cfs_period_us")) : number_after(both, " ");
    if (quota && period && *period != 0) lower(least, (*quota + *period - 1) / *period);
  }
  return least;
}

std::optional<std::uint64_t> available_memory(const std::string& root) {
  Number least = number_after(lines_of(root + "/proc/meminfo"), "\nMemAvailable:");
  if (least) *least *= 1024;
  for (const std::string& folder : cgroups(root, "memory")) {
    const std::string newer = lines_of(folder + "memory.max");
    const bool is_old = newer.empty();
    const Number limit = number_after(is_old ? lines_of(folder + "memory.limit_in_bytes") : newer);
    if (!limit) continue;
    const char* usage = is_old ? "memory.usage_in_bytes" : "memory.current";
    const std::uint64_t used = number_after(lines_of(folder + usage)).value_or(0);
    const char* label = is_old ? "\ntotal_inactive_file " : "\ninactive_file ";
    const std::uint64_t idle = number_after(lines_of(folder + "memory.stat"), label).value_or(0);
    lower(least, *limit - std::min(*limit, used - std::min(used, idle)));
  }
  return least;
}

}  // namespace portackpt::io
