#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/compressor.hpp"
#include "checkpoint/envelope.hpp"
#include "checkpoint/tree.hpp"
#include "checkpoint/write_data.hpp"
#include "io/file.hpp"
#include "io/process.hpp"

namespace portackpt::checkpoint {

struct WriteOptions {
  bool durable = true;
  std::uint64_t block_size = kDefaultBlockSize;
  bool compress = false;
};

// Nodes are added children first; the datasets' bytes follow in the same order, through write().
// The file is written front to back if its size is known before the first write: that takes the
// root, and with compression a rehearsal. Otherwise the sink must be able to go back to the start.
// After an exception the writer is only fit to be dropped.
class Writer {
 public:
  Writer(std::unique_ptr<io::Sink> sink, const WriteOptions& options);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  NodeId add_inline(Dataset dataset, hdf5::Attributes attributes, std::string_view bytes);
  NodeId add_dataset(Dataset dataset, hdf5::Attributes attributes);
  NodeId add_group(std::vector<Child> children, hdf5::Attributes attributes);
  void set_root(std::vector<Child> children, hdf5::Attributes attributes);

  // The next bytes of the datasets. A piece may end anywhere and may span several of them.
  void write(const std::vector<std::string_view>& pieces, const io::Progress& progress);

  // After set_root and before any write. If it returns true, the sink wants the file front to back
  // and compression hides its size. Then all bytes are given twice: before end_rehearsal and after.
  bool begin_rehearsal();
  void end_rehearsal();

  // Nothing is visible at the destination before this. `last_chance` is called once all the slow
  // work is done, and may throw to keep the old file.
  void commit(const io::Progress& last_chance = {});

 private:
  // All that a rehearsal has to start anew from.
  struct Contents {
    DataLayout layout;
    Tree tree = {};
    std::unordered_map<std::string, NodeId> orders = {};
    std::string metadata = {};
    std::uint64_t checksums_offset = 0;
    std::deque<NodeId> awaited = {};  // the datasets whose bytes write() has yet to be given
    std::uint64_t given = 0;          // of the first of them
    std::optional<Node> root = {};
    std::optional<Envelope> envelope = {};
  };

  NodeId add(Node node);
  void add_root();
  void start_compressing();
  void append(const std::vector<WriteExtent>& extents, const io::Progress& progress);
  DataWriter& data();  // the only way to the sink, and closed to a forked child

  std::unique_ptr<io::Sink> sink_;
  WriteOptions options_;
  std::uint64_t owner_ = io::process_id();
  Contents file_;
  std::optional<Contents> before_rehearsal_;
  std::optional<Envelope> head_;  // if it is known before the data
  std::optional<Compressor> compressor_;
  std::unique_ptr<DataWriter> data_;
};

}  // namespace portackpt::checkpoint
