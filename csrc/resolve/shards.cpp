#include "resolve/shards.hpp"

#include <algorithm>
#include <limits>

#include "checkpoint/envelope.hpp"
#include "checkpoint/metadata.hpp"
#include "codec/chunk.hpp"
#include "resolve/messages.hpp"

namespace portackpt::resolve {
namespace {

std::unique_ptr<io::Source> open_named(Storage& directory, const std::string& name) {
  return directory.open(directory.locate(name).at(0));
}

std::unique_ptr<io::Source> open_listed(Storage& directory, const std::string& name) {
  std::unique_ptr<io::Source> source = open_named(directory, name);
  if (!source) throw io::SystemError(ENOENT, name);
  return source;
}

// A file that is open only while it is being read.
class Reopening : public io::Source {
 public:
  Reopening(Storage& directory, std::string name, std::uint64_t size)
      : directory_(directory), name_(std::move(name)), size_(size) {}

  std::uint64_t size() override { return size_; }
  std::size_t read_some(std::uint64_t offset, char* into, std::size_t size) override {
    return reopened()->read_some(offset, into, size);
  }
  io::Memory map() override { return reopened()->map(); }

 private:
  std::unique_ptr<io::Source> reopened() {
    std::unique_ptr<io::Source> source = open_listed(directory_, name_);
    if (source->size() != size_) checkpoint::throw_damaged("the file changed while it was open");
    return source;
  }

