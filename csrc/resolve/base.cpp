#include "resolve/base.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checkpoint/children.hpp"
#include "io/sha256.hpp"
#include "resolve/messages.hpp"

namespace portackpt::resolve {
namespace {

using checkpoint::Node;

constexpr std::string_view kName = "base_name";
constexpr std::string_view kDigest = "base_sha256";

Member open_pinned(const Pin& pin, Storage& storage, const std::string& location) {
  Member base{Member::Role::base, location, nullptr};
  base.blame([&] {
    std::unique_ptr<io::Source> source = storage.open(location);
    if (!source) throw io::SystemError(ENOENT, location);
    base.reader = open_sealed(std::move(source));
  });
  check_base(pin, base);
  return base;
}

// Returns the dataset that an `in_base` or a `delta` stands for, and its path in the base.
std::pair<Node, std::string> read_reference(const Node& group) {
  const bool is_delta = type_of(group) == "delta";
  const std::string what = is_delta ? "delta" : "in_base";
  const hdf5::Attributes& given = group.attributes;
  const auto* dtype = hdf5::find<std::string>(given, "dtype");
  const auto* shape = hdf5::find<std::vector<std::int64_t>>(given, "shape");
  const auto* path = hdf5::find<std::string>(given, "path");
  if (dtype == nullptr || shape == nullptr || path == nullptr) {
    throw_invalid("the file",
                  (is_delta ? "a " : "an ") + what + " lacks a dtype, a shape or a path");
  }
  auto attributes = dataset_attributes(given, "path");
  if (group.dataset || group.children.size() != (is_delta ? 3 : 0) || !attributes ||
      std::any_of(shape->begin(), shape->end(), [](std::int64_t size) { return size < 1; })) {
    throw_invalid("the file", "the " + what + " for " + *path + " is not " +
                                  (is_delta ? "a group of three datasets" : "an empty group") +
                                  " that stands for an array");
  }
  return {Node{std::move(*attributes), {}, declared_dataset(*path, *dtype, *shape)}, *path};
}

// A delta may have other rows than its base, as far as its values can fill them.
bool has_shape_for(const checkpoint::Dataset& stored, const checkpoint::Dataset& wanted,
                   const Delta* delta) {
  if (stored.shape == wanted.shape) return true;
  return delta != nullptr && stored.shape.size() == wanted.shape.size() &&
         std::equal(stored.shape.begin() + 1, stored.shape.end(), wanted.shape.begin() + 1) &&
         wanted.size <= stored.size + delta->changed_bytes();
}

bool can_stand_for(const Node& stored, const checkpoint::Dataset& wanted, const Delta* delta) {
  const bool has_type =
      std::any_of(stored.attributes.begin(), stored.attributes.end(),
                  [](const hdf5::Attribute& each) { return each.name == "type"; });
  return stored.dataset && !stored.dataset->is_inline && stored.dataset->dtype == wanted.dtype &&
         has_shape_for(*stored.dataset, wanted, delta) &&
         (!has_type || type_of(stored) == "ndarray");
}

}  // namespace

bool is_bare_name(std::string_view name) {
  std::size_t characters = 0;
  for (const char each : name) {
    const auto byte = static_cast<unsigned char>(each);
    if (byte < 0x20 || byte == '/' || byte == '\\' || byte == '?') return false;
    if ((byte & 0xC0) != 0x80) ++characters;
  }
  return characters >= 1 && characters <= 255 && name != "." && name != "..";
}

Pin pin_of(const Node& root) {
  const auto* name = hdf5::find<std::string>(root.attributes, kName);
  const auto* digest = hdf5::find<std::string>(root.attributes, kDigest);
  if (name == nullptr || !is_bare_name(*name)) {
    const std::string shown = name != nullptr ? ", " + in_quotes(*name) + "," : "";
    throw_invalid("the file", "the name of its base" + shown + " is not a bare file name");
  }
  if (digest == nullptr || digest->size() != 64 ||
      digest->find_first_not_of("0123456789abcdef") != std::string::npos) {
    throw_invalid("the file", "it has no SHA-256 of its base");
  }
  return {*name, *digest};
}

void check_base(const Pin& pin, const Member& base) {
  if (io::sha256(base.reader->metadata()) != pin.digest) {
    throw Error(ErrorCode::corrupt,
                base.name + " is not the base " + pin.name +
                    " that this file was saved against, but another checkpoint or a replacement",
                kFindTheBase);
  }
  if (base.reader->features().size() > (base.needs(checkpoint::kCompressionFeature) ? 1 : 0)) {
    throw_invalid("the file",
                  "its base " + base.name +
                      (base.needs(kBaseFeature) ? " has a base itself" : " is an index of shards"));
  }
}

Member find_base(const Pin& pin, Storage& storage) {
  std::optional<Error> first_failure;
  // A file that a search has found, and that cannot be a base, is only passed over.
  const auto attempt = [&](const std::string& location, bool is_named) -> std::optional<Member> {
    try {
      return open_pinned(pin, storage, location);
    } catch (const Error& error) {
      const bool is_lost = error.code() == ErrorCode::corrupt;
      if (is_named && !is_lost) throw;
      if (is_lost && !first_failure) first_failure = error;
      return std::nullopt;
    }
  };
  std::set<std::string> tried;
  for (const std::string& name : {pin.name, "base-" + pin.digest.substr(0, 32) + ".h5"}) {
    for (const std::string& location : storage.locate(name)) {
      if (!tried.insert(location).second) continue;
      if (auto base = attempt(location, true)) return *base;
    }
  }
  for (const std::string& location : storage.search(pin.digest)) {
    if (auto base = attempt(location, false)) return *base;
  }
  throw first_failure.value_or(Error(
      ErrorCode::corrupt, "the base " + pin.name + " cannot be looked for next to a file object",
      "say where it is with `base` (--base in the command)"));
}

Base::Base(const Member& file, ResolvedTree& tree, Find find)
    : file_(file), tree_(tree), find_(std::move(find)), pin_(pin_of(tree.root())) {
  const auto is_delta = [&](NodeId id) {
    return type_of(tree[id]) == "delta" && file.needs(kDeltasFeature);
  };
  if (type_of(tree.root()) == "in_base") throw_invalid("the file", "its root is an in_base");
  if (is_delta(tree.root_id())) throw_invalid("the file", "its root is a delta");
  for (NodeId id = 0; id < tree.root_id(); ++id) {
    const bool has_changes = is_delta(id);
    if (!has_changes && type_of(tree[id]) != "in_base") continue;
    auto [node, path] = read_reference(tree[id]);
    tree.replace(id, std::move(node));
    if (has_changes) {
      const Delta& delta =
          deltas_.try_emplace(id, *file.reader, id, tree.dataset(id), path).first->second;
      // They are read and verified as their tensor.
      for (const NodeId part : delta.parts()) tree.replace(part, {});
    }
    paths_.emplace_hint(paths_.end(), id, std::move(path));
  }
  Node root = tree.root();
  root.attributes = without(root.attributes, {checkpoint::kRequiredFeatures, kName, kDigest});
  tree.replace(tree.root_id(), std::move(root));
}

const Base::Opened& Base::opened() const {
  return opened_.get([&] {
    auto made = std::make_unique<Opened>();
    try {
      made->member = find_(pin_);
      made->datasets = datasets_in(made->member);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::corrupt) throw;
      made->failure = error;
    }
    return made;
  });
}

