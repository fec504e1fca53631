#include "io/machine.hpp"

#include <map>

#include "tests/check.hpp"
#include "tests/scratch.hpp"

namespace portackpt::tests {
namespace {

std::string root_with(const Scratch& scratch, const std::map<std::string, std::string>& files) {
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories(std::filesystem::u8path(scratch / name).parent_path());
    overwrite(scratch / name, text + "\n");
  }
  return scratch / "";
}

}  // namespace

TEST(the_tightest_cgroup_above_the_process_sets_its_limits) {
  const Scratch scratch;
  const std::string root = root_with(
      scratch, {{"proc/self/cgroup", "0::/pod/job"},
                {"proc/meminfo", "MemTotal: 99 kB\nMemAvailable:   50 kB"},
                {"sys/fs/cgroup/pod/cpu.max", "250000 100000"},
                {"sys/fs/cgroup/pod/job/cpu.max", "max 100000"},
                {"sys/fs/cgroup/pod/memory.max", "max"},
                {"sys/fs/cgroup/pod/job/memory.max", "9000"},
                {"sys/fs/cgroup/pod/job/memory.current", "5000"},
                {"sys/fs/cgroup/pod/job/memory.stat", "active_file 7\ninactive_file 1000"}});
  CHECK(io::cores_in_quota(root) == 3U);
  CHECK(io::available_memory(root) == 5000U);
}

TEST(a_containers_own_cgroup_of_version_1_is_mounted_as_the_top) {
  const Scratch scratch;
  const std::string root = root_with(
      scratch, {{"proc/self/cgroup", "5:cpuset:/\n4:cpu,cpuacct:/docker/a\n3:memory:/docker/a"},
                {"proc/meminfo", "MemAvailable: 50 kB"},
                {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000"},
                {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"},
                {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"}});
  CHECK(io::cores_in_quota(root) == 2U);
  CHECK(io::available_memory(root) == 51200U);
}

TEST(huge_pages_are_used_unless_they_are_turned_off) {
  const auto has_them = [](const std::string& modes) {
    const Scratch scratch;
    const std::string file = "sys/kernel/mm/transparent_hugepage/enabled";
    return io::has_huge_pages(root_with(scratch, {{file, modes}}));
  };
  CHECK(has_them("always [madvise] never\n") && has_them("[always] madvise never\n"));
  CHECK(!has_them("always madvise [never]\n") && !io::has_huge_pages("/no such folder"));
}

TEST(without_those_files_no_limit_is_known) {
  const Scratch scratch;
  CHECK(!io::cores_in_quota(scratch / ""));
  CHECK(!io::available_memory(scratch / ""));
}

}  // namespace portackpt::tests
