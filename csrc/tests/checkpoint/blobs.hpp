// Checkpoints of byte strings on a FakeDisk. Blob n is node n, and is linked as "n".
#pragma once

#include "checkpoint/reader.hpp"
#include "checkpoint/writer.hpp"
#include "io/atomic_file.hpp"
#include "tests/check.hpp"
#include "tests/fake_disk.hpp"

namespace portackpt::tests {

using Blobs = std::vector<std::string>;

inline constexpr const char* kPath = "/d/run.h5";

inline Blobs make_blobs(const std::vector<std::size_t>& sizes) {
  Blobs blobs;
  for (const std::size_t size : sizes) blobs.push_back(noise(size, blobs.size() + 1));
  return blobs;
}

inline checkpoint::Writer writer_on(FakeDisk& disk, std::uint64_t block_size = 64) {
  return {io::replace_atomically(disk, kPath), {true, block_size}};
}

inline checkpoint::Child add_blob(checkpoint::Writer& writer, const std::string& blob) {
  const auto id = writer.add_dataset(checkpoint::make_dataset(DType::uint8, {blob.size()}), {});
  return {std::to_string(id), id};
}

inline void save_blobs(FakeDisk& disk, const Blobs& blobs, std::uint64_t block_size = 64) {
  checkpoint::Writer writer = writer_on(disk, block_size);
  std::vector<checkpoint::Child> children;
  for (const std::string& blob : blobs) children.push_back(add_blob(writer, blob));
  writer.set_root(children, {});
  writer.write({blobs.begin(), blobs.end()}, {});
  writer.commit();
}

inline Blobs load_blobs(FakeDisk& disk) {
  const checkpoint::Reader reader(disk.open(kPath));
  Blobs blobs(reader.tree().root().children.size() - 1);  // all but the checksums
  std::vector<checkpoint::ReadRequest> requests;
  for (checkpoint::NodeId id = 0; id < blobs.size(); ++id) {
    blobs[id].resize(reader.dataset(id).size);
    requests.push_back({id, 0, blobs[id].size(), blobs[id].data()});
  }
  checkpoint::ReadOptions options;
  options.keep_cached = false;  // or the way that is taken would depend on this machine's memory
  if (!reader.read(requests, options).empty())
    checkpoint::throw_damaged("a blob fails its checksum");
  return blobs;
}

}  // namespace portackpt::tests
