// Who is writing a temporary file, and whether they still can.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace portackpt::io {

// An id alone names no process: hosts, boots and containers each count their own, and ids are used
// again. A zero stands for what the system would not tell.
struct Process {
  std::uint64_t host = 0;
  std::uint64_t boot = 0;
  std::uint64_t container = 0;
  std::uint64_t id = 0;
  std::uint64_t start = 0;
};

// Cheap, and enough to tell a forked child from its parent.
std::uint64_t process_id();

Process this_process();

// True only if it ran on this host and is known to be gone. `last_seen` is a time at which it was
// alive, in seconds since 1970.
bool has_ended(const Process& process, std::int64_t last_seen);

// Whether it ran under this very kernel, but where its id means nothing to us.
bool is_in_another_container(const Process& process);

// In characters that a file name can hold, without a dot.
std::string tag_of(const Process& process);
std::optional<Process> process_tagged(std::string_view tag);

}  // namespace portackpt::io
