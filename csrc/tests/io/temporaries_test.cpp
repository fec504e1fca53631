#include "io/temporaries.hpp"

#include <ctime>

#include "io/atomic_file.hpp"
#include "io/process.hpp"
#include "tests/check.hpp"
#include "tests/fake_disk.hpp"
#include "tests/scratch.hpp"

namespace portackpt::tests {
namespace {

constexpr std::int64_t kLongAgo = 1'000'000;
constexpr std::int64_t kNotYet = std::int64_t{1} << 40;

io::Process with(std::uint64_t io::Process::*field, std::uint64_t value,
                 io::Process process = io::this_process()) {
  process.*field = value;
  return process;
}

// No system gives out this id.
io::Process dead() { return with(&io::Process::id, 0x7ffffff0); }

}  // namespace

TEST(a_process_has_ended_if_its_id_is_free_or_is_now_anothers) {
  CHECK(!io::has_ended(io::this_process(), kLongAgo));
  CHECK(io::has_ended(dead(), kNotYet));
#ifndef __APPLE__
  CHECK(io::has_ended(with(&io::Process::start, io::this_process().start + 1), kNotYet));
#endif
  CHECK(!io::has_ended(with(&io::Process::start, 0), kLongAgo));
}

TEST(nothing_is_known_of_a_process_on_another_host) {
  CHECK(!io::has_ended(with(&io::Process::host, dead().host + 1, dead()), kLongAgo));
}

#ifdef __linux__
TEST(nothing_is_known_of_a_process_in_another_container_or_of_a_process_group) {
  CHECK(!io::has_ended(with(&io::Process::container, dead().container + 1, dead()), kLongAgo));
  CHECK(!io::has_ended(with(&io::Process::boot, 0, dead()), kLongAgo));
  CHECK(!io::has_ended(with(&io::Process::id, 0), kLongAgo));
  CHECK(!io::has_ended(with(&io::Process::id, 0x80000010), kLongAgo));
}

TEST(a_process_of_another_boot_has_ended_unless_it_was_seen_during_this_one) {
  const io::Process other = with(&io::Process::boot, io::this_process().boot + 1);
  CHECK(io::has_ended(other, kLongAgo) && !io::has_ended(other, std::time(nullptr)));
}
#endif

TEST(a_save_clears_what_dead_processes_left_and_nothing_else) {
  const Scratch scratch;
  const std::string tag = io::tag_of(dead());
  const std::vector<std::string> kept{".portackpt." + io::tag_of(io::this_process()) + ".99999.tmp",
                                      ".portackpt." + tag + "-1.0.tmp",
                                      ".portackpt." + tag + ".0.tmp.h5",
                                      ".portackpt." + tag + ".mine.tmp",
                                      "portackpt." + tag + ".0.tmp",
                                      ".portackpt.tmp"};
  for (const std::string& name : kept) overwrite(scratch / name, "kept");
  overwrite(scratch / (".portackpt." + tag + ".0.tmp"), "abandoned");
  io::replace_atomically(io::native_file_system(), scratch / "f")->close();
  for (const std::string& name : kept) CHECK(contents_of(scratch / name) == "kept");
  CHECK(scratch.file_count() == static_cast<std::ptrdiff_t>(kept.size()) + 1);
}

TEST(room_is_made_before_the_new_file_and_a_file_that_may_not_go_stops_nothing) {
  FakeDisk disk;
  disk.ended = {"gone"};
  disk.put("/d/.portackpt.gone.1.tmp", "");
  disk.put("/d/.portackpt.gone.2.tmp", "");
  disk.failing_call = 3;
  io::replace_atomically(disk, "/d/f")->close();
  CHECK(disk.calls[2] == "remove" && disk.calls[3] == "remove" && disk.calls[4] == "create");
  CHECK(disk.file_count() == 2);
}

TEST(a_large_folder_is_searched_at_first_and_then_now_and_then) {
  constexpr std::uint64_t kFiles = 10'000;
  constexpr std::uint64_t kSaves = 200;
  FakeDisk disk;
  disk.ended = {"gone"};
  for (std::uint64_t i = 1; i < kFiles; ++i) disk.put("/large/" + std::to_string(i), "");
  disk.put("/large/.portackpt.gone.1.tmp", "");
  io::replace_atomically(disk, "/large/f")->close();
  CHECK(disk.file_count() == kFiles);
  disk.put("/large/.portackpt.gone.2.tmp", "");
  disk.names_listed = 0;
  for (std::uint64_t i = 0; i < kSaves; ++i) io::replace_atomically(disk, "/large/f")->close();
  CHECK(disk.file_count() == kFiles && disk.names_listed <= kSaves * io::kNamesPerCall);
}

}  // namespace portackpt::tests
