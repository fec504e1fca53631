#include <algorithm>

#include "resolve/transfer.hpp"
#include "tests/resolve/directories.hpp"

namespace portackpt::tests {
namespace {

hdf5::Shape random_shape(std::minstd_rand& random) {
  hdf5::Shape shape(random() % 5);
  for (std::uint64_t& extent : shape) extent = 1 + random() % 6;
  return shape;
}

bool contains(const resolve::Box& box, const hdf5::Shape& shape, std::uint64_t element) {
  for (std::size_t i = shape.size(); i-- > 0; element /= shape[i]) {
    if (element % shape[i] - box.start[i] >= box.size[i]) return false;
  }
  return true;
}

// One file, with one dataset of uint16.
std::string save_whole(FakeDisk& disk, const hdf5::Shape& shape) {
  const std::string bytes = noise(2 * volume(resolve::whole(shape)));
  checkpoint::Writer writer = writer_on(disk);
  writer.set_root({{"w", writer.add_dataset(checkpoint::make_dataset(DType::uint16, shape), {})}},
                  {});
  writer.write({bytes}, {});
  writer.commit();
  return bytes;
}

}  // namespace

TEST(chunks_pass_exactly_when_they_hold_each_element_once) {
  std::minstd_rand random(1);
  int refused = 0;
  for (int round = 0; round < 500; ++round) {
    const hdf5::Shape shape = random_shape(random);
    std::vector<resolve::Box> chunks = random_chunks(shape, random);
    resolve::Box& moved = chunks[random() % chunks.size()];
    for (std::size_t i = 0; round % 2 == 0 && i < shape.size(); ++i) {
      moved.start[i] = random() % (shape[i] - moved.size[i] + 1);
    }
    if (round % 7 == 0) chunks.push_back(chunks.front());
    bool is_once = true;
    for (std::uint64_t element = 0; element < volume(resolve::whole(shape)); ++element) {
      const auto holds = [&](const resolve::Box& box) { return contains(box, shape, element); };
      is_once = is_once && std::count_if(chunks.begin(), chunks.end(), holds) == 1;
    }
    const auto ended = outcome([&] { resolve::Tiling(shape, chunks.size(), corners_of(chunks)); });
    CHECK(ended == (is_once ? "ok" : "other: its chunks overlap or leave a gap"));
    refused += is_once ? 0 : 1;
  }
  CHECK(refused > 100 && refused < 400);
}

TEST(any_bytes_of_any_box_are_read_from_chunks_of_any_cut_and_from_a_whole_tensor) {
  std::minstd_rand random(2);
  for (int round = 0; round < 120; ++round) {
    FakeDisk disk;
    const hdf5::Shape shape = random_shape(random);
    const bool is_cut = round % 4 != 0;
    const std::string bytes =
        is_cut ? save_chunks(disk, shape, random_chunks(shape, random)) : save_whole(disk, shape);
    const auto opened = resolve::open_local(disk, is_cut ? kDirectory : kPath);
    opened->require_files();
    const auto node = opened->tree().root().children[0].node;
    for (int read = 0; read < 10; ++read) {
      const resolve::Box box = read == 0 ? resolve::whole(shape) : random_box(shape, random);
      const std::string expected = cut_out(bytes, shape, box);
      CHECK(read_box(*opened, box) == expected);
      const std::size_t start = random() % (expected.size() + 1);
      std::vector<char> part(random() % (expected.size() - start + 1));
      const resolve::Box* given = read == 0 ? nullptr : &box;
      CHECK(opened->read({{node, start, part.size(), part.data(), given}}, {}).nodes.empty());
      CHECK(std::string(part.begin(), part.end()) == expected.substr(start, part.size()));
    }
  }
}

TEST(a_box_that_is_larger_than_the_buffer_passes_through_it_in_parts) {
  std::minstd_rand random(3);
  FakeDisk disk;
  const hdf5::Shape shape{7, 9, 11};
  const std::string bytes = save_whole(disk, shape);
  const checkpoint::Reader file(disk.open(kPath));
  const checkpoint::ReadOptions options;
  for (const std::uint64_t buffer_size : {1, 50, 500}) {
    for (int round = 0; round < 30; ++round) {
      resolve::Box box = random_box(shape, random);
      const std::string expected = cut_out(bytes, shape, box);
      box.start.push_back(0);
      box.size.push_back(2);
      std::vector<char> part(expected.size());
      io::WorkerBuffers buffer(1);
      const auto read = [&](const auto& requests) { return file.read(requests, options); };
      resolve::Transfer transfer(read, file.block_size(), buffer, buffer_size);
      transfer.add(0, overlap(resolve::whole({7, 9, 11, 2}), box), part.data());
      CHECK(transfer.finish().empty() && std::string(part.begin(), part.end()) == expected);
    }
  }
}

TEST(a_column_is_read_without_the_blocks_between_its_rows) {
  FakeDisk disk;
  const hdf5::Shape shape{4, 32'000};
  const std::string bytes = save_whole(disk, shape);
  const auto opened = resolve::open_local(disk, kPath);
  const resolve::Box column{{0, 64}, {4, 32}};
  disk.bytes(kPath)[opened->file().dataset(0).offset + 2 * 96] ^= 1;
  disk.bytes_read = 0;
  CHECK(read_box(*opened, column) == cut_out(bytes, shape, column) && disk.bytes_read == 4 * 64);
  CHECK(read_box(*opened, {{0, 64}, {4, 33}}) == "damaged");
}

TEST(a_box_or_a_range_that_reaches_outside_is_refused) {
  FakeDisk disk;
  save_chunks(disk, {4, 3}, {resolve::whole({4, 3})});
  const auto opened = resolve::open_local(disk, kDirectory);
  const auto verify = [&](const resolve::Box& box, std::uint64_t start, std::uint64_t size) {
    return opened->read({{opened->tree().root().children[0].node, start, size, nullptr, &box}}, {});
  };
  constexpr std::uint64_t kLargest = ~std::uint64_t{0};
  for (const resolve::Box& box : {resolve::Box{{3, 0}, {2, 3}}, resolve::Box{{kLargest, 0}, {2, 3}},
                                  resolve::Box{{0}, {4}}}) {
    CHECK_FAILS("logic", "outside", verify(box, 0, 0));
  }
  CHECK_FAILS("logic", "past the end", verify({{0, 0}, {1, 1}}, 1, 2));
  CHECK_FAILS("logic", "past the end", verify({{0, 0}, {1, 1}}, 1, kLargest));
  CHECK(verify({{4, 0}, {0, 3}}, 0, 0).nodes.empty());
}

}  // namespace portackpt::tests