std::map<NodeId, NodeId> Base::datasets_in(const Member& base) const {
  const checkpoint::Tree& stored = base.reader->tree();
  const checkpoint::ChildIndex children(stored);
  std::map<NodeId, NodeId> datasets;
  std::vector<std::uint8_t> references(stored.size());
  for (const auto& [id, path] : paths_) {
    const checkpoint::Dataset& wanted = tree_.dataset(id);
    const checkpoint::Child* found = children.follow(stored, path);
    if (found == nullptr || !can_stand_for(stored[found->node], wanted, delta(id))) {
      throw_invalid("the file", "its base " + base.name + " has no " +
                                    describe(wanted.dtype, wanted.shape) + " at " + path);
    }
    if (++references[found->node] > kMostReferences) {
      throw Error(ErrorCode::limit,
                  "more than " + std::to_string(kMostReferences) +
                      " tensors refer to one dataset of the base",
                  kReportIt);
    }
    datasets.emplace_hint(datasets.end(), id, found->node);
  }
  return datasets;
}

void Base::require() const {
  if (const std::optional<Error>& failure = opened().failure) throw Error(*failure);
}

std::optional<Stored> Base::find(NodeId node) const {
  if (paths_.count(node) == 0) return std::nullopt;
  require();
  if (delta(node) != nullptr) return Stored{&file_, node, this};
  return original(node);
}

Stored Base::original(NodeId node) const { return {&opened().member, opened().datasets.at(node)}; }

const Delta* Base::delta(NodeId node) const {
  const auto found = deltas_.find(node);
  return found != deltas_.end() ? &found->second : nullptr;
}

std::vector<NodeId> Base::read_deltas(const std::vector<checkpoint::ReadRequest>& requests,
                                      const checkpoint::ReadOptions& options,
                                      std::set<const Member*>& culprits) const {
  if (options.to_bfloat16 || options.compares) {
    throw std::invalid_argument("a delta can only be copied or verified");
  }
  const Member& base = opened().member;
  std::vector<checkpoint::ReadRequest> from_base;
  std::vector<Delta::Read> changes;
  std::uint64_t appended = 0;
  for (const checkpoint::ReadRequest& request : requests) {
    const auto& [node, start, size, memory] = request;
    if (const std::uint64_t whole = tree_.dataset(node).size;
        start > whole || size > whole - start) {
      throw std::out_of_range("the read goes past the end of its dataset");
    }
    const NodeId dataset = opened().datasets.at(node);
    const std::uint64_t end = base.reader->dataset(dataset).size;
    const std::uint64_t old = std::min(start + size, end) - std::min(start, end);
    from_base.push_back({dataset, std::min(start, end), old, memory});
    if (memory != nullptr) std::memset(memory + old, 0, size - old);
    appended += size - old;
    changes.push_back({&deltas_.at(node), request});
  }
  std::set<NodeId> failed;
  base.blame([&] {
    for (const NodeId dataset : base.reader->read(from_base, options)) failed.insert(dataset);
  });
  if (!failed.empty()) culprits.insert(&base);
  // The changes are no bytes of the tensor, so they are no progress either.
  checkpoint::ReadOptions quietly = options;
  if (options.progress) {
    quietly.progress = [&](std::uint64_t /*bytes*/) {
      options.progress(std::exchange(appended, 0));
    };
  }
  std::vector<NodeId> damaged;
  file_.blame([&] { damaged = Delta::apply(changes, quietly); });
  if (!damaged.empty()) culprits.insert(&file_);
  for (const checkpoint::ReadRequest& request : requests) {
    if (failed.count(opened().datasets.at(request.node)) != 0) damaged.push_back(request.node);
  }
  return damaged;
}

}  // namespace portackpt::resolve
