#include "resolve/index.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/children.hpp"
#include "checkpoint/envelope.hpp"
#include "resolve/messages.hpp"

namespace portackpt::resolve {
namespace {

using checkpoint::Child;
using checkpoint::Dataset;
using checkpoint::Node;

constexpr const char* kTable = ".shards";
constexpr const char* kRanks = ".ranks";
constexpr std::uint64_t kMostChunks = 1 << 28;
constexpr std::uint64_t kReadAtOnce = 1 << 20;

class IndexReader {
 public:
  IndexReader(const Member& file, ResolvedTree& tree)
      : file_(file), tree_(tree), children_(file.reader->tree()) {}

  Index read() {
    const Child* table = children_.find(tree_.root(), kTable);
    const bool has_tree = file_.reader->features().count(kRanksFeature) != 0;
    if (has_tree && type_of(tree_.root()) == "sharded") {
      throw_invalid(kIndexName, "its root is a sharded tensor");
    }
    if (table == nullptr || (!has_tree && type_of(tree_.root()) != "dict")) {
      throw_invalid(kIndexName, std::string("it is not a dict with a table ") + kTable);
    }
    index_.table = table->node;
    index_.files = lines("files");
    if (!std::all_of(index_.files.begin(), index_.files.end(), is_shard_name)) {
      throw_invalid(".shards/files", "it lists something that is not a shard's name");
    }
    if (const Child* sizes = children_.find(tree_[index_.table], "sizes")) {
      const hdf5::Shape* shape = shape_of(sizes, DType::uint64);
      if (shape == nullptr || *shape != hdf5::Shape{index_.files.size()}) {
        throw_invalid(".shards/sizes", "it has not one size for each file");
      }
      index_.sizes = contents<std::vector<std::uint64_t>>(sizes->node, kReadAtOnce, [](auto...) {});
    }
    if (!has_tree) add_entries();
    for (NodeId id = 0; id < tree_.size(); ++id) {
      if (type_of(tree_[id]) != "sharded") continue;
      if (!has_tree) throw_invalid(kTable, "it leaves out a sharded tensor");
      add_keyed(id);
    }
    if (has_tree) {
      check_keys();
      check_ranks();
    }

    Node root = tree_.root();
    root.attributes = without(root.attributes, {checkpoint::kRequiredFeatures});
    root.children.erase(root.children.begin() + (table - tree_.root().children.data()));
    tree_.replace(tree_.root_id(), std::move(root));
    return std::move(index_);
  }

 private:
  // A dataset may be a hole in a sparse file, so memory grows only with what has passed `check`.
  template <typename Items, typename Check>
  Items contents(NodeId node, std::uint64_t at_once, const Check& check) const {
    constexpr std::uint64_t kItem = sizeof(typename Items::value_type);
    const std::uint64_t count = file_.reader->dataset(node).size / kItem;
    Items items;
    for (std::uint64_t at = 0; at < count; at += at_once) {
      const std::uint64_t size = std::min(at_once, count - at);
      items.resize(at + size);
      file_.blame([&] {
        auto* memory = reinterpret_cast<char*>(&items[at]);
        if (file_.reader->read({{node, at * kItem, size * kItem, memory}}, {}).empty()) return;
        checkpoint::throw_damaged("its table of chunks fails its checksum");
      });
      check(&items[at], size);
    }
    return items;
  }

  std::vector<std::string> lines(const std::string& name) const {
    const std::string path = kTable + ("/" + name);
    const Child* child = children_.find(tree_[index_.table], name);
    if (child == nullptr || !tree_[child->node].dataset || type_of(tree_[child->node]) != "str") {
      throw_invalid(path, "it is not a text");
    }
    bool has_ended = false;
    auto text = contents<std::string>(child->node, kReadAtOnce, [&](char* piece, std::size_t size) {
      if (has_ended) throw_invalid(path, "its text is not UTF-8");
      has_ended = piece[size - 1] == '\0';
    });
    if (tree_.dataset(child->node).dtype == DType::string) {
      text.erase(text.find_last_not_of('\0') + 1);
    }
    if (!checkpoint::is_text(text)) throw_invalid(path, "its text is not UTF-8");
    std::vector<std::string> found;
    std::set<std::string_view> seen;
    for (std::size_t at = 0, end = 0; !text.empty() && at <= text.size(); at = end + 1) {
      end = std::min(text.find('\n', at), text.size());
      const std::string_view line = std::string_view(text).substr(at, end - at);
      if (!seen.insert(line).second)
        throw_invalid(kTable, "it lists a file, a key or a path twice");
      found.emplace_back(line);
    }
    return found;
  }

