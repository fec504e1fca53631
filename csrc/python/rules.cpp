#include "python/rules.hpp"

#include <pybind11/stl.h>

#include "python/storage.hpp"
#include "resolve/base.hpp"
#include "resolve/index.hpp"

namespace py = pybind11;

namespace portackpt::python {
namespace {

using Integers = std::vector<std::int64_t>;

std::optional<std::string> tiling_flaw(const hdf5::Shape& shape,
                                       const std::vector<std::pair<Integers, Integers>>& boxes) {
  Integers values;
  for (const auto& [start, size] : boxes) {
    values.insert(values.end(), start.begin(), start.end());
    values.insert(values.end(), size.begin(), size.end());
  }
  try {
    const resolve::Tiling tiling(checkpoint::make_dataset(DType::uint8, shape).shape, boxes.size(),
                                 std::move(values));
    return std::nullopt;
  } catch (const resolve::BadTiling& flaw) {
    return flaw.what();
  }
}

py::list covering(const hdf5::Shape& shape, std::uint64_t begin, std::uint64_t end) {
  if (begin > end || end > checkpoint::make_dataset(DType::uint8, shape).size) {
    throw std::out_of_range("the range goes past the end of its array");
  }
  py::list boxes;
  for (const resolve::Box& box : resolve::covering(resolve::whole(shape), begin, end)) {
    boxes.append(py::make_tuple(box.start, box.size));
  }
  return boxes;
}

}  // namespace

void bind_rules(py::module_& module) {
  module.attr("MOST_REFERENCES") = resolve::kMostReferences;
  module.def("is_bare_name",
             [](const py::str& name) { return resolve::is_bare_name(encoded(name)); });
  module.def("is_shard_name",
             [](const py::str& name) { return resolve::is_shard_name(encoded(name)); });
  module.def("chunk_name", resolve::chunk_name);
  module.def("tiling_flaw", tiling_flaw);
  module.def("covering", covering);
}

}  // namespace portackpt::python
