#include "resolve/checkpoint.hpp"

#include <set>
#include <unordered_map>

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
    for (const Batch& batch : batches_) {
      const std::set<NodeId> failed = read(batch, options, buffer);
      if (failed.empty()) continue;
      for (const auto& [dataset, tensor] : batch.tensors) {
        if (failed.count(dataset) != 0) damage.nodes.push_back(tensor);
      }
      if (batch.member->role == Member::Role::shard) shards.insert(batch.member->name);
      if (batch.member->role == Member::Role::base) base = batch.member->name;
      in_named_file = in_named_file || batch.member->role == Member::Role::named;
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
    std::vector<checkpoint::ReadRequest> runs;
    std::vector<BoxRead> boxes;
    std::vector<std::pair<NodeId, NodeId>> tensors;  // each dataset, and what it is read for
  };

  Batch& batch_of(Stored from, NodeId tensor) {
    const auto [place, is_new] = places_.try_emplace(from.member, batches_.size());
    if (is_new) batches_.push_back({from.member, {}, {}, {}});
    Batch& batch = batches_[place->second];
    batch.tensors.emplace_back(from.node, tensor);
    return batch;
  }

  static std::set<NodeId> read(const Batch& batch, const checkpoint::ReadOptions& options,
                               io::WorkerBuffers& buffer) {
    std::vector<NodeId> failed;
    batch.member->blame([&] {
      Transfer transfer(*batch.member->reader, options, buffer);
      for (const auto& [dataset, copy, memory] : batch.boxes) transfer.add(dataset, copy, memory);
      for (const checkpoint::ReadRequest& run : batch.runs) transfer.add(run);
      failed = transfer.finish();
    });
    return {failed.begin(), failed.end()};
  }

  std::vector<Batch> batches_;
  std::unordered_map<const Member*, std::size_t> places_;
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
  const bool has_base = file_.reader->features().count(kBaseFeature) != 0;
  const bool has_shards = file_.reader->features().count(kShardsFeature) != 0;
  if (has_base && has_shards) {
    throw Error(ErrorCode::unsupported,
                "the file needs the features base and shards together, which this library lacks",
                "upgrade portackpt");
  }
  if (!has_shards && file_.reader->features().count(kRanksFeature) != 0) {
    throw_invalid("it", "it lists the feature ranks without shards");
  }
  if (has_shards && file_.role != Member::Role::index) {
    throw Error(ErrorCode::unsupported,
                "this is the index of a checkpoint whose tensors lie in shards",
                "open its directory instead, or merge it into one file with "
                "`portackpt convert DIRECTORY FILE`");
  }
  if (!has_shards && file_.role == Member::Role::index) {
    throw Error(ErrorCode::format,
                "its index.h5 is a checkpoint of its own, not an index of shards",
                "pass that file");
  }
  if (has_base && !storage_) throw std::invalid_argument("a file with a base needs a storage");
  if (has_base) base_ = std::make_unique<const Base>(tree_, *storage_);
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
  if (sharded == nullptr) return find(node);
  if (sharded->tiling->size() != 1) return std::nullopt;
  return shards_->find(node, 0);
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
