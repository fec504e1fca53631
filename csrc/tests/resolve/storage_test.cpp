// Which files are opened for a base and for shards, and when.
#include <algorithm>
#include <portackpt/reader.hpp>
#include <thread>

#include "tests/resolve/directories.hpp"
#include "tests/scratch.hpp"

#ifndef _WIN32
#include <sys/stat.h>
#endif

namespace portackpt::tests {
namespace {

std::string vector_named(const std::string& name) {
  return contents_of(VECTORS "/incremental/" + name);
}

std::vector<resolve::Box> rows(std::uint64_t count) {
  std::vector<resolve::Box> chunks;
  for (std::uint64_t row = 0; row < count; ++row) chunks.push_back({{row, 0}, {1, 3}});
  return chunks;
}

auto opens(const FakeDisk& disk) {
  return std::count(disk.calls.begin(), disk.calls.end(), "open");
}

}  // namespace

TEST(a_box_opens_only_the_shards_that_it_spans_and_damage_names_its_shard) {
  FakeDisk disk;
  const std::string bytes = save_chunks(disk, {6, 3}, rows(6));
  const auto opened = resolve::open_local(disk, kDirectory);
  disk.remove(kDirectory + shard_name(0));
  disk.bytes(kDirectory + shard_name(4))[64] ^= 1;
  disk.calls.clear();
  const resolve::Box box{{2, 1}, {2, 2}};
  for (int again = 0; again < 2; ++again) {
    CHECK(read_box(*opened, box) == cut_out(bytes, {6, 3}, box) && opens(disk) == 2);
  }
  CHECK(read_box(*opened, {{3, 0}, {3, 3}}) == "damaged in the shard " + shard_name(4));
  CHECK_FAILS("corrupt", "lacks the shard " + shard_name(0), read_box(*opened, {{0, 0}, {1, 1}}));
  CHECK_FAILS("corrupt", "lacks the shard " + shard_name(0), opened->require_files());
}

TEST(shards_beyond_those_that_stay_open_are_opened_for_each_read) {
  FakeDisk disk;
  const std::uint64_t count = resolve::kMostOpenFiles + 2;
  const resolve::Box all = resolve::whole({count, 3});
  const std::string bytes = save_chunks(disk, all.size, rows(count));
  const auto opened = resolve::open_local(disk, kDirectory);
  CHECK(read_box(*opened, all) == bytes);
  disk.calls.clear();
  CHECK(read_box(*opened, all) == bytes && opens(disk) == 2);
  disk.bytes(kDirectory + shard_name(count - 1)).pop_back();
  CHECK_FAILS("corrupt", "changed while it was open", read_box(*opened, all));
}

TEST(threads_share_shards_that_none_has_opened_yet) {
  FakeDisk disk;
  const std::string bytes = save_chunks(disk, {20, 3}, rows(20));
  const auto opened = resolve::open_local(disk, kDirectory);
  std::vector<std::string> found(4);
  std::vector<std::thread> threads;
  for (std::string& each : found) {
    threads.emplace_back([&] { each = read_box(*opened, resolve::whole({20, 3})); });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(found == std::vector<std::string>(4, bytes));
}

TEST(a_disk_that_fails_is_never_taken_for_one_that_lacks_a_base_or_a_shard) {
  for (const std::string path : {"/run/valid.h5", kDirectory}) {
    std::string ended;
    for (std::size_t failing = 1; ended != "ok"; ++failing) {
      FakeDisk disk;
      save_chunks(disk, {2, 3}, rows(2));
      disk.put("/run/valid.h5", vector_named("valid.h5"));
      disk.put("/run/renamed.h5", vector_named("base.h5"));
      disk.calls.clear();
      disk.failing_call = failing;
      ended = outcome([&] {
        const auto opened = resolve::open_local(disk, path);
        opened->require_files();
        const auto node = opened->tree().root().children[0].node;
        CHECK(opened->read({{node, 0, 8, nullptr}}, {}).nodes.empty());
      });
      CHECK(ended == "ok" ? disk.calls.size() < failing
                          : ended.rfind("errno " + std::to_string(EIO), 0) == 0);
    }
  }
}

TEST(a_base_is_found_by_its_digest_beside_the_file_or_where_the_caller_says) {
  const Scratch scratch;
  const auto last = [](const Reader& reader) { return reader.view<float>("w")[19]; };
  const std::string file = scratch / "valid.h5";
  overwrite(file, vector_named("valid.h5"));
  CHECK_FAILS("corrupt", "base.h5 is missing; put the base back", Reader{file});
  CHECK_FAILS("corrupt", "none is missing", Reader(file, {true, scratch / "none"}));
  CHECK(last(Reader(file, {true, VECTORS "/incremental"})) == 19);
  CHECK(last(Reader(file, {true, VECTORS "/incremental/base.h5"})) == 19);
  overwrite(scratch / "base.h5", "text");
  CHECK_FAILS("corrupt", "base.h5 is damaged", Reader{file});
  std::string base = vector_named("base.h5");
  overwrite(scratch / "metrics.db", base);
  CHECK_FAILS("corrupt", "base.h5 is damaged", Reader{file});
  overwrite(scratch / "renamed.h5.old", base);
  CHECK(last(Reader(file)) == 19);
  base[64] ^= 1;
  overwrite(scratch / "base.h5", base);
  CHECK_FAILS("corrupt", "in the base ", Reader(file).verify());
  CHECK_FAILS("errno " + std::to_string(EISDIR), "pass a file in it", Reader(scratch / ""));
}

#ifndef _WIN32
TEST(a_link_has_its_base_beside_either_end_and_a_pipe_is_not_waited_for) {
  const Scratch scratch;
  std::filesystem::create_symlink(VECTORS "/incremental/valid.h5", scratch / "latest.h5");
  Reader(scratch / "latest.h5").verify();
  std::filesystem::create_directory(scratch / "moved");
  overwrite(scratch / "moved/valid.h5", vector_named("valid.h5"));
  CHECK(mkfifo((scratch / "moved/base.h5").c_str(), 0600) == 0);
  std::filesystem::create_symlink("moved/valid.h5", scratch / "best.h5");
  CHECK_FAILS("corrupt", "moved/base.h5 is missing", Reader(scratch / "best.h5"));
  overwrite(scratch / "base.h5", vector_named("base.h5"));
  Reader(scratch / "best.h5").verify();
}
#endif

#ifdef _WIN32
TEST(the_name_of_a_device_is_no_file_in_any_folder) {
  const Scratch scratch;
  for (const char* name : {"NUL", "CON", ".. "}) {
    CHECK(!io::native_file_system().file_size(scratch / name));
  }
}
#endif

TEST(only_bare_names_and_the_names_of_shards_are_accepted) {
  for (const char* name : {"", ".", "..", "a/b", "/a", "a\\b", "a?b", "a\n"}) {
    CHECK(!resolve::is_bare_name(name));
  }
  std::string longest;
  for (int count = 0; count < 255; ++count) longest += "\xC3\xA9";
  CHECK(resolve::is_bare_name(longest) && !resolve::is_bare_name(longest + "a"));
  const std::string sound = shard_name(1234567890);
  CHECK(resolve::is_shard_name(sound));
  for (const std::string& name : {"../" + sound, sound + "/..", sound + "\n", sound.substr(1),
                                  "shard-0" + sound.substr(6), "shard-" + sound.substr(16)}) {
    CHECK(!resolve::is_shard_name(name));
  }
}

}  // namespace portackpt::tests