  // With the feature `ranks`, a `sharded` has its own key, and the attributes of its dataset.
  void add_keyed(NodeId id) {
    const hdf5::Attributes& given = tree_[id].attributes;
    const auto* key = hdf5::find<std::string>(given, "key");
    if (key == nullptr) throw_invalid(kIndexName, "a sharded tensor has no key");
    auto attributes = dataset_attributes(given, "key");
    if (!attributes) throw_invalid(*key, "it does not stand for a tensor or an array");
    add_tensor(*key, *key, id, std::move(*attributes));
  }

  // Tensors of one key lie in different shards. Otherwise a few chunks could stand for millions,
  // and a read would have to list them all.
  void check_keys() const {
    using Namesakes = std::vector<const ShardedTensor*>;
    std::map<std::string_view, Namesakes> by_key;
    for (const auto& [id, tensor] : index_.tensors) by_key[tensor.key].push_back(&tensor);
    std::vector<std::pair<const Namesakes*, const ShardedTensor*>> last_in(index_.files.size());
    for (const auto& [key, namesakes] : by_key) {
      if (namesakes.size() == 1) continue;
      for (const ShardedTensor* tensor : namesakes) {
        for (const std::uint32_t shard : *tensor->shards) {
          if (last_in[shard].first == &namesakes && last_in[shard].second != tensor) {
            throw_invalid(kIndexName,
                          "two tensors have the key " + in_quotes(tensor->key) + " in one shard");
          }
          last_in[shard] = {&namesakes, tensor};
        }
      }
    }
  }

  // Called once each `sharded` is a dataset, so that none passes for a group.
  void check_ranks() const {
    const Child* ranks = children_.find(tree_.root(), kRanks);
    if (ranks == nullptr) return;
    const std::vector<Child>& roots = tree_[ranks->node].children;
    bool is_sound = !roots.empty();
    for (std::size_t rank = 0; is_sound && rank < roots.size(); ++rank) {
      is_sound = roots[rank].name == "." + std::to_string(rank) && !tree_[roots[rank].node].dataset;
    }
    if (!is_sound) throw_invalid(kRanks, "it is not a group of groups named .0, .1 and so on");
  }

  void add_entries() {
    index_.keys = lines("keys");
    index_.paths = lines("paths");
    if (index_.keys.size() != index_.paths.size()) {
      throw_invalid(kTable, "it has not as many keys as paths");
    }
    for (std::size_t i = 0; i < index_.keys.size(); ++i) add(index_.keys[i], index_.paths[i]);
  }

  void add(const std::string& key, const std::string& path) {
    const bool is_ordinary = ("/" + path).find("/.") == std::string::npos;
    const Child* entry = is_ordinary ? children_.follow(tree_, path) : nullptr;
    if (entry == nullptr || index_.tensors.count(entry->node) != 0) {
      throw_invalid(kTable,
                    "it lists the path " + in_quotes(path) + ", which has no node of its own");
    }
    if (type_of(tree_[entry->node]) != "sharded") return;
    hdf5::Attributes attributes;
    for (const hdf5::Attribute& attribute : tree_[entry->node].attributes) {
      if (attribute.name == "requires_grad") attributes.push_back(attribute);
    }
    add_tensor(key, path, entry->node, std::move(attributes));
  }

