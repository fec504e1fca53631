#include "checkpoint/metadata.hpp"

#include <algorithm>
#include <portackpt/error.hpp>

#include "checkpoint/chunks.hpp"
#include "checkpoint/dtypes.hpp"
#include "hdf5/datatype.hpp"
#include "hdf5/object.hpp"

namespace portackpt::checkpoint {
namespace {

using hdf5::require;
using Integers = std::vector<std::int64_t>;

constexpr std::string_view kDType = "dtype";
constexpr std::string_view kShape = "shape";
constexpr std::string_view kFirstBlock = "first_block";

void describe(const Dataset& dataset, std::uint64_t metadata_address, hdf5::Object& object) {
  const DTypeInfo& dtype = info(dataset.dtype);
  if (dtype.annotated()) {
    object.attributes.push_back({std::string(kDType), std::string(dtype.name)});
  }
  object.shape = dataset.shape;
  if (dataset.shape.size() > hdf5::kMaxRank) {
    object.shape = {dataset.size / dataset.item_size};
    object.attributes.push_back(
        {std::string(kShape), Integers(dataset.shape.begin(), dataset.shape.end())});
  }
  if (!dataset.is_inline) {
    object.attributes.push_back(
        {std::string(kFirstBlock), static_cast<std::int64_t>(dataset.first_block)});
  }
  if (dataset.chunks) {
    object.chunk = dataset.chunks->shape();
    object.item_size = dataset.item_size;
    object.data_address = dataset.chunks->root;
    return;
  }
  object.data_size = dataset.size;
  object.data_address = dataset.size == 0
                            ? hdf5::kUndefinedAddress
                            : dataset.offset + (dataset.is_inline ? metadata_address : 0);
}

// A copy would lose the real dtype and type.
void refuse_unknown_dtype(const hdf5::Attributes& attributes) {
  const auto* type = hdf5::find<std::string>(attributes, "type");
  if (type == nullptr || !has_unknown_dtype(*type)) return;
  throw Error(ErrorCode::unsupported, "cannot store the unknown " + *type + "; upgrade portackpt");
}

// To pass over one of the wrong kind would give the dataset's bytes another meaning.
template <typename Value>
const Value* own_attribute(const hdf5::Object& object, std::string_view name) {
  const Value* value = nullptr;
  for (const hdf5::Attribute& attribute : object.attributes) {
    if (attribute.name != name) continue;
    require(value == nullptr, "two attributes of one name");
    value = std::get_if<Value>(&attribute.value);
    require(value != nullptr, "a dtype, shape or first_block of the wrong kind");
  }
  return value;
}

hdf5::Watcher watcher_of(StoredMetadata& metadata) {
  return [&metadata](const char* next, const hdf5::Object& so_far) {
    constexpr std::size_t kOwnAttributes = 3;
    const std::size_t count = so_far.attributes.size();
    if (count > kOwnAttributes) {
      check_limit(count - kOwnAttributes, kMaxAttributes, "or more attributes on one node");
    }
    metadata.fetch(next);
  };
}

// A later dtype makes its dataset one of an unknown type, which no reader decodes.
void mark_unknown_dtype(hdf5::Attributes& attributes, const std::string& name) {
  hdf5::Attribute mark{"type", std::string(kUnknownDType) + name};
  const auto is_type = [](const hdf5::Attribute& each) { return each.name == "type"; };
  attributes.erase(std::remove_if(attributes.begin(), attributes.end(), is_type), attributes.end());
  attributes.push_back(std::move(mark));
}

DType dtype_of(hdf5::Object& object) {
  if (const auto* name = own_attribute<std::string>(object, kDType)) {
    if (const auto dtype = dtype_named(*name)) {
      require(info(*dtype).datatype == object.datatype, "a dtype that contradicts its datatype");
      return *dtype;
    }
    mark_unknown_dtype(object.attributes, *name);
  }
  if (const auto dtype = dtype_stored_as(object.datatype)) return *dtype;
  require(hdf5::string_size(object.datatype).has_value(), "a datatype outside the subset");
  return DType::string;
}

// No two datasets overlap, so together they are no larger than the file.
void claim(std::uint64_t address, std::uint64_t size, std::uint64_t& used, std::uint64_t limit) {
  require(used <= address && address <= limit && size <= limit - address,
          "a dataset that overlaps another or exceeds its part of the file");
  used = address + size;
}

class HeaderReader {
 public:
  explicit HeaderReader(const Envelope& envelope)
      : envelope_(envelope), inline_end_(envelope.metadata) {}

  Tree read(StoredMetadata& metadata) {
    hdf5::Cursor cursor(metadata.from(envelope_.headers));
    const hdf5::Watcher watcher = watcher_of(metadata);
    Tree tree;
    // The count is only the file's word so far.
    tree.reserve(static_cast<std::size_t>(std::min<std::uint64_t>(envelope_.node_count, 1 << 18)));
    while (!cursor.done()) {
      require(tree.size() < envelope_.node_count, "more nodes than the seal counts");
      const std::uint64_t address = envelope_.end - cursor.rest().size();
      tree.add(node_of(hdf5::read_object(cursor, watcher)));
      addresses_.push_back(address);
    }
    require(tree.size() == envelope_.node_count, "fewer nodes than the seal counts");
    require(addresses_.back() == envelope_.root, "a root that is not the last node");
    tree.finish();
    return tree;
  }

