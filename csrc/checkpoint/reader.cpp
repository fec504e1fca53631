#include "checkpoint/reader.hpp"

#include <cstring>
#include <deque>
#include <portackpt/error.hpp>
#include <stdexcept>

#include "checkpoint/bfloat16.hpp"
#include "checkpoint/children.hpp"
#include "checkpoint/chunks.hpp"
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
    locate_data(tree_, this->metadata(), envelope);
    check_orders();
    find_checksums();
  } catch (const hdf5::Malformed& error) {
    throw Error(ErrorCode::format, std::string("the file is sealed but breaks the format, with ") +
                                       error.what() +
                                       "; report this as a bug in the program that wrote the file");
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
    blocks += checksum_count(*dataset, block_size_);
    if (!dataset->chunks) continue;
    require(features_.count(kCompressionFeature) != 0, "chunks without the feature compression");
    require(dataset->chunks->size(0).padded <= block_size_, "chunks that are larger than a block");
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

// The extents of one call, and the checksums that they are to have.
class Reader::Reading {
 public:
  Reading(const Reader& file, const ReadOptions& options) : file_(file), options_(options) {}

  void add(const ReadRequest& request, const Dataset& data) {
    const std::uint64_t block_size = file_.block_size_;
    const std::uint64_t stop = request.start + request.size;
    // A block can only be checked whole, and a chunk only decoded whole.
    const Chunks* chunks = data.chunks.get();
    const std::uint64_t begin = chunks != nullptr ? chunks->start(chunks->holding(request.start))
                                                  : io::round_down(request.start, block_size);
    const std::uint64_t end = chunks != nullptr
                                  ? chunks->start(chunks->holding(stop - 1) + 1)
                                  : std::min(io::round_up(stop, block_size), data.size);
    const auto extent = [&, first_sum = sum_count_ - begin / block_size](
                            std::uint64_t from, std::uint64_t to, char* memory) {
      return Extent<char>{data.offset + from, data.offset + to,        memory,
                          data.offset,        data.offset + data.size, first_sum};
    };
    const Extent<char> wanted = extent(request.start, stop, request.memory);
    if (chunks != nullptr) {
      add_chunks(data, wanted);
    } else {
      extents_.push_back({wanted});
    }
    if (!options_.verify) return;
    if (chunks == nullptr) {
      if (begin < request.start) extents_.push_back({extent(begin, request.start, nullptr)});
      if (stop < end) extents_.push_back({extent(stop, end, nullptr)});
    }
    // A block that reaches into another chunk is left to the checksums of the chunks.
    const std::uint64_t first = block_count(begin, block_size);
    const std::uint64_t last = end == data.size ? block_count(end, block_size) : end / block_size;
    if (first < last) {
      checks_.push_back({request.node, wanted.first_sum + first,
                         file_.checksums(data).substr(4 * first, 4 * (last - first))});
    }
    sum_count_ += block_count(end, block_size) - begin / block_size;
  }

  void run(const std::vector<ReadRequest>& requests, std::vector<NodeId>& damaged) const {
    if (extents_.empty()) return;
    std::vector<std::uint32_t> sums(sum_count_);
    Differences differences;
    read_extents(*file_.source_, extents_, file_.block_size_, options_, sums, differences);
    const auto differs = [&, any = !differences.empty()](NodeId node) {
      return any && !file_.dataset(node).is_inline && differences.has(file_.dataset(node).offset);
    };
    for (const ReadRequest& request : requests) {
      if (differs(request.node)) damaged.push_back(request.node);
    }
    for (const auto& [node, first_sum, expected] : checks_) {
      if (!differs(node) && std::memcmp(&sums[first_sum], expected.data(), expected.size()) != 0) {
        damaged.push_back(node);
      }
    }
  }

 private:
  struct Check {
    NodeId node;
    std::uint64_t first_sum;
    std::string_view expected;
  };

  void add_chunks(const Dataset& data, const Extent<char>& wanted) {
    const Chunks& chunks = *data.chunks;
    const std::uint64_t first_sum = data.first_block + block_count(data.size, file_.block_size_);
    for (Extent<char> part = wanted; part.begin < wanted.end; part.begin = part.end) {
      const std::uint64_t chunk = chunks.holding(part.begin - data.offset);
      part.end = std::min(wanted.end, data.offset + chunks.start(chunk + 1));
      if (wanted.memory != nullptr) {
        part.memory = wanted.memory + (part.begin - wanted.begin) / (options_.to_bfloat16 ? 2 : 1);
      }
      hdf5::Cursor checksum(file_.checksums_.substr(4 * (first_sum + chunk)));
      chunks_.push_back({chunks.size(chunk), checksum.get<std::uint32_t>(),
                         data.offset + chunks.start(chunk), part});
      extents_.push_back(
          {{chunks.bounds[chunk], chunks.bounds[chunk + 1], nullptr, data.offset, 0, kNoSums},
           &chunks_.back()});
    }
  }

  const Reader& file_;
  const ReadOptions& options_;
  std::vector<ReadExtent> extents_;
  std::deque<ChunkRead> chunks_;
  std::vector<Check> checks_;
  std::uint64_t sum_count_ = 0;
};

std::vector<NodeId> Reader::read(const std::vector<ReadRequest>& requests,
                                 const ReadOptions& options) const {
  Reading reading(*this, options);
  std::vector<NodeId> damaged;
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
    if (!data.is_inline) {
      reading.add(request, data);
    } else if (!options.to_bfloat16) {
      std::memcpy(request.memory, inline_bytes(data).data() + request.start, request.size);
    } else if (round_to_bfloat16(inline_bytes(data), request.memory)) {
      damaged.push_back(request.node);
    }
  }
  reading.run(requests, damaged);
  return damaged;
}

}  // namespace portackpt::checkpoint
