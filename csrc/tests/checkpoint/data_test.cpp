#include <algorithm>

#include "tests/checkpoint/blobs.hpp"

namespace portackpt::tests {
namespace {

const std::vector<std::size_t> kAwkwardSizes{1, 63, 64, 0, 65, 4095, 4097, 300'000, 2};

bool saw(const FakeDisk& disk, const char* call) {
  return std::count(disk.calls.begin(), disk.calls.end(), call) > 0;
}

}  // namespace

TEST(bytes_come_back_at_every_block_size) {
  const Blobs blobs = make_blobs(kAwkwardSizes);
  for (const std::uint64_t block_size : {64, 4096, 256 << 10, 16 << 20}) {
    FakeDisk disk;
    save_blobs(disk, blobs, block_size);
    CHECK(load_blobs(disk) == blobs);
  }
}

TEST(the_table_holds_the_crc_of_each_block) {
  const Blobs blobs = make_blobs({130, 64});
  FakeDisk disk;
  save_blobs(disk, blobs);
  const std::vector<std::uint32_t> expected{io::crc32c(blobs[0].substr(0, 64)),
                                            io::crc32c(blobs[0].substr(64, 64)),
                                            io::crc32c(blobs[0].substr(128)), io::crc32c(blobs[1])};
  const checkpoint::Reader reader(disk.open(kPath));
  CHECK(reader.inline_bytes(reader.dataset(2)) ==
        std::string_view(reinterpret_cast<const char*>(expected.data()), 16));
  CHECK(reader.dataset(0).offset == 64 && reader.dataset(1).offset == 256);
}

TEST(short_reads_and_writes_change_nothing) {
  const Blobs blobs = make_blobs(kAwkwardSizes);
  FakeDisk plain;
  save_blobs(plain, blobs);
  FakeDisk slow;
  slow.largest_transfer = 37;
  save_blobs(slow, blobs);
  CHECK(slow.bytes(kPath) == plain.bytes(kPath) && load_blobs(slow) == blobs);
}

TEST(every_way_to_the_disk_gives_the_same_bytes) {
  const Blobs blobs = make_blobs({5, (9 << 20) + 3, 70'000, 1 << 20, 11});
  FakeDisk stream;
  stream.concurrent = false;
  save_blobs(stream, blobs, 256 << 10);
  CHECK(stream.written_in_order && load_blobs(stream) == blobs);
  for (const bool direct : {false, true}) {
    FakeDisk disk;
    disk.direct = direct;
    disk.cached = false;
    save_blobs(disk, blobs, 256 << 10);
    CHECK(disk.bytes(kPath) == stream.bytes(kPath) && load_blobs(disk) == blobs);
    CHECK(saw(disk, "write_direct") == direct && saw(disk, "read_direct") == direct);
  }
}

TEST(data_may_come_in_any_pieces_and_before_the_root) {
  const Blobs blobs = make_blobs(kAwkwardSizes);
  FakeDisk at_once;
  save_blobs(at_once, blobs);
  for (const std::size_t piece : {61, 4096, 100'001}) {
    FakeDisk disk;
    checkpoint::Writer writer = writer_on(disk);
    std::vector<checkpoint::Child> children;
    for (const std::string& blob : blobs) {
      children.push_back(add_blob(writer, blob));
      for (std::size_t at = 0; at < blob.size(); at += piece) {
        writer.write({std::string_view(blob).substr(at, piece)}, {});
      }
    }
    writer.set_root(children, {});
    writer.commit();
    CHECK(disk.bytes(kPath) == at_once.bytes(kPath));
  }
}

TEST(every_slice_reads_and_checks_only_its_own_blocks) {
  const Blobs blobs = make_blobs({200});
  FakeDisk disk;
  save_blobs(disk, blobs);
  disk.bytes(kPath)[64 + 100] ^= 1;  // in the second block
  const checkpoint::Reader reader(disk.open(kPath));
  for (std::uint64_t start = 0; start < 200; ++start) {
    for (std::uint64_t stop = start + 1; stop <= 200; stop += 7) {
      std::string slice(stop - start, '\0');
      disk.bytes_read = 0;
      const auto damaged = reader.read({{0, start, slice.size(), slice.data()}}, {});
      CHECK(damaged.empty() == (stop <= 64 || start >= 128));
      CHECK(!damaged.empty() || slice == blobs[0].substr(start, slice.size()));
      CHECK(disk.bytes_read <= io::round_up(stop, 64) - io::round_down(start, 64));
    }
  }
}

TEST(overlapping_requests_each_get_their_bytes) {
  const Blobs blobs = make_blobs({1000});
  FakeDisk disk;
  save_blobs(disk, blobs);
  const checkpoint::Reader reader(disk.open(kPath));
  std::string all(1000, '\0');
  std::string part(300, '\0');
  CHECK(reader.read({{0, 70, 300, part.data()}, {0, 0, 1000, all.data()}}, {}).empty());
  CHECK(all == blobs[0] && part == blobs[0].substr(70, 300));
  CHECK_FAILS("logic", "past the end", (void)reader.read({{0, 701, 300, part.data()}}, {}));
  CHECK_FAILS("logic", "past the end", (void)reader.read({{0, 1, ~0ULL, part.data()}}, {}));
}

TEST(a_comparison_finds_what_differs_or_is_damaged_and_writes_nothing) {
  const Blobs blobs = make_blobs({1, 200, 300'000, (3 << 20) + 5});
  for (const bool cached : {false, true}) {
    FakeDisk disk;
    disk.cached = cached;
    save_blobs(disk, blobs, 4096);
    const checkpoint::Reader reader(disk.open(kPath));
    const auto differing = [&](const Blobs& given) {
      Blobs memory = given;
      std::vector<checkpoint::ReadRequest> requests;
      for (checkpoint::NodeId id = 0; id < memory.size(); ++id) {
        requests.push_back({id, 0, memory[id].size(), memory[id].data()});
      }
      checkpoint::ReadOptions options;
      options.keep_cached = false;
      options.compares = true;
      const auto found = reader.read(requests, options);
      CHECK(memory == given);
      return found;
    };
    CHECK(differing(blobs).empty());
    for (checkpoint::NodeId id = 0; id < blobs.size(); ++id) {
      for (const std::size_t at : {std::size_t{0}, blobs[id].size() / 2, blobs[id].size() - 1}) {
        Blobs changed = blobs;
        changed[id][at] ^= 1;
        CHECK(differing(changed) == std::vector{id});
        disk.bytes(kPath)[reader.dataset(id).offset + at] ^= 1;  // equal, but damaged
        CHECK(differing(changed) == std::vector{id});
        disk.bytes(kPath)[reader.dataset(id).offset + at] ^= 1;
      }
    }
  }
}

TEST(the_writer_refuses_too_many_or_too_few_bytes) {
  FakeDisk disk;
  checkpoint::Writer writer = writer_on(disk);
  writer.set_root({add_blob(writer, "abc")}, {});
  writer.write({"ab"}, {});
  CHECK_FAILS("logic", "not complete", writer.commit());
  CHECK_FAILS("argument", "more bytes", writer.write({"cd"}, {}));
  CHECK_FAILS("argument", "block size", writer_on(disk, 100));
}

TEST(whichever_call_of_a_save_fails_the_path_holds_the_old_or_the_new_file) {
  const Blobs blobs = make_blobs({5000, 3000});
  FakeDisk sound;
  sound.largest_transfer = 1000;
  save_blobs(sound, blobs);
  for (std::size_t call = 1; call <= sound.calls.size(); ++call) {
    for (const bool names_survive : {false, true}) {
      FakeDisk disk;
      disk.largest_transfer = 1000;
      disk.put(kPath, "old");
      disk.failing_call = call;
      CHECK_FAILS("errno " + std::to_string(EIO), "", save_blobs(disk, blobs));
      const bool renamed = sound.calls[call - 1] == "sync_directory";
      CHECK(disk.file_count() == 1 && disk.bytes(kPath) == (renamed ? sound.bytes(kPath) : "old"));
      disk.cut_power(names_survive);
      CHECK(disk.bytes(kPath) == (renamed && names_survive ? sound.bytes(kPath) : "old"));
    }
  }
}

TEST(whichever_call_of_a_load_fails_the_error_reaches_the_caller) {
  FakeDisk disk;
  save_blobs(disk, make_blobs({5000, 3000}));
  disk.largest_transfer = 1000;
  disk.calls.clear();
  load_blobs(disk);
  for (disk.failing_call = disk.calls.size(); disk.failing_call > 0; --disk.failing_call) {
    disk.calls.clear();
    CHECK_FAILS("errno " + std::to_string(EIO), "", load_blobs(disk));
  }
}

}  // namespace portackpt::tests
