#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/envelope.hpp"
#include "checkpoint/tree.hpp"
#include "checkpoint/write_data.hpp"
#include "io/file.hpp"
#include "io/process.hpp"

namespace portackpt::checkpoint {

struct WriteOptions {
  bool durable = true;
  std::uint64_t block_size = kDefaultBlockSize;
};

// Nodes are added children first; the datasets' bytes follow in the same order, through write().
// If the root is set before the first write, the file is written front to back. Otherwise the sink
// must be able to go back to the start. After an exception the writer is only fit to be dropped.
class Writer {
 public:
  Writer(std::unique_ptr<io::Sink> sink, const WriteOptions& options);

  NodeId add_inline(Dataset dataset, hdf5::Attributes attributes, std::string_view bytes);
  NodeId add_dataset(Dataset dataset, hdf5::Attributes attributes);
  NodeId add_group(std::vector<Child> children, hdf5::Attributes attributes);
  void set_root(std::vector<Child> children, hdf5::Attributes attributes);

  // The next bytes of the datasets. A piece may end anywhere and may span several of them.
  void write(const std::vector<std::string_view>& pieces, const io::Progress& progress);

  // Nothing is visible at the destination before this. `last_chance` is called once all the slow
  // work is done, and may throw to keep the old file.
  void commit(const io::Progress& last_chance = {});

 private:
  NodeId add(Node node);
  DataWriter& data();  // the only way to the sink, and closed to a forked child

  std::unique_ptr<io::Sink> sink_;
  WriteOptions options_;
  std::uint64_t owner_ = io::process_id();
  Tree tree_;
  std::unordered_map<std::string, NodeId> orders_;
  std::string metadata_;
  std::uint64_t checksums_offset_ = 0;
  std::vector<std::uint32_t> checksums_;
  std::uint64_t data_end_ = kHeadSize;
  std::deque<WriteExtent> awaited_;  // the bytes that write() has yet to be given
  std::optional<Envelope> envelope_;
  std::unique_ptr<DataWriter> data_;
  bool head_is_blank_ = false;
};

}  // namespace portackpt::checkpoint
