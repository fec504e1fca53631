// Converts between the core's tree and Python's `Node` objects (portackpt/_file/node.py).
#pragma once

#include <pybind11/pybind11.h>

#include "checkpoint/reader.hpp"
#include "checkpoint/writer.hpp"
#include "resolve/resolved_tree.hpp"

namespace portackpt::python {

// Every node of the file as a `node_class`, by id. Equal attributes share one dict. Links named
// `without` are left out, and so are the nodes that only they lead to.
pybind11::list nodes_to_python(const resolve::ResolvedTree& tree, const checkpoint::Reader& reader,
                               const pybind11::type& node_class, std::string_view without);

// Adds those nodes under `top` that have no id yet, and gives them one. Returns the nodes whose
// bytes the writer now awaits, in order.
pybind11::list add_from_python(checkpoint::Writer& writer, pybind11::handle top, bool is_root);

checkpoint::Dataset dataset_from_python(pybind11::handle dtype, pybind11::handle shape);

}  // namespace portackpt::python