 private:
  Node node_of(hdf5::Object object) {
    Node node;
    node.children.reserve(object.links.size());
    for (const hdf5::Link& link : object.links) {
      const auto found = std::lower_bound(addresses_.begin(), addresses_.end(), link.address);
      require(found != addresses_.end() && *found == link.address,
              "a link that does not lead to an earlier node, such as a cycle");
      node.children.push_back(
          {std::string(link.name), static_cast<NodeId>(found - addresses_.begin())});
    }
    if (!object.datatype.empty()) {
      node.dataset = dataset_of(object);
      auto& attributes = object.attributes;
      attributes.erase(std::remove_if(attributes.begin(), attributes.end(), is_own_attribute),
                       attributes.end());
    }
    node.attributes = std::move(object.attributes);
    return node;
  }

  Dataset dataset_of(hdf5::Object& object) {
    const DType dtype = dtype_of(object);
    const std::uint32_t text_size = hdf5::string_size(object.datatype).value_or(0);
    Dataset dataset = make_dataset(dtype, std::move(object.shape), text_size);
    if (!object.chunk.empty()) object.data_size = dataset.size;
    require(dataset.size == object.data_size, "a dataset whose size contradicts its shape");
    if (const auto* shape = own_attribute<Integers>(object, kShape)) {
      require(shape->size() > hdf5::kMaxRank && dataset.shape.size() == 1,
              "a shape attribute where the dataspace would do");
      dataset = make_dataset(dtype, hdf5::Shape(shape->begin(), shape->end()), text_size);
      require(dataset.size == object.data_size, "a dataset whose size contradicts its shape");
    }
    const auto* first_block = own_attribute<std::int64_t>(object, kFirstBlock);
    dataset.is_inline = first_block == nullptr || dataset.size == 0;
    if (!object.chunk.empty()) {
      require(!dataset.is_inline && object.item_size == dataset.item_size,
              "chunks without checksums, or of elements of another size");
      dataset.chunks = std::make_shared<Chunks>(dataset, std::move(object.chunk));
      dataset.chunks->root = object.data_address;
    }
    if (dataset.size == 0) return dataset;
    if (dataset.is_inline) {
      claim(object.data_address, dataset.size, inline_end_, envelope_.headers);
      dataset.offset = object.data_address - envelope_.metadata;
    } else {
      dataset.offset = object.data_address;
      dataset.first_block = static_cast<std::uint64_t>(*first_block);
    }
    return dataset;
  }

  Envelope envelope_;
  std::vector<std::uint64_t> addresses_;
  std::uint64_t inline_end_;
};

}  // namespace

bool is_own_attribute(const hdf5::Attribute& attribute) {
  return attribute.name == kDType || attribute.name == kShape || attribute.name == kFirstBlock;
}

Envelope write_headers(const Tree& tree, std::uint64_t address, std::string& metadata) {
  std::uint64_t room = metadata.size() + 256 * tree.size();
  for (NodeId id = 0; id < tree.size(); ++id) {
    const auto& dataset = tree[id].dataset;
    if (dataset && dataset->chunks) room += dataset->chunks->index_size() + 256;
  }
  metadata.reserve(room);
  for (NodeId id = 0; id < tree.size(); ++id) {
    const auto& dataset = tree[id].dataset;
    if (dataset && dataset->chunks)
      dataset->chunks->write_index(metadata, address + metadata.size());
  }
  Envelope envelope;
  envelope.metadata = address;
  envelope.headers = address + metadata.size();
  envelope.node_count = tree.size();
  std::vector<std::uint64_t> addresses;
  for (NodeId id = 0; id < tree.size(); ++id) {
    const Node& node = tree[id];
    hdf5::Object object;
    object.attributes.reserve(node.attributes.size() + 1);
    object.attributes = node.attributes;
    object.references = tree.links_to(id);
    for (const Child& child : node.children) {
      object.links.push_back({child.name, addresses[child.node]});
    }
    std::string text_type;
    if (node.dataset) {
      refuse_unknown_dtype(node.attributes);
      describe(*node.dataset, address, object);
      object.datatype = info(node.dataset->dtype).datatype;
      if (object.datatype.empty()) {
        object.datatype = text_type = hdf5::string_type(node.dataset->item_size);
      }
    }
    addresses.push_back(address + metadata.size());
    hdf5::write_object(metadata, object);
  }
  envelope.root = addresses.back();
  envelope.end = address + metadata.size();
  check_limits(envelope);
  return envelope;
}

Tree read_headers(StoredMetadata& metadata, const Envelope& envelope) {
  return HeaderReader(envelope).read(metadata);
}

void locate_data(Tree& tree, std::string_view metadata, const Envelope& envelope) {
  std::uint64_t inline_size = 0;
  for (NodeId id = 0; id < tree.size(); ++id) {
    const auto& dataset = tree[id].dataset;
    if (!dataset || !dataset->is_inline) continue;
    inline_size = std::max(inline_size, dataset->offset + dataset->size);
  }
  std::uint64_t address = envelope.metadata + inline_size;
  std::string_view indexes = metadata.substr(inline_size, envelope.headers - address);
  std::uint64_t used = kHeadSize;
  for (NodeId id = 0; id < tree.size(); ++id) {
    if (!tree[id].dataset || tree.dataset(id).is_inline) continue;
    Dataset& dataset = tree.dataset(id);
    if (dataset.chunks) {
      dataset.chunks->read_index(indexes, address);
      dataset.offset = dataset.chunks->bounds.front();
    }
    claim(dataset.offset, stored_size(dataset), used, envelope.metadata);
    require(dataset.offset % 64 == 0, "a dataset that is not aligned");
  }
}

hdf5::Attributes read_root_attributes(StoredMetadata& metadata, const Envelope& envelope) {
  hdf5::Cursor cursor(metadata.from(envelope.root));
  return hdf5::read_object(cursor, watcher_of(metadata)).attributes;
}

}  // namespace portackpt::checkpoint
