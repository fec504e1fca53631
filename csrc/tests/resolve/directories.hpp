// Sharded checkpoints on a FakeDisk, of one tensor of uint16 whose bytes are noise.
#pragma once

#include <random>

#include "resolve/local.hpp"
#include "tests/checkpoint/blobs.hpp"

namespace portackpt::tests {

inline constexpr const char* kDirectory = "/d/";

inline std::string shard_name(std::size_t rank) {
  return "shard-" + std::to_string(rank) + "-" + std::string(32, 'a') + ".h5";
}

// The bytes of a box, taken one element at a time.
inline std::string cut_out(const std::string& bytes, const hdf5::Shape& shape,
                           const resolve::Box& box) {
  std::string part;
  for (std::uint64_t n = 0; n < volume(box); ++n) {
    std::uint64_t element = 0;
    for (std::uint64_t i = shape.size(), rest = n, step = 1; i-- > 0; step *= shape[i]) {
      element += (box.start[i] + rest % box.size[i]) * step;
      rest /= box.size[i];
    }
    part += bytes.substr(2 * element, 2);
  }
  return part;
}

inline resolve::Box random_box(const hdf5::Shape& shape, std::minstd_rand& random) {
  resolve::Box box;
  for (const std::uint64_t extent : shape) {
    box.start.push_back(random() % 3 == 0 ? 0 : random() % extent);
    const std::uint64_t room = extent - box.start.back();
    box.size.push_back(random() % 3 == 0 ? room : 1 + random() % room);
  }
  return box;
}

inline std::vector<resolve::Box> random_chunks(const hdf5::Shape& shape, std::minstd_rand& random) {
  std::vector<resolve::Box> chunks{resolve::whole(shape)};
  for (unsigned cuts = shape.empty() ? 0 : random() % 10; cuts > 0; --cuts) {
    resolve::Box& box = chunks[random() % chunks.size()];
    const std::size_t i = random() % shape.size();
    if (box.size[i] == 1) continue;
    resolve::Box rest = box;
    box.size[i] = 1 + random() % (box.size[i] - 1);
    rest.start[i] += box.size[i];
    rest.size[i] -= box.size[i];
    chunks.push_back(rest);
  }
  return chunks;
}

inline std::vector<std::int64_t> corners_of(const std::vector<resolve::Box>& chunks) {
  std::vector<std::int64_t> corners;
  for (const resolve::Box& box : chunks) {
    corners.insert(corners.end(), box.start.begin(), box.start.end());
    corners.insert(corners.end(), box.size.begin(), box.size.end());
  }
  return corners;
}

// Each chunk gets a shard of its own. Returns the tensor's bytes.
inline std::string save_chunks(FakeDisk& disk, const hdf5::Shape& shape,
                               const std::vector<resolve::Box>& chunks) {
  using checkpoint::make_dataset;
  const std::string bytes = noise(2 * volume(resolve::whole(shape)));
  const auto writer_of = [&](const std::string& name) {
    return checkpoint::Writer(io::replace_atomically(disk, kDirectory + name), {true, 64});
  };
  std::string files;
  std::vector<std::uint32_t> numbers;
  for (const resolve::Box& box : chunks) {
    const std::string name = shard_name(numbers.size());
    checkpoint::Writer shard = writer_of(name);
    const auto id = shard.add_dataset(make_dataset(DType::uint16, box.size), {});
    shard.set_root({{resolve::chunk_name("w", box.start), id}}, {{"shard", name}});
    shard.write({cut_out(bytes, shape, box)}, {});
    shard.commit();
    files += (files.empty() ? "" : "\n") + name;
    numbers.push_back(numbers.size());
  }
  checkpoint::Writer index = writer_of("index.h5");
  const auto array = [&](DType dtype, hdf5::Shape extents, const auto& values) {
    const checkpoint::Dataset dataset = make_dataset(dtype, std::move(extents));
    return index.add_inline(dataset, {},
                            {reinterpret_cast<const char*>(values.data()), dataset.size});
  };
  const auto text = [&](const std::string& lines) {
    return index.add_inline(make_dataset(DType::string, {}, lines.size()), {{"type", "str"}},
                            lines);
  };
  const auto tensor = index.add_group(
      {{"boxes", array(DType::int64, {chunks.size(), 2, shape.size()}, corners_of(chunks))},
       {"shards", array(DType::uint32, {chunks.size()}, numbers)}},
      {{"type", "sharded"},
       {"dtype", "uint16"},
       {"shape", std::vector<std::int64_t>(shape.begin(), shape.end())}});
  const auto table =
      index.add_group({{"files", text(files)}, {"keys", text("w")}, {"paths", text("w")}}, {});
  index.set_root({{"w", tensor}, {".shards", table}}, {{"required_features", "shards"}});
  index.write({}, {});
  index.commit();
  return bytes;
}

// A box of the root's first child, or the place of the damage in it.
inline std::string read_box(const resolve::Checkpoint& opened, const resolve::Box& box) {
  std::string bytes(2 * volume(box), '?');
  const auto node = opened.tree().root().children[0].node;
  const resolve::Damage damage = opened.read({{node, 0, bytes.size(), bytes.data(), &box}}, {});
  return damage.nodes.empty() ? bytes : "damaged" + damage.where;
}

}  // namespace portackpt::tests
