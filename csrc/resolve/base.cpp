#include "resolve/base.hpp"

#include <algorithm>
#include <set>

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
  if (io::sha256(base.reader->metadata()) != pin.digest) {
    throw Error(ErrorCode::corrupt,
                location + " is not the base " + pin.name +
                    " that this file was saved against, but another checkpoint or a replacement",
                kFindTheBase);
  }
  if (const auto& features = base.reader->features(); !features.empty()) {
    const bool is_chain = features.count(kBaseFeature) != 0;
    throw_invalid("it", "its base " + location +
                            (is_chain ? " has a base itself" : " is an index of shards"));
  }
  return base;
}

// Returns the dataset that an `in_base` stands for, and its path in the base.
std::pair<Node, std::string> read_reference(const Node& group) {
  const hdf5::Attributes& given = group.attributes;
  const auto* dtype = hdf5::find<std::string>(given, "dtype");
  const auto* shape = hdf5::find<std::vector<std::int64_t>>(given, "shape");
  const auto* path = hdf5::find<std::string>(given, "path");
  if (dtype == nullptr || shape == nullptr || path == nullptr) {
    throw_invalid("it", "an in_base lacks a dtype, a shape or a path");
  }
  auto attributes = dataset_attributes(given, "path");
  if (group.dataset || !group.children.empty() || !attributes ||
      std::any_of(shape->begin(), shape->end(), [](std::int64_t size) { return size < 1; })) {
    throw_invalid("it",
                  "the in_base for " + *path + " is not an empty group that stands for an array");
  }
  return {Node{std::move(*attributes), {}, declared_dataset(*path, *dtype, *shape)}, *path};
}

bool can_stand_for(const Node& stored, const checkpoint::Dataset& wanted) {
  const bool has_type =
      std::any_of(stored.attributes.begin(), stored.attributes.end(),
                  [](const hdf5::Attribute& each) { return each.name == "type"; });
  return stored.dataset && !stored.dataset->is_inline && stored.dataset->dtype == wanted.dtype &&
         stored.dataset->shape == wanted.shape && (!has_type || type_of(stored) == "ndarray");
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
    throw_invalid("it", "the name of its base" + shown + " is not a bare file name");
  }
  if (digest == nullptr || digest->size() != 64 ||
      digest->find_first_not_of("0123456789abcdef") != std::string::npos) {
    throw_invalid("it", "it has no SHA-256 of its base");
  }
  return {*name, *digest};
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
  throw first_failure.value_or(Error(ErrorCode::corrupt,
                                     "the base " + pin.name + " cannot lie beside a file object",
                                     "say where it is with `base` (--base in the command)"));
}

Base::Base(ResolvedTree& tree, Storage& storage)
    : tree_(tree), storage_(storage), pin_(pin_of(tree.root())) {
  if (type_of(tree.root()) == "in_base") throw_invalid("it", "its root is an in_base");
  for (NodeId id = 0; id < tree.root_id(); ++id) {
    if (type_of(tree[id]) != "in_base") continue;
    auto [node, path] = read_reference(tree[id]);
    tree.replace(id, std::move(node));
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
      made->member = find_base(pin_, storage_);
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
    if (found == nullptr || !can_stand_for(stored[found->node], wanted)) {
      throw_invalid("it", "its base " + base.name + " has no " +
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
  return Stored{&opened().member, opened().datasets.at(node)};
}

}  // namespace portackpt::resolve
