#include "python/nodes.hpp"

#include <pybind11/stl.h>

#include "checkpoint/dtypes.hpp"
#include "checkpoint/metadata.hpp"

namespace py = pybind11;

namespace portackpt::python {
namespace {

using checkpoint::Child;
using checkpoint::Dataset;
using checkpoint::NodeId;

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A million nodes take seconds, which Ctrl-C should not have to wait for.
void allow_interrupt(NodeId id) {
  if (id % 4096 == 0 && PyErr_CheckSignals() != 0) throw py::error_already_set();
}

struct Fields {
  static py::object name(const char* text) { return checked(PyUnicode_InternFromString(text)); }
  py::object attrs = name("attrs");
  py::object children = name("children");
  py::object dtype = name("dtype");
  py::object shape = name("shape");
  py::object nbytes = name("nbytes");
  py::object data = name("data");
  py::object id = name("id");
};

template <typename Number>
py::tuple to_tuple(const std::vector<Number>& numbers) {
  py::tuple tuple(numbers.size());
  for (std::size_t i = 0; i < numbers.size(); ++i) tuple[i] = py::int_(numbers[i]);
  return tuple;
}

// A file has few distinct sets of attributes, so the latest ones are worth remembering.
class AttributeDicts {
 public:
  py::object get(const hdf5::Attributes& attributes) {
    for (const auto& [known, dict] : recent_) {
      if (*known == attributes) return dict;
    }
    py::dict dict;
    for (const hdf5::Attribute& attribute : attributes) {
      const auto* list = std::get_if<std::vector<std::int64_t>>(&attribute.value);
      dict[py::str(attribute.name)] = list != nullptr ? to_tuple(*list) : py::cast(attribute.value);
    }
    if (recent_.size() == 16) recent_.pop_back();
    recent_.emplace_front(&attributes, dict);
    return std::move(dict);
  }

 private:
  std::deque<std::pair<const hdf5::Attributes*, py::object>> recent_;
};

// Parents come after their children, so one pass from the root finds all.
std::vector<bool> reached_without(const resolve::ResolvedTree& tree, std::string_view name) {
  std::vector<bool> reached(tree.size(), name.empty());
  if (name.empty()) return reached;
  reached.back() = true;
  for (auto id = static_cast<NodeId>(tree.size()); id-- > 0;) {
    if (!reached[id]) continue;
    for (const Child& child : tree[id].children) {
      if (child.name != name) reached[child.node] = true;
    }
  }
  return reached;
}

class TreeImporter {
 public:
  explicit TreeImporter(checkpoint::Writer& writer) : writer_(writer) {}

  NodeId add(py::handle node, std::size_t depth) {
    const py::object known = node.attr(fields_.id);
    if (!known.is_none()) return known.cast<NodeId>();
    checkpoint::check_limit(depth, checkpoint::kMaxDepth, "levels of nesting");
    const bool is_dataset = py::object(node.attr(fields_.children)).is_none();
    const NodeId id = is_dataset ? add_dataset(node) : add_group(node, depth);
    py::setattr(node, fields_.id, py::int_(id));
    allow_interrupt(id);
    return id;
  }

  void set_root(py::handle node) {
    std::vector<Child> children = children_of(node, 0);
    writer_.set_root(std::move(children), attributes_of(node));
  }
  const py::list& awaited() const { return awaited_; }

 private:
  NodeId add_group(py::handle node, std::size_t depth) {
    std::vector<Child> children = children_of(node, depth);
    return writer_.add_group(std::move(children), attributes_of(node));
  }

  std::vector<Child> children_of(py::handle node, std::size_t depth) {
    std::vector<Child> children;
    for (const auto& [name, child] : py::dict(node.attr(fields_.children))) {
      children.push_back({name.cast<std::string>(), add(child, depth + 1)});
    }
    return children;
  }

  // Neighbours often share one dict.
  const hdf5::Attributes& attributes_of(py::handle node) {
    py::object dict = node.attr(fields_.attrs);
    if (!dict.is(last_dict_)) {
      last_attributes_ = convert(dict);
      last_dict_ = std::move(dict);
    }
    return last_attributes_;
  }

