// Reads from one file: straight into place for runs of bytes, and through a buffer for boxes.
#pragma once

#include <functional>
#include <vector>

#include "checkpoint/reader.hpp"
#include "resolve/boxes.hpp"

namespace portackpt::resolve {

constexpr std::uint64_t kTransferBufferSize = 8 << 20;

// Gathers reads, and makes as few calls of them as its buffer allows.
class Transfer {
 public:
  // Returns the datasets that are damaged.
  using Read =
      std::function<std::vector<checkpoint::NodeId>(const std::vector<checkpoint::ReadRequest>&)>;

  // Transfers that run one after another may share a `buffer`. It is for one worker.
  Transfer(Read read, std::uint64_t block_size, io::WorkerBuffers& buffer,
           std::uint64_t buffer_size = kTransferBufferSize)
      : read_(std::move(read)),
        block_size_(block_size),
        buffer_(buffer),
        buffer_size_(buffer_size) {}

  void add(const checkpoint::ReadRequest& request) { requests_.push_back(request); }
  // `copy` is in bytes, and its target is `memory`. With null memory the bytes are only verified.
  void add(checkpoint::NodeId dataset, const Overlap& copy, char* memory);
  // Reads what is left, and returns the datasets that failed their checksums.
  std::vector<checkpoint::NodeId> finish();

 private:
  struct Staged {
    std::size_t request;
    char* target;
    std::vector<Axis> axes;
  };
  void add_box(checkpoint::NodeId dataset, std::uint64_t start, char* target, const Axis* outer,
               const Axis* last);
  void add_run(checkpoint::NodeId dataset, std::uint64_t start, std::uint64_t size, char* target);
  void flush();

  Read read_;
  std::uint64_t block_size_;
  io::WorkerBuffers& buffer_;
  std::uint64_t buffer_size_;
  std::uint64_t buffer_used_ = 0;
  std::vector<checkpoint::ReadRequest> requests_;
  std::vector<Staged> staged_;
  std::vector<checkpoint::NodeId> failed_;
};

}  // namespace portackpt::resolve
