#include "io/process.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#include <sys/time.h>
#endif

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <ctime>
#include <limits>

#include "io/crc32c.hpp"

namespace portackpt::io {
namespace {

std::uint64_t digest(std::string_view text) { return text.empty() ? 0 : crc32c(text); }

}  // namespace

#ifdef _WIN32
namespace {

std::uint64_t start_of(HANDLE process) {
  FILETIME start{}, unused{};
  if (!GetProcessTimes(process, &start, &unused, &unused, &unused)) return 0;
  return std::uint64_t{start.dwHighDateTime} << 32 | start.dwLowDateTime;
}

}  // namespace

std::uint64_t process_id() { return GetCurrentProcessId(); }

// A start time is a date here, so boots need no telling apart.
Process this_process() {
  std::array<char, 256> host{};
  auto size = static_cast<DWORD>(host.size());
  if (!GetComputerNameExA(ComputerNamePhysicalDnsHostname, host.data(), &size)) size = 0;
  return {digest({host.data(), size}), 0, 0, process_id(), start_of(GetCurrentProcess())};
}

bool has_ended(const Process& process, std::int64_t /*last_seen*/) {
  if (process.host == 0 || process.host != this_process().host || process.boot != 0) return false;
  HANDLE handle = OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION | SYNCHRONIZE, FALSE,
                              static_cast<DWORD>(process.id));
  if (handle == nullptr) return GetLastError() == ERROR_INVALID_PARAMETER;
  const std::uint64_t start = start_of(handle);
  const bool exited = WaitForSingleObject(handle, 0) == WAIT_OBJECT_0;
  CloseHandle(handle);
  return exited || (start != 0 && process.start != 0 && start != process.start);
}
#else
namespace {

// Empty if it cannot be read.
std::string small_file(const std::string& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return {};
  std::array<char, 1024> text{};
  const ssize_t size = read(fd, text.data(), text.size());
  close(fd);
  return {text.data(), size < 0 ? 0 : static_cast<std::size_t>(size)};
}

std::string link_text(const char* path) {
  std::array<char, 64> text{};
  const ssize_t size = readlink(path, text.data(), text.size());
  return {text.data(), size < 0 ? 0 : static_cast<std::size_t>(size)};
}

struct Life {
  std::uint64_t start = 0;
  bool is_over = false;  // it only waits for its parent to ask how it ended
};

// The fields are numbered as in proc(5).
Life life_of(std::uint64_t id) {
  // A /proc that was mounted in another container would tell of other processes.
  if (link_text("/proc/self") != std::to_string(process_id())) return {};
  const std::string line = small_file("/proc/" + std::to_string(id) + "/stat");
  const auto field = [&](int number) {
    std::size_t at = line.rfind(')');  // field 2 is a name, which may hold anything
    for (int each = 2; each < number && at != std::string::npos; ++each) {
      at = line.find(' ', at + 1);
    }
    return at == std::string::npos ? "" : line.c_str() + at + 1;
  };
  const auto threads = std::strtoull(field(20), nullptr, 10);
  return {std::strtoull(field(22), nullptr, 10), *field(3) == 'Z' && threads == 1};
}

#ifdef __APPLE__
std::string boot_name() {
  std::array<char, 64> name{};
  std::size_t size = name.size() - 1;
  sysctlbyname("kern.bootsessionuuid", name.data(), &size, nullptr, 0);
  return name.data();
}

std::string container_name() { return "the only one"; }
#else
std::string boot_name() { return small_file("/proc/sys/kernel/random/boot_id"); }

// A time namespace shifts the start times that /proc shows.
std::string container_name() {
  const std::string ids = link_text("/proc/self/ns/pid");
  return ids.empty() ? ids : ids + link_text("/proc/self/ns/time");
}
#endif

bool is_before_this_boot(std::int64_t time) {
  const std::string uptime = small_file("/proc/uptime");
  return !uptime.empty() &&
         time < std::time(nullptr) - std::strtoll(uptime.c_str(), nullptr, 10) - 1;
}

}  // namespace

std::uint64_t process_id() { return static_cast<std::uint64_t>(getpid()); }

Process this_process() {
  std::array<char, 257> host{};
  if (gethostname(host.data(), host.size() - 1) < 0) host[0] = '\0';
  return {digest(host.data() + small_file("/etc/machine-id")), digest(boot_name()),
          digest(container_name()), process_id(), life_of(process_id()).start};
}

bool has_ended(const Process& process, std::int64_t last_seen) {
  const Process self = this_process();
  if (self.host == 0 || process.host != self.host || self.boot == 0 || process.boot == 0) {
    return false;
  }
  // A clone of this host has another boot too, but its files go on changing.
  if (process.boot != self.boot) return is_before_this_boot(last_seen);
  if (self.container == 0 || process.container != self.container) return false;
  if (process.id == 0 || process.id > std::uint64_t{std::numeric_limits<pid_t>::max()}) {
    return false;  // kill would take it for a group
  }
  // Another user's process answers EPERM.
  if (kill(static_cast<pid_t>(process.id), 0) < 0 && errno == ESRCH) return true;
  const Life life = life_of(process.id);
  return life.is_over || (life.start != 0 && process.start != 0 && life.start != process.start);
}
#endif

bool is_in_another_container(const Process& process) {
  const Process self = this_process();
  return self.boot != 0 && process.boot == self.boot &&
         (process.host != self.host || process.container != self.container);
}

std::string tag_of(const Process& process) {
  return std::to_string(process.host) + "-" + std::to_string(process.boot) + "-" +
         std::to_string(process.container) + "-" + std::to_string(process.id) + "-" +
         std::to_string(process.start);
}

std::optional<Process> process_tagged(std::string_view tag) {
  Process process;
  const char* at = tag.data();
  const char* end = at + tag.size();
  for (std::uint64_t* number :
       {&process.host, &process.boot, &process.container, &process.id, &process.start}) {
    at = std::from_chars(at, end, *number).ptr;
    if (at != end) ++at;
  }
  return tag_of(process) == tag ? std::optional(process) : std::nullopt;
}

}  // namespace portackpt::io
