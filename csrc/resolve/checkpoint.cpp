#include "resolve/checkpoint.hpp"

#include <map>
#include <set>

#include "checkpoint/chunks.hpp"
#include "resolve/messages.hpp"
#include "resolve/transfer.hpp"

namespace portackpt::resolve {
namespace {

// With the bytes of an element as one more dimension, a range may start and end anywhere.
Box in_bytes(Box box, std::uint64_t item_size) {
  box.start.push_back(0);
  box.size.push_back(item_size);
  return box;
}

}  // namespace

// The reads of one call, file by file.
class Checkpoint::Batches {
 public:
  void add(Stored from, const Request& request) {
    batch_of(from, request.node)
        .runs.push_back({from.node, request.start, request.size, request.memory});
  }
  void add(Stored from, NodeId tensor, Overlap copy, char* memory) {
    batch_of(from, tensor).boxes.push_back({from.node, std::move(copy), memory});
  }

  Damage read(const checkpoint::ReadOptions& options) const {
    Damage damage;
    std::set<std::string> shards;
    std::string base;
    bool in_named_file = false;
    io::WorkerBuffers buffer(1);
    std::set<const Member*> culprits;
    for (const Batch& batch : batches_) {
      const std::set<NodeId> failed = read(batch, options, buffer, culprits);
      if (failed.empty()) continue;
      for (const auto& [dataset, tensor] : batch.tensors) {
        if (failed.count(dataset) != 0) damage.nodes.push_back(tensor);
      }
    }
    for (const Member* member : culprits) {
      if (member->role == Member::Role::shard) shards.insert(member->name);
      if (member->role == Member::Role::base) base = member->name;
      in_named_file = in_named_file || member->role == Member::Role::named;
    }
    if (!shards.empty()) damage.where = " in " + the_shards(shards);
    if (!base.empty()) {
      damage.where = (in_named_file ? " in this file and the base " : " in the base ") + base;
    }
    return damage;
  }

 private:
  struct BoxRead {
    NodeId dataset;
    Overlap copy;
    char* memory;
  };
  struct Batch {
    const Member* member;
    const Base* base;  // if the reads are for deltas
    std::vector<checkpoint::ReadRequest> runs;
    std::vector<BoxRead> boxes;
    std::vector<std::pair<NodeId, NodeId>> tensors;  // each dataset, and what it is read for
  };

  Batch& batch_of(Stored from, NodeId tensor) {
    const auto [place, is_new] = places_.try_emplace({from.member, from.base}, batches_.size());
    if (is_new) batches_.push_back({from.member, from.base, {}, {}, {}});
    Batch& batch = batches_[place->second];
    batch.tensors.emplace_back(from.node, tensor);
    return batch;
  }

  static std::set<NodeId> read(const Batch& batch, const checkpoint::ReadOptions& options,
                               io::WorkerBuffers& buffer, std::set<const Member*>& culprits) {
    const checkpoint::Reader& file = *batch.member->reader;
    const auto read_runs = [&](const std::vector<checkpoint::ReadRequest>& runs) {
      if (batch.base != nullptr) return batch.base->read_deltas(runs, options, culprits);
      std::vector<NodeId> damaged;
      batch.member->blame([&] { damaged = file.read(runs, options); });
      if (!damaged.empty()) culprits.insert(batch.member);
      return damaged;
    };
    Transfer transfer(read_runs, file.block_size(), buffer);
    for (const auto& [dataset, copy, memory] : batch.boxes) transfer.add(dataset, copy, memory);
    for (const checkpoint::ReadRequest& run : batch.runs) transfer.add(run);
    const std::vector<NodeId> failed = transfer.finish();
    return {failed.begin(), failed.end()};
  }

