// Whole saves and loads on a disk that stops, loses power or is slow.
#include <algorithm>

#include "tests/checkpoint/blobs.hpp"

namespace portackpt::tests {
namespace {

// As portackpt.Writer does it: the data first, and the head last.
void save_as_it_comes(FakeDisk& disk, const Blobs& blobs, const io::Progress& last_chance = {}) {
  checkpoint::Writer writer = writer_on(disk, 4096);
  std::vector<checkpoint::Child> children;
  for (const std::string& blob : blobs) {
    children.push_back(add_blob(writer, blob));
    writer.write({blob}, {});
  }
  writer.set_root(children, {});
  writer.commit(last_chance);
}

// The machine stops at each call in turn, so that nothing gets to clean up.
void cut_power_at_each_call(const Blobs& blobs, std::size_t largest_transfer,
                            const std::function<void(FakeDisk&)>& save) {
  const Blobs old = make_blobs({100});
  for (const bool names_survive : {false, true}) {
    bool has_returned = false;
    for (std::size_t call = 1; !has_returned; ++call) {
      FakeDisk disk;
      save_blobs(disk, old);
      disk.calls.clear();
      disk.direct = disk.stays_down = true;
      disk.largest_transfer = largest_transfer;
      disk.failing_call = call;
      has_returned = outcome([&] { save(disk); }) == "ok";
      const bool renamed = has_returned || disk.calls[call - 1] == "sync_directory";
      disk.cut_power(names_survive);
      disk.stays_down = false;
      disk.failing_call = 0;
      CHECK(load_blobs(disk) == (has_returned || (renamed && names_survive) ? blobs : old));
    }
  }
}

std::ptrdiff_t reads_of(FakeDisk& disk, const std::vector<checkpoint::ReadRequest>& requests) {
  const checkpoint::Reader reader(disk.open(kPath));
  disk.calls.clear();
  CHECK(reader.read(requests, {}).empty());
  return std::count(disk.calls.begin(), disk.calls.end(), "read");
}

}  // namespace

TEST(a_power_cut_at_any_call_leaves_the_old_file_or_the_new_and_after_the_last_the_new) {
  const Blobs small = make_blobs({5000, 3000});
  cut_power_at_each_call(small, 700, [&](FakeDisk& disk) { save_blobs(disk, small); });
  cut_power_at_each_call(small, 700, [&](FakeDisk& disk) { save_as_it_comes(disk, small); });
  const Blobs large = make_blobs({(2 << 20) + 5, 3000});  // written directly, by several threads
  cut_power_at_each_call(large, 1 << 20, [&](FakeDisk& disk) { save_blobs(disk, large, 4096); });
}

TEST(a_save_can_be_called_off_after_its_sync) {
  FakeDisk disk;
  disk.put(kPath, "old");
  const auto call_off = [&](std::uint64_t /*bytes*/) {
    CHECK(disk.calls.back() == "sync");
    throw std::runtime_error("called off");
  };
  CHECK_FAILS("other", "called off", save_as_it_comes(disk, make_blobs({100}), call_off));
  CHECK(disk.file_count() == 1 && disk.bytes(kPath) == "old");
}

TEST(a_slow_source_gets_the_requests_that_it_asks_for_and_reads_across_gaps) {
  FakeDisk disk;
  save_blobs(disk, make_blobs({4 << 20}), 4096);
  disk.cached = false;
  const std::vector<checkpoint::ReadRequest> all{{0, 0, 4 << 20, nullptr}};
  const std::vector<checkpoint::ReadRequest> apart{{0, 0, 9, nullptr}, {0, 300'000, 9, nullptr}};
  CHECK(reads_of(disk, all) == 4 && reads_of(disk, apart) == 2);
  disk.hints = {16 << 20, 2};
  CHECK(reads_of(disk, all) == 1 && reads_of(disk, apart) == 1);
  disk.hints = {1, 1000};
  CHECK(reads_of(disk, all) == 64);
}

}  // namespace portackpt::tests
