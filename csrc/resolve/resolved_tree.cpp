#include "resolve/resolved_tree.hpp"

#include <algorithm>

#include "checkpoint/dtypes.hpp"
#include "resolve/messages.hpp"

namespace portackpt::resolve {

const checkpoint::Dataset& ResolvedTree::dataset(checkpoint::NodeId id) const {
  const auto& dataset = (*this)[id].dataset;
  if (!dataset) throw std::invalid_argument("the node is a group, not a dataset");
  return *dataset;
}

void ResolvedTree::replace(checkpoint::NodeId id, checkpoint::Node node) {
  replaced_.resize(size());
  replaced_.at(id) = std::make_unique<const checkpoint::Node>(std::move(node));
}

std::string_view type_of(const checkpoint::Node& node) {
  if (const auto* type = hdf5::find<std::string>(node.attributes, "type")) return *type;
  return node.dataset ? "tensor" : "dict";
}

hdf5::Attributes without(hdf5::Attributes attributes,
                         std::initializer_list<std::string_view> names) {
  const auto is_named = [&](const hdf5::Attribute& attribute) {
    return std::find(names.begin(), names.end(), attribute.name) != names.end();
  };
  attributes.erase(std::remove_if(attributes.begin(), attributes.end(), is_named),
                   attributes.end());
  return attributes;
}

std::optional<hdf5::Attributes> dataset_attributes(const hdf5::Attributes& given,
                                                   std::string_view locator) {
  hdf5::Attributes attributes = without(given, {"type", "dtype", "shape", "first_block", locator});
  const std::size_t count = attributes.size();
  attributes = without(std::move(attributes), {"dataset_type"});
  if (attributes.size() == count) return attributes;
  const auto* type = hdf5::find<std::string>(given, "dataset_type");
  if (type == nullptr || *type != "ndarray") return std::nullopt;
  attributes.insert(attributes.begin(), {"type", *type});
  return attributes;
}

checkpoint::Dataset declared_dataset(std::string_view path, const std::string& dtype,
                                     const std::vector<std::int64_t>& shape) {
  const auto known = checkpoint::dtype_named(dtype);
  if (!known || *known == DType::string) {
    throw Error(ErrorCode::unsupported,
                std::string(path) + " has the unknown dtype " + in_quotes(dtype),
                "upgrade portackpt");
  }
  try {
    return checkpoint::make_dataset(*known, {shape.begin(), shape.end()});
  } catch (const Error&) {
    throw Error(ErrorCode::limit, std::string(path) + " is larger than the format allows",
                "use another checkpoint");
  }
}

}  // namespace portackpt::resolve