  std::vector<Batch> batches_;
  std::map<std::pair<const Member*, const Base*>, std::size_t> places_;
};

Checkpoint::Checkpoint(std::shared_ptr<checkpoint::Reader> file, std::unique_ptr<Storage> storage)
    : Checkpoint(Member{Member::Role::named, {}, std::move(file)}, std::move(storage)) {}

std::unique_ptr<Checkpoint> Checkpoint::in_directory(std::unique_ptr<Storage> directory) {
  std::optional<Member> index = open_index(*directory);
  if (!index) return nullptr;
  return std::unique_ptr<Checkpoint>(new Checkpoint(std::move(*index), std::move(directory)));
}

Checkpoint::Checkpoint(Member file, std::unique_ptr<Storage> storage)
    : storage_(std::move(storage)), file_(std::move(file)), tree_(file_.reader->tree()) {
  const bool has_base = file_.needs(kBaseFeature);
  const bool has_shards = file_.needs(kShardsFeature);
  if (has_base && has_shards) {
    throw Error(ErrorCode::unsupported,
                "the file needs the features base and shards together, which this library lacks",
                "upgrade portackpt");
  }
  if (!has_shards && file_.needs(kRanksFeature)) {
    throw_invalid("the file", "it lists the feature ranks without shards");
  }
  if (!has_base && file_.needs(kDeltasFeature)) {
    throw_invalid("the file", "it lists the feature deltas without base");
  }
  if (has_shards && file_.role != Member::Role::index) {
    throw Error(ErrorCode::unsupported,
                "this is the index of a checkpoint whose tensors lie in shards",
                "open its directory instead, or merge it into one file with "
                "`portackpt convert DIRECTORY FILE`");
  }
  if (!has_shards && file_.role == Member::Role::index) {
    throw Error(ErrorCode::format,
                "the index.h5 in this directory is a checkpoint of its own, not an index of shards",
                "pass that file");
  }
  if (has_base && !storage_) throw std::invalid_argument("a file with a base needs a storage");
  if (has_base) {
    base_ = std::make_unique<const Base>(
        file_, tree_, [this](const Pin& pin) { return find_base(pin, *storage_); });
  } else if (!has_shards && file_.needs(checkpoint::kCompressionFeature)) {
    checkpoint::Node root = tree_.root();  // a copy of the tree need not be compressed
    root.attributes = without(root.attributes, {checkpoint::kRequiredFeatures});
    tree_.replace(tree_.root_id(), std::move(root));
  }
  if (has_shards) shards_ = std::make_unique<const Shards>(file_, tree_, *storage_);
}

void Checkpoint::require_files() const {
  if (base_) base_->require();
  if (shards_) shards_->require();
}

Stored Checkpoint::find(NodeId unsharded) const {
  return (base_ ? base_->find(unsharded) : std::nullopt).value_or(Stored{&file_, unsharded});
}

std::optional<Stored> Checkpoint::stored(NodeId node) const {
  const ShardedTensor* sharded = shards_ ? shards_->tensor(node) : nullptr;
  if (sharded != nullptr && sharded->tiling->size() != 1) return std::nullopt;
  const Stored found = sharded != nullptr ? shards_->find(node, 0) : find(node);
  if (found.base != nullptr || found.member->reader->dataset(found.node).chunks)
    return std::nullopt;
  return found;
}

std::uint64_t Checkpoint::stored_size(NodeId node) const {
  const auto size_of = [](const Stored& each) {
    return each.base != nullptr ? each.base->delta(each.node)->stored_size()
                                : checkpoint::stored_size(each.member->reader->dataset(each.node));
  };
  if (base_ && base_->paths().count(node) != 0) {
    return base_->delta(node) != nullptr ? size_of({&file_, node, base_.get()}) : 0;
  }
  const ShardedTensor* sharded = shards_ ? shards_->tensor(node) : nullptr;
  if (sharded == nullptr) return size_of({&file_, node});
  std::uint64_t size = 0;
  for (std::size_t chunk = 0; chunk < sharded->tiling->size(); ++chunk) {
    const Stored found = shards_->find(node, chunk);
    size +=
        size_of(found) + (found.base != nullptr ? size_of(found.base->original(found.node)) : 0);
  }
  return size;
}

// Each chunk is looked up at once, so a lying index cannot make the batches outgrow the shards.
void Checkpoint::route(const Request& request, const checkpoint::ReadOptions& options,
                       Batches& batches) const {
  const ShardedTensor* sharded = shards_ ? shards_->tensor(request.node) : nullptr;
  if (sharded == nullptr && request.box == nullptr) return batches.add(find(request.node), request);
  if (options.to_bfloat16 || options.compares) {
    throw std::invalid_argument("a box or a sharded tensor can only be copied or verified");
  }
  const checkpoint::Dataset& dataset = tree_.dataset(request.node);
  if (request.box != nullptr && !is_inside(*request.box, dataset.shape)) {
    throw std::out_of_range("the box reaches outside its dataset");
  }
  const Box all = in_bytes(whole(dataset.shape), dataset.item_size);
  const Box box = request.box != nullptr ? in_bytes(*request.box, dataset.item_size) : all;
  if (request.start > volume(box) || request.size > volume(box) - request.start) {
    throw std::out_of_range("the read goes past the end of its dataset");
  }
  char* memory = request.memory;
  for (const Box& piece : covering(box, request.start, request.start + request.size)) {
    if (sharded == nullptr) {
      batches.add(find(request.node), request.node, overlap(all, piece), memory);
    } else {
      for (const std::size_t chunk : sharded->tiling->touching(piece)) {
        const Box source = in_bytes(sharded->tiling->box(chunk), dataset.item_size);
        batches.add(shards_->find(request.node, chunk), request.node, overlap(source, piece),
                    memory);
      }
    }
    if (memory != nullptr) memory += volume(piece);
  }
}

Damage Checkpoint::read(const std::vector<Request>& requests,
                        const checkpoint::ReadOptions& options) const {
  Batches batches;
  for (const Request& request : requests) route(request, options, batches);
  return batches.read(options);
}

}  // namespace portackpt::resolve
