// A tensor as its changes from a dataset of the base: spec/incremental.md, "A delta".
#pragma once

#include <vector>

#include "checkpoint/reader.hpp"

namespace portackpt::resolve {

using checkpoint::NodeId;

class Delta {
 public:
  // `tensor` is what the group stands for. Throws unless its children fit that.
  Delta(const checkpoint::Reader& file, NodeId group, const checkpoint::Dataset& tensor,
        const std::string& path);

  // The datasets that belong to it alone.
  std::vector<NodeId> parts() const { return {table_, positions_, values_}; }
  std::uint64_t changed_bytes() const { return file_.dataset(values_).size; }
  std::uint64_t stored_size() const;

  // Bytes of a tensor, for which `memory` holds those of the base. It may be null.
  struct Read {
    const Delta* delta;
    checkpoint::ReadRequest request;
  };
  // The deltas lie in one file. Returns the nodes of the requests whose changes are damaged.
  static std::vector<NodeId> apply(const std::vector<Read>& reads,
                                   const checkpoint::ReadOptions& options);

 private:
  class Batch;
  // A segment that has changes, and where they end, in bytes.
  struct Row {
    std::uint64_t segment;
    std::uint64_t positions;
    std::uint64_t values;
  };

  const checkpoint::Reader& file_;
  std::uint64_t size_;
  std::uint64_t item_size_;
  NodeId table_ = 0;
  NodeId positions_ = 0;
  NodeId values_ = 0;
  std::vector<Row> rows_{{0, 0, 0}};  // the first says where the changes of the second begin
};

}  // namespace portackpt::resolve
