#include "io/atomic_file.hpp"

#include "tests/check.hpp"
#include "tests/fake_disk.hpp"
#include "tests/scratch.hpp"

namespace portackpt::tests {
namespace {

namespace fs = std::filesystem;

void replace(io::FileSystem& file_system, const std::string& path, std::string_view bytes) {
  const auto sink = io::replace_atomically(file_system, path);
  io::write_all(*sink, 0, bytes);
  sink->sync();
  sink->close();
}

std::string errno_kind(int number) { return "errno " + std::to_string(number); }

}  // namespace

TEST(the_file_is_synced_before_it_is_renamed_and_the_folder_after) {
  FakeDisk disk;
  replace(disk, "/d/f", "new");
  const std::vector<std::string> last(disk.calls.end() - 4, disk.calls.end());
  CHECK(last == std::vector<std::string>{"sync", "close", "rename", "sync_directory"});
  disk.cut_power(false);
  CHECK(disk.bytes("/d/f") == "new");
}

TEST(a_sink_that_takes_nothing_is_an_error_and_no_endless_loop) {
  FakeDisk disk;
  disk.largest_transfer = 0;
  CHECK_FAILS(errno_kind(EIO), "takes no more bytes", replace(disk, "/d/f", "new"));
  CHECK(disk.file_count() == 0);
}

TEST(nothing_shows_before_close_and_a_dropped_sink_leaves_nothing) {
  const Scratch scratch;
  overwrite(scratch / "f", "old");
  auto sink = io::replace_atomically(io::native_file_system(), scratch / "f");
  io::write_all(*sink, 0, "new");
  CHECK(contents_of(scratch / "f") == "old");
  sink.reset();
  CHECK(contents_of(scratch / "f") == "old");
  CHECK(scratch.file_count() == 1);
}

TEST(names_with_spaces_and_other_scripts_work) {
  const Scratch scratch;
  fs::create_directory(fs::u8path(scratch / "données 模型"));
  const std::string path = scratch / "données 模型/весы 🙂.h5";
  replace(io::native_file_system(), path, "old");
  replace(io::native_file_system(), path, "new");
  CHECK(contents_of(path) == "new");
  const auto source = io::native_file_system().open(path);
  std::string bytes(5, '.');
  CHECK(source->size() == 3 && source->read_some(1, bytes.data(), 5) == 2 && bytes == "ew...");
  CHECK(source->read_some(3, bytes.data(), 5) == 0);
}

TEST(errors_name_the_path_that_was_given) {
  const Scratch scratch;
  io::FileSystem& native = io::native_file_system();
  CHECK_FAILS(errno_kind(ENOENT), "absent/f", replace(native, scratch / "absent/f", "new"));
  CHECK_FAILS(errno_kind(ENOENT), "absent.h5", native.open(scratch / "absent.h5"));
  fs::create_directory(fs::u8path(scratch / "folder"));
  CHECK_FAILS(errno_kind(EISDIR), "folder", replace(native, scratch / "folder", "new"));
  CHECK_FAILS(errno_kind(EISDIR), "folder", native.open(scratch / "folder"));
}

TEST(writing_to_a_mapping_leaves_the_file_alone) {
  const Scratch scratch;
  overwrite(scratch / "f", "old");
  const io::Memory mapping = io::native_file_system().open(scratch / "f")->map();
  *mapping = 'c';
  CHECK(std::string_view(mapping.get(), 3) == "cld" && contents_of(scratch / "f") == "old");
}

#ifdef _WIN32
TEST(a_file_that_a_reader_holds_is_kept_and_the_error_says_why) {
  const Scratch scratch;
  overwrite(scratch / "f", "old");
  auto source = io::native_file_system().open(scratch / "f");
  CHECK_FAILS(errno_kind(EBUSY), "/f: Windows will not replace a file that is open",
              replace(io::native_file_system(), scratch / "f", "new"));
  CHECK(contents_of(scratch / "f") == "old" && scratch.file_count() == 1);
  source.reset();
  replace(io::native_file_system(), scratch / "f", "new");
  CHECK(contents_of(scratch / "f") == "new");
}
#else
TEST(a_reader_keeps_the_old_file_when_it_is_replaced) {
  const Scratch scratch;
  overwrite(scratch / "f", "old");
  const io::Memory mapping = io::native_file_system().open(scratch / "f")->map();
  replace(io::native_file_system(), scratch / "f", "new");
  CHECK(std::string_view(mapping.get(), 3) == "old" && contents_of(scratch / "f") == "new");
}

TEST(replacing_follows_a_link_and_keeps_the_mode) {
  const Scratch scratch;
  const auto mode = static_cast<fs::perms>(0660);
  overwrite(scratch / "f", "old");
  fs::permissions(scratch / "f", mode);
  fs::create_symlink("f", scratch / "link");
  replace(io::native_file_system(), scratch / "link", "new");
  CHECK(fs::is_symlink(scratch / "link") && contents_of(scratch / "f") == "new");
  CHECK(fs::status(scratch / "f").permissions() == mode);
}
#endif

}  // namespace portackpt::tests