  static hdf5::Attributes convert(const py::dict& dict) {
    hdf5::Attributes attributes;
    for (const auto& [name, value] : dict) {
      attributes.push_back({name.cast<std::string>(), {}});
      if (py::isinstance<py::str>(value)) {
        attributes.back().value = value.cast<std::string>();
      } else if (py::isinstance<py::int_>(value)) {
        attributes.back().value = value.cast<std::int64_t>();
      } else {
        attributes.back().value = value.cast<std::vector<std::int64_t>>();
      }
    }
    return attributes;
  }

  NodeId add_dataset(py::handle node) {
    const py::object dtype = node.attr(fields_.dtype);
    const py::object shape = node.attr(fields_.shape);
    const py::object data = node.attr(fields_.data);
    Dataset dataset = dataset_from_python(dtype, shape);
    if (dataset.dtype == DType::string && dataset.size > 0) {
      const auto width = node.attr(fields_.nbytes).cast<std::uint64_t>() / dataset.size;
      checkpoint::check_limit(width, checkpoint::kMaxMetadataSize, "bytes in a string");
      dataset =
          checkpoint::make_dataset(dataset.dtype, dataset.shape, static_cast<std::uint32_t>(width));
    }
    if (py::isinstance<py::bytes>(data)) {
      return writer_.add_inline(std::move(dataset), attributes_of(node),
                                data.cast<std::string_view>());
    }
    if (dataset.size > 0) awaited_.append(node);
    return writer_.add_dataset(std::move(dataset), attributes_of(node));
  }

  checkpoint::Writer& writer_;
  Fields fields_;
  py::list awaited_;
  py::object last_dict_;
  hdf5::Attributes last_attributes_;
};

}  // namespace

Dataset dataset_from_python(py::handle dtype, py::handle shape) {
  const auto known = checkpoint::dtype_named(dtype.cast<std::string_view>());
  if (!known) throw py::value_error("unknown dtype " + dtype.cast<std::string>());
  return checkpoint::make_dataset(*known, shape.cast<hdf5::Shape>(), 1);
}

py::list nodes_to_python(const resolve::ResolvedTree& tree, const checkpoint::Reader& reader,
                         const py::type& node_class, std::string_view without) {
  const Fields fields;
  AttributeDicts attribute_dicts;
  std::vector<py::str> dtype_names;
  for (const auto& row : checkpoint::dtypes()) dtype_names.emplace_back(row.name);
  const Dataset group;
  const hdf5::Shape* last_extents = &group.shape;
  py::tuple last_shape;

  const std::vector<bool> is_wanted = reached_without(tree, without);
  std::vector<py::handle> by_id(tree.size());
  py::list nodes;
  for (NodeId id = 0; id < tree.size(); ++id) {
    allow_interrupt(id);
    if (!is_wanted[id]) continue;
    const checkpoint::Node& source = tree[id];
    const Dataset& dataset = source.dataset ? *source.dataset : group;
    py::object children = py::none();
    if (!source.dataset) {
      children = py::dict();
      for (const Child& child : source.children) {
        if (child.name == checkpoint::kOrderName || child.name == checkpoint::kChecksumsName ||
            child.name == without) {
          continue;
        }
        children[py::str(child.name)] = by_id[child.node];
      }
    }
    if (dataset.shape != *last_extents) last_shape = to_tuple(dataset.shape);
    last_extents = &dataset.shape;

    // Filling the slots here is several times faster than calling __init__.
    const py::object node =
        checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(node_class.ptr()), 0));
    py::setattr(node, fields.attrs, attribute_dicts.get(source.attributes));
    py::setattr(node, fields.children, children);
    py::setattr(node, fields.dtype,
                source.dataset ? dtype_names[static_cast<std::size_t>(dataset.dtype)] : py::str());
    py::setattr(node, fields.shape, last_shape);
    py::setattr(node, fields.nbytes, py::int_(dataset.size));
    py::setattr(
        node, fields.data,
        dataset.is_inline ? py::object(py::bytes(reader.inline_bytes(dataset))) : py::none());
    py::setattr(node, fields.id, py::int_(id));
    nodes.append(node);
    by_id[id] = node;
  }
  return nodes;
}

py::list add_from_python(checkpoint::Writer& writer, py::handle top, bool is_root) {
  TreeImporter importer(writer);
  if (is_root) {
    importer.set_root(top);
  } else {
    importer.add(top, 0);
  }
  return importer.awaited();
}

}  // namespace portackpt::python