  Storage& directory_;
  std::string name_;
  std::uint64_t size_;
};

// A stranger's sizes may add up to more than any number holds.
std::uint64_t saturating_sum(std::uint64_t a, std::uint64_t b) {
  return a + std::min(b, std::numeric_limits<std::uint64_t>::max() - a);
}

bool has_shared_dataset(const checkpoint::Tree& shard) {
  std::vector<bool> is_linked(shard.size());
  for (const checkpoint::Child& child : shard.root().children) {
    if (is_linked[child.node]) return true;
    is_linked[child.node] = true;
  }
  return false;
}

}  // namespace

std::optional<Member> open_index(Storage& directory) {
  Member index{Member::Role::index, kIndexName, nullptr};
  index.blame([&] {
    if (auto source = open_named(directory, kIndexName))
      index.reader = open_sealed(std::move(source));
  });
  if (index.reader) return index;
  const std::map<std::string, std::uint64_t> files = directory.sizes();
  if (std::any_of(files.begin(), files.end(),
                  [](auto& each) { return is_shard_name(each.first); })) {
    throw Error(ErrorCode::corrupt, "there are shards but no index.h5, so the save did not finish",
                "use another checkpoint");
  }
  if (files.count(".metadata") != 0) {
    throw Error(ErrorCode::format,
                "expected a portackpt checkpoint but found one from torch's FileSystemWriter",
                "read it with portackpt.load or portackpt.restore in Python, or turn it into a "
                "checkpoint with `portackpt convert DIRECTORY FILE`");
  }
  return std::nullopt;
}

Shards::Shards(const Member& index, ResolvedTree& tree, Storage& directory)
    : tree_(tree),
      directory_(directory),
      is_compressed_(index.needs(checkpoint::kCompressionFeature)),
      index_(read_index(index, tree)),
      shards_(index_.files.size()) {}

void Shards::require() const {
  const std::map<std::string, std::uint64_t> present = directory_.sizes();
  std::vector<std::uint64_t> needed(index_.files.size());
  for (const auto& [id, each] : index_.tensors) {
    const std::uint64_t item_size = tree_.dataset(id).item_size;
    for (std::size_t chunk = 0; chunk < each.tiling->size(); ++chunk) {
      std::uint64_t& sum = needed[(*each.shards)[chunk]];
      sum = saturating_sum(sum, item_size * each.tiling->volume(chunk));
    }
  }
  std::set<std::string> missing;
  std::set<std::string> too_small;
  std::set<std::string> cut_short;
  std::uint64_t all_needed = 0, all_present = 0;
  for (std::size_t i = 0; i < needed.size(); ++i) {
    const auto found = present.find(index_.files[i]);
    if (found == present.end()) {
      missing.insert(index_.files[i]);
      continue;
    }
    if (found->second < needed[i]) too_small.insert(index_.files[i]);
    if (!index_.sizes.empty() && found->second < index_.sizes[i]) cut_short.insert(index_.files[i]);
    all_needed = saturating_sum(all_needed, needed[i]);
    all_present = saturating_sum(all_present, found->second);
  }
  // A shard of deltas is tiny, and its base makes up for that.
  if (is_compressed_ && all_needed / codec::kGreatestRatio <= all_present) too_small.clear();
  if (!missing.empty()) {
    throw Error(ErrorCode::corrupt, "the directory lacks " + the_shards(missing),
                kCopyTheDirectory);
  }
  if (!cut_short.empty()) {
    throw Error(ErrorCode::corrupt, "the end of " + the_shards(cut_short) + " is missing",
                kCopyTheDirectory);
  }
  if (!too_small.empty()) {
    throw Error(ErrorCode::corrupt,
                "the index places more data in " + the_shards(too_small) + " than fits",
                kCopyTheDirectory);
  }
}

const ShardedTensor* Shards::tensor(NodeId node) const {
  const auto found = index_.tensors.find(node);
  return found != index_.tensors.end() ? &found->second : nullptr;
}

std::unique_ptr<Shards::Shard> Shards::open(const std::string& name) const {
  Member shard{Member::Role::shard, name, nullptr};
  shard.blame([&] {
    std::unique_ptr<io::Source> source = open_listed(directory_, name);
    if (open_count_ >= directory_.most_open()) {
      source = std::make_unique<Reopening>(directory_, name, source->size());
    }
    shard.reader = open_sealed(std::move(source));
  });
  const checkpoint::Tree& stored = shard.reader->tree();
  const auto* identity = hdf5::find<std::string>(stored.root().attributes, "shard");
  if (identity == nullptr || *identity != name) {
    throw Error(ErrorCode::corrupt,
                "the shard " + name + " is stale: another save or rank wrote this file",
                kCopyTheDirectory);
  }
  const bool has_deltas =
      is_compressed_ && shard.needs(kBaseFeature) && shard.needs(kDeltasFeature);
  shard.blame([&] {
    checkpoint::check_features(
        shard.reader->features(),
        has_deltas ? checkpoint::Features{kBaseFeature, kDeltasFeature} : checkpoint::Features{});
  });
  if (has_shared_dataset(stored)) {
    throw Error(ErrorCode::format, "the shard " + name + " has one dataset for two chunks",
                kCopyTheDirectory);
  }
  ++open_count_;
  auto opened = std::make_unique<Shard>(shard);
  if (!has_deltas) return opened;
  shard.blame([&] {
    opened->base = std::make_unique<const Base>(
        opened->member, opened->tree, [this](const Pin& pin) { return listed_base(pin); });
  });
  return opened;
}

const Shards::Shard& Shards::shard(std::size_t number) const {
  return shards_[number].get([&] { return open(index_.files[number]); });
}

Member Shards::listed_base(const Pin& pin) const {
  const auto found = std::find(index_.files.begin(), index_.files.end(), pin.name);
  if (found == index_.files.end())
    throw_invalid(kIndexName, "it does not list the base " + pin.name);
  const Member& base = shard(static_cast<std::size_t>(found - index_.files.begin())).member;
  base.blame([&] { check_base(pin, base); });
  return base;
}

Stored Shards::find(NodeId tensor, std::size_t chunk) const {
  const ShardedTensor& sharded = index_.tensors.at(tensor);
  const Shard& shard = this->shard(sharded.shards->at(chunk));
  const Box box = sharded.tiling->box(chunk);
  const DType dtype = tree_.dataset(tensor).dtype;
  const std::string name = chunk_name(sharded.key, box.start);
  if (const checkpoint::Child* child =
          shard.chunks.find(shard.member.reader->tree().root(), name)) {
    const checkpoint::Node& node = shard.tree[child->node];
    if (node.dataset && node.dataset->dtype == dtype && node.dataset->shape == box.size &&
        !checkpoint::has_unknown_dtype(type_of(node))) {
      const auto in_base = shard.base ? shard.base->find(child->node) : std::nullopt;
      return in_base.value_or(Stored{&shard.member, child->node});
    }
  }
  throw Error(ErrorCode::format,
              "the shard " + shard.member.name + " lacks the " + describe(dtype, box.size) + " " +
                  in_quotes(name) + " that the index places in it",
              kCopyTheDirectory);
}

}  // namespace portackpt::resolve
