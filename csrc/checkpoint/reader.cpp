#include "checkpoint/reader.hpp"

#include <cstring>
#include <portackpt/error.hpp>
#include <stdexcept>

#include "checkpoint/bfloat16.hpp"
#include "checkpoint/children.hpp"
#include "checkpoint/metadata.hpp"

namespace portackpt::checkpoint {
namespace {

using hdf5::require;

Tree read_tree(StoredMetadata& metadata, const Envelope& envelope, const Features& known) {
  Tree tree;
  try {
    tree = read_headers(metadata, envelope);
  } catch (const std::runtime_error&) {
    // A feature that we lack may be what made a node unreadable, and is then the better report.
    check_features(features_of(read_root_attributes(metadata, envelope)), known);
    throw;
  }
  check_features(features_of(tree.root().attributes), known);
  return tree;
}

// Telling damage from a faulty writer would take reading all the rest, and damage is likelier.
Tree read_unverified_tree(StoredMetadata& metadata, const Envelope& envelope,
                          const Features& known) {
  try {
    return read_tree(metadata, envelope, known);
  } catch (const hdf5::Malformed& error) {
    throw_damaged(std::string("the metadata holds ") + error.what());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::limit) throw;
    throw_damaged("the metadata claims " + error.problem());
  }
}

}  // namespace

Reader::Reader(std::unique_ptr<io::Source> source, const Features& known)
    : source_(std::move(source)) {
  try {
    const Envelope envelope = read_envelope(*source_);
    StoredMetadata metadata(*source_, envelope);
    tree_ = metadata.is_verified() ? read_tree(metadata, envelope, known)
                                   : read_unverified_tree(metadata, envelope, known);
    features_ = features_of(tree_.root().attributes);
    metadata_ = metadata.finish();
    metadata_size_ = envelope.end - envelope.metadata;
    check_orders();
    find_checksums();
  } catch (const hdf5::Malformed& error) {
    throw Error(ErrorCode::format, std::string("the file is sealed but breaks the format, with ") +
                                       error.what() + "; report this to whatever wrote it");
  }
}

// HDF5 libraries see the order in `.order` and we see it in the links, so the two must agree.
void Reader::check_orders() const {
  for (NodeId id = 0; id < tree_.size(); ++id) {
    if (tree_[id].children.empty()) continue;
    const auto expected = explicit_order(tree_[id].children);
    const Child* order = find_child(tree_[id], kOrderName);
    require(expected.has_value() == (order != nullptr), "a missing or needless .order");
    if (!expected || order == nullptr) continue;
    const auto& stored = tree_[order->node].dataset;
    require(stored && stored->is_inline && stored->dtype == DType::string &&
                stored->shape.empty() && inline_bytes(*stored) == *expected,
            "an .order that contradicts its group");
  }
}

void Reader::find_checksums() {
  const Child* child = find_child(tree_.root(), kChecksumsName);
  if (child == nullptr) throw hdf5::Malformed("no table of checksums");
  const Node& table = tree_[child->node];
  const auto* block_size = hdf5::find<std::int64_t>(table.attributes, "block_size");
  if (!table.dataset || !table.dataset->is_inline || table.dataset->dtype != DType::uint32 ||
      table.dataset->shape.size() != 1 || block_size == nullptr ||
      !is_block_size(static_cast<std::uint64_t>(*block_size))) {
    throw hdf5::Malformed("a table of checksums that is not valid");
  }
  checksums_ = inline_bytes(*table.dataset);
  block_size_ = static_cast<std::uint64_t>(*block_size);
  std::uint64_t blocks = 0;
  for (NodeId id = 0; id < tree_.size(); ++id) {
    const auto& dataset = tree_[id].dataset;
    if (!dataset || dataset->is_inline) continue;
    require(dataset->first_block == blocks, "checksums that are out of order");
    blocks += block_count(dataset->size, block_size_);
  }
  require(4 * blocks == checksums_.size(), "the wrong number of checksums");
}

const Dataset& Reader::dataset(NodeId node) const {
  const auto& dataset = tree_[node].dataset;
  if (!dataset) throw std::invalid_argument("the node is a group, not a dataset");
  return *dataset;
}

std::string_view Reader::inline_bytes(const Dataset& dataset) const {
  return {metadata_.get() + dataset.offset, dataset.size};
}

std::string_view Reader::checksums(const Dataset& dataset) const {
  if (dataset.is_inline) return {};
  return checksums_.substr(4 * dataset.first_block, 4 * block_count(dataset.size, block_size_));
}

std::vector<NodeId> Reader::read(const std::vector<ReadRequest>& requests,
                                 const ReadOptions& options) const {
  struct Check {
    NodeId node;
    std::uint64_t first_sum;
    std::string_view expected;
  };
  std::vector<ReadExtent> extents;
  std::vector<Check> checks;
  std::vector<NodeId> damaged;
  std::uint64_t sum_count = 0;
  for (const ReadRequest& request : requests) {
    const Dataset& data = dataset(request.node);
    if (request.start > data.size || request.size > data.size - request.start) {
      throw std::out_of_range("the read goes past the end of its dataset");
    }
    if (options.to_bfloat16 && (data.dtype != DType::float32 || request.size != data.size)) {
      throw std::invalid_argument("only a whole dataset of float32 can be read as bfloat16");
    }
    if (options.compares && (data.is_inline || !options.verify)) {
      throw std::invalid_argument("only a dataset that has checksums can be compared");
    }
    if (request.size == 0 || (request.memory == nullptr && (data.is_inline || !options.verify))) {
      continue;
    }
    if (data.is_inline && options.to_bfloat16) {
      if (round_to_bfloat16(inline_bytes(data), request.memory)) damaged.push_back(request.node);
      continue;
    }
    if (data.is_inline) {
      std::memcpy(request.memory, inline_bytes(data).data() + request.start, request.size);
      continue;
    }
    const std::uint64_t stop = request.start + request.size;
    const std::uint64_t first_block = request.start / block_size_;
    const auto add = [&](std::uint64_t from, std::uint64_t to, char* memory) {
      if (from == to) return;
      extents.push_back({data.offset + from, data.offset + to, memory, data.offset,
                         data.offset + data.size, sum_count - first_block});
    };
    add(request.start, stop, request.memory);
    if (!options.verify) continue;
    // A block can only be checked whole.
    add(first_block * block_size_, request.start, nullptr);
    add(stop, std::min(io::round_up(stop, block_size_), data.size), nullptr);
    const std::uint64_t blocks = block_count(stop, block_size_) - first_block;
    checks.push_back(
        {request.node, sum_count, checksums(data).substr(4 * first_block, 4 * blocks)});
    sum_count += blocks;
  }

  std::vector<std::uint32_t> sums(sum_count);
  Differences differences;
  if (!extents.empty()) read_extents(*source_, extents, block_size_, options, sums, differences);
  for (const ReadRequest& request : requests) {
    const Dataset& data = dataset(request.node);
    if (options.to_bfloat16 && !data.is_inline && differences.has(data.offset))
      damaged.push_back(request.node);
  }
  for (const Check& check : checks) {
    if (std::memcmp(&sums[check.first_sum], check.expected.data(), check.expected.size()) != 0 ||
        (options.compares && differences.has(dataset(check.node).offset))) {
      damaged.push_back(check.node);
    }
  }
  return damaged;
}

}  // namespace portackpt::checkpoint