  void add_tensor(const std::string& key, const std::string& path, NodeId id,
                  hdf5::Attributes attributes) {
    const Node& group = tree_[id];
    const auto* dtype = hdf5::find<std::string>(group.attributes, "dtype");
    const auto* shape = hdf5::find<std::vector<std::int64_t>>(group.attributes, "shape");
    if (dtype == nullptr || shape == nullptr ||
        std::any_of(shape->begin(), shape->end(), [](std::int64_t size) { return size < 0; })) {
      throw_invalid(path, "it lacks a dtype or a shape");
    }
    Dataset whole = declared_dataset(path, *dtype, *shape);
    const Child* boxes = children_.find(group, "boxes");
    const Child* shards = children_.find(group, "shards");
    const hdf5::Shape* count = shape_of(shards, DType::uint32);
    const hdf5::Shape* corners = shape_of(boxes, DType::int64);
    if (boxes == nullptr || shards == nullptr || count == nullptr || corners == nullptr ||
        count->size() != 1 || *corners != hdf5::Shape{count->front(), 2, shape->size()}) {
      throw_invalid(path, "it has not one box and one shard for each chunk");
    }
    chunk_count_ += count->front();
    if (chunk_count_ > kMostChunks) {
      throw Error(ErrorCode::limit,
                  "there are more than " + std::to_string(kMostChunks) + " chunks",
                  "use another checkpoint");
    }
    index_.tensors[id] = {key, tiling(boxes->node, whole.shape, path), numbers(shards->node, path)};
    Node node{std::move(attributes), {}, std::move(whole)};
    tree_.replace(id, std::move(node));
  }

  // Null unless the index itself holds a dataset of this dtype there.
  const hdf5::Shape* shape_of(const Child* child, DType dtype) const {
    if (child == nullptr) return nullptr;
    const auto& dataset = file_.reader->tree()[child->node].dataset;
    return dataset && dataset->dtype == dtype ? &dataset->shape : nullptr;
  }

  // Chunks can tile only one shape, so no dataset of boxes is read more than twice.
  std::shared_ptr<const Tiling> tiling(NodeId boxes, const hdf5::Shape& shape,
                                       const std::string& path) {
    std::shared_ptr<const Tiling>& known = tilings_[{boxes, shape}];
    if (known) return known;
    const std::size_t width = std::max<std::size_t>(1, 2 * shape.size());
    const auto check = [&](const std::int64_t* piece, std::size_t size) {
      Tiling::check_each(shape, piece, size / width);
    };
    try {
      auto values = contents<std::vector<std::int64_t>>(boxes, kReadAtOnce / width * width, check);
      known =
          std::make_shared<const Tiling>(shape, tree_.dataset(boxes).shape[0], std::move(values));
    } catch (const BadTiling& flaw) {
      throw_invalid(path, flaw.what());
    }
    return known;
  }

  std::shared_ptr<const std::vector<std::uint32_t>> numbers(NodeId shards,
                                                            const std::string& path) {
    using Numbers = std::vector<std::uint32_t>;
    std::shared_ptr<const Numbers>& known = numbers_[shards];
    const auto check = [&](const std::uint32_t* piece, std::size_t size) {
      if (*std::max_element(piece, piece + size) < index_.files.size()) return;
      throw_invalid(path, "a chunk lies in a shard that is not listed");
    };
    if (!known) known = std::make_shared<Numbers>(contents<Numbers>(shards, kReadAtOnce, check));
    return known;
  }

  const Member& file_;
  ResolvedTree& tree_;
  checkpoint::ChildIndex children_;
  Index index_;
  std::uint64_t chunk_count_ = 0;
  std::map<std::pair<NodeId, hdf5::Shape>, std::shared_ptr<const Tiling>> tilings_;
  std::map<NodeId, std::shared_ptr<const std::vector<std::uint32_t>>> numbers_;
};

}  // namespace

bool is_shard_name(std::string_view name) {
  const auto take = [&](std::string_view literal, std::string_view digits) {
    if (name.substr(0, literal.size()) != literal) return std::size_t{0};
    name.remove_prefix(literal.size());
    const std::size_t count = std::min(name.find_first_not_of(digits), name.size());
    name.remove_prefix(count);
    return count;
  };
  const std::size_t rank = take("shard-", "0123456789");
  return rank >= 1 && rank <= 10 && take("-", "0123456789abcdef") == 32 && name == ".h5";
}

std::string chunk_name(std::string_view key, const hdf5::Shape& start) {
  std::string name = std::string(key) + "@";
  for (std::size_t i = 0; i < start.size(); ++i) {
    name.append(i == 0 ? "" : ",").append(std::to_string(start[i]));
  }
  return name;
}

Index read_index(const Member& file, ResolvedTree& tree) { return IndexReader(file, tree).read(); }

}  // namespace portackpt::resolve
