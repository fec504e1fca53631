#include "resolve/delta.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/children.hpp"
#include "checkpoint/chunks.hpp"
#include "codec/changes.hpp"
#include "resolve/messages.hpp"

namespace portackpt::resolve {
namespace {

using codec::kSegmentElements;

constexpr std::uint64_t kBatchSize = 16 << 20;

}  // namespace

Delta::Delta(const checkpoint::Reader& file, NodeId group, const checkpoint::Dataset& tensor,
             const std::string& path)
    : file_(file), size_(tensor.size), item_size_(tensor.item_size) {
  const auto demand = [&](bool holds, const char* otherwise) {
    if (!holds) throw_invalid("the file", "the delta for " + path + " " + otherwise);
  };
  // If deltas shared their values, a small file could stand for any amount of data.
  const auto part = [&](std::string_view name, DType dtype, std::size_t rank) {
    const checkpoint::Tree& tree = file.tree();
    const checkpoint::Child* child = checkpoint::find_child(tree[group], name);
    const NodeId id = child != nullptr ? child->node : group;
    const auto& dataset = tree[id].dataset;
    demand(dataset && dataset->dtype == dtype && dataset->shape.size() == rank &&
               tree.links_to(id) == 1,
           "lacks a table, positions or values of its own");
    return id;
  };
  table_ = part(".segments", DType::uint64, 2);
  positions_ = part(".positions", DType::uint8, 1);
  values_ = part(".values", tensor.dtype, 1);
  const checkpoint::Dataset& table = file.dataset(table_);
  demand(table.is_inline && table.shape[1] == 3, "has a table of another form");
  const std::uint64_t segments = checkpoint::block_count(size_ / item_size_, kSegmentElements);
  for (hdf5::Cursor cursor(file.inline_bytes(table)); !cursor.done();) {
    const Row row = cursor.get<Row>();
    const Row& last = rows_.back();
    demand(row.segment < segments && (rows_.size() == 1 || last.segment < row.segment) &&
               row.positions - last.positions <= kSegmentElements * codec::kLongestToken &&
               row.values - last.values <= kSegmentElements * item_size_,
           "has segments that are out of order or too large");
    rows_.push_back(row);
  }
  demand(rows_.back().positions == file.dataset(positions_).size &&
             rows_.back().values == changed_bytes(),
         "has a table that does not cover its changes");
}

std::uint64_t Delta::stored_size() const {
  std::uint64_t size = 0;
  for (const NodeId part : parts()) size += checkpoint::stored_size(file_.dataset(part));
  return size;
}

// The changes of as many segments as fit in a buffer.
class Delta::Batch {
 public:
  explicit Batch(const checkpoint::ReadOptions& options) : options_(options) {}

  void add(const Read& read, const Row* row) {
    const std::uint64_t size = row->positions - row[-1].positions + row->values - row[-1].values;
    if (size_ + size > kBatchSize) flush();
    size_ += size;
    segments_.push_back({&read, row});
  }

  std::vector<NodeId> finish() {
    flush();
    return std::move(damaged_);
  }

 private:
  struct Segment {
    const Read* read;
    const Row* row;
    std::string_view positions = {};
    std::string_view values = {};
    bool is_sound = false;
  };

  void flush() {
    if (segments_.empty()) return;
    std::vector<checkpoint::ReadRequest> requests;
    char* next = buffer_.get(0, size_ > kBatchSize / 8 ? kBatchSize : size_ + 1);
    // Ranges that follow each other are joined, or the block between them would be read twice.
    const auto request = [&](NodeId node, std::uint64_t begin, std::uint64_t end) {
      if (requests.empty() || requests.back().node != node ||
          requests.back().start + requests.back().size != begin) {
        requests.push_back({node, begin, 0, next});
      }
      requests.back().size += end - begin;
      return std::string_view(std::exchange(next, next + (end - begin)), end - begin);
    };
    for (auto& [read, row, positions, values, is_sound] : segments_) {
      positions = request(read->delta->positions_, row[-1].positions, row->positions);
    }
    for (auto& [read, row, positions, values, is_sound] : segments_) {
      values = request(read->delta->values_, row[-1].values, row->values);
    }
    std::vector<NodeId> failed = segments_.front().read->delta->file_.read(requests, options_);
    std::sort(failed.begin(), failed.end());
    const auto apply_one = [&](std::size_t index, std::size_t /*worker*/) {
      segments_[index].is_sound = apply(segments_[index], failed);
      return 0;
    };
    const std::size_t workers = std::min<std::size_t>(io::usable_cores(), 1 + (size_ >> 17));
    io::run_parallel(segments_.size(), workers, apply_one, {});
    for (const Segment& each : segments_) {
      if (!each.is_sound) damaged_.push_back(each.read->request.node);
    }
    segments_.clear();
    size_ = 0;
  }

  static bool apply(const Segment& segment, const std::vector<NodeId>& failed) {
    const auto& [delta, request] = *segment.read;
    for (const NodeId part : {delta->positions_, delta->values_}) {
      if (std::binary_search(failed.begin(), failed.end(), part)) return false;
    }
    const std::uint64_t most = kSegmentElements * delta->item_size_;
    const std::uint64_t start = segment.row->segment * most;
    const std::uint64_t begin = std::max(start, request.start);
    char* memory = request.memory != nullptr ? request.memory + (begin - request.start) : nullptr;
    return codec::apply_changes(segment.positions, segment.values, delta->item_size_,
                                std::min(most, delta->size_ - start),
                                {begin - start, request.start + request.size - start, memory});
  }

  const checkpoint::ReadOptions& options_;
  std::vector<Segment> segments_;
  std::uint64_t size_ = 0;
  io::WorkerBuffers buffer_{1};
  std::vector<NodeId> damaged_;
};

std::vector<NodeId> Delta::apply(const std::vector<Read>& reads,
                                 const checkpoint::ReadOptions& options) {
  Batch batch(options);
  for (const Read& read : reads) {
    const auto& [delta, request] = read;
    if (request.size == 0 || (request.memory == nullptr && !options.verify)) continue;
    const std::uint64_t segment_size = kSegmentElements * delta->item_size_;
    const Row* const end = delta->rows_.data() + delta->rows_.size();
    const Row* row = std::partition_point(delta->rows_.data() + 1, end, [&](const Row& each) {
      return each.segment < read.request.start / segment_size;
    });
    for (; row < end && row->segment * segment_size < request.start + request.size; ++row) {
      batch.add(read, row);
    }
  }
  return batch.finish();
}

}  // namespace portackpt::resolve
