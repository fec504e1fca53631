#include "checkpoint/tree.hpp"

#include <algorithm>
#include <charconv>
#include <portackpt/error.hpp>

#include "checkpoint/dtypes.hpp"
#include "hdf5/bytes.hpp"

namespace portackpt::checkpoint {
namespace {

using hdf5::require;

template <typename Named>
bool names_repeat(const std::vector<Named>& items) {
  if (items.size() < 2) return false;
  std::vector<std::pair<std::size_t, std::string_view>> names;  // hashes compare faster
  names.reserve(items.size());
  for (const Named& item : items) {
    names.emplace_back(std::hash<std::string>()(item.name), item.name);
  }
  std::sort(names.begin(), names.end());
  return std::adjacent_find(names.begin(), names.end()) != names.end();
}

}  // namespace

void check_attributes(const hdf5::Attributes& attributes) {
  check_limit(attributes.size(), kMaxAttributes, "attributes on one node");
  for (const hdf5::Attribute& attribute : attributes) {
    check_limit(attribute.name.size() + hdf5::value_bytes(attribute).size(),
                hdf5::kMaxAttributeSize, "bytes in one attribute");
    const auto* text = std::get_if<std::string>(&attribute.value);
    require(!attribute.name.empty() && is_text(attribute.name) && (!text || is_text(*text)),
            "an attribute that is not UTF-8");
  }
  require(!names_repeat(attributes), "two attributes of one name");
}

bool is_text(std::string_view text) {
  for (std::size_t i = 0; i < text.size();) {
    const auto lead = static_cast<unsigned char>(text[i++]);
    if (lead > 0 && lead < 0x80) continue;
    if (lead < 0xC2 || lead > 0xF4) return false;
    const unsigned following = lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
    std::uint32_t code = lead & (0x3FU >> following);
    for (unsigned k = 0; k < following; ++k, ++i) {
      if (i == text.size() || (text[i] & 0xC0) != 0x80) return false;
      code = code << 6 | (text[i] & 0x3F);
    }
    const std::uint32_t smallest = following == 1 ? 0x80 : following == 2 ? 0x800 : 0x10000;
    if (code < smallest || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) return false;
  }
  return true;
}

void check_limit(std::uint64_t found, std::uint64_t limit, const char* what) {
  if (found <= limit) return;
  throw Error(ErrorCode::limit, std::to_string(found) + " " + what + ", where the limit is " +
                                    std::to_string(limit) +
                                    "; flatten the tree or split it over several files");
}

Dataset make_dataset(DType dtype, hdf5::Shape shape, std::uint32_t text_size) {
  check_limit(shape.size(), kMaxRank, "dimensions");
  Dataset dataset;
  dataset.dtype = dtype;
  dataset.item_size = dtype == DType::string ? text_size : info(dtype).size;
  require(dataset.item_size > 0, "a string type of size zero");
  // An empty dimension does not excuse the others: strides are computed from them.
  std::uint64_t size = dataset.item_size;
  for (const std::uint64_t extent : shape) {
    if (extent == 0) continue;
    check_limit(extent, kMaxDatasetSize / size, "elements along one dimension");
    size *= extent;
  }
  dataset.size = std::find(shape.begin(), shape.end(), 0) == shape.end() ? size : 0;
  dataset.shape = std::move(shape);
  return dataset;
}

std::optional<std::string> explicit_order(const std::vector<Child>& children) {
  std::vector<std::string_view> names;
  names.reserve(children.size());
  for (const Child& child : children) {
    if (!is_reserved(child.name)) names.push_back(child.name);
  }
  const auto is_index = [&](std::string_view name) {
    std::size_t index = 0;
    std::from_chars(name.data(), name.data() + name.size(), index);
    return index < names.size() && name == std::to_string(index);
  };
  const bool numbered = std::all_of(names.begin(), names.end(), is_index);
  const auto by_default = [&](std::string_view a, std::string_view b) {
    return numbered && a.size() != b.size() ? a.size() < b.size() : a < b;
  };
  if (std::is_sorted(names.begin(), names.end(), by_default)) return std::nullopt;
  std::string order;
  for (const std::string_view name : names) order.append(order.empty() ? "" : "/").append(name);
  return order;
}

void Tree::reserve(std::size_t count) {
  nodes_.reserve(count);
  counts_.reserve(count);
}

NodeId Tree::add(Node node) {
  check_limit(nodes_.size() + 1, kMaxNodes, "nodes");
  check_attributes(node.attributes);
  Counts counts;
  std::uint64_t name_bytes = name_bytes_;
  for (const Child& child : node.children) {
    check_limit(child.name.size(), kMaxNameSize, "bytes in a name");
    require(is_name(child.name), "a name that is not valid");
    const Counts& below = counts_.at(child.node);
    counts.depth = std::max(counts.depth, below.depth + 1);
    counts.longest_path =
        std::max<std::uint64_t>(counts.longest_path, below.longest_path + child.name.size() + 1);
    name_bytes += child.name.size();
    if (!continues_paths(child.name)) continue;
    // Sharing can make a small file stand for exponentially many paths. Checked link by link, so
    // that neither sum can overflow.
    counts.paths += below.paths;
    check_limit(counts.paths, 1'000'000 + 16 * nodes_.size(),
                "or more paths, counting shared ones each time");
    counts.path_bytes += below.path_bytes + below.paths * (child.name.size() + 1);
  }
  require(!names_repeat(node.children), "two links of one name");
  check_limit(counts.depth, kMaxDepth, "levels of nesting");
  check_limit(counts.longest_path, kMaxPathSize, "bytes in one path");
  // A name is repeated in every path below it.
  check_limit(counts.path_bytes, (1 << 26) + 1024 * nodes_.size() + 16 * name_bytes,
              "bytes in all paths together");
  name_bytes_ = name_bytes;
  for (const Child& child : node.children) ++counts_[child.node].links;
  nodes_.push_back(std::move(node));
  counts_.push_back(counts);
  return static_cast<NodeId>(nodes_.size() - 1);
}

void Tree::finish() const {
  require(!nodes_.empty() && !root().dataset, "a root that is not a group");
  require(std::all_of(counts_.begin(), counts_.end() - 1,
                      [](const Counts& counts) { return counts.links > 0; }),
          "a node that no group links to");
}

}  // namespace portackpt::checkpoint
