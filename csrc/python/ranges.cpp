// The bytes of a file in another format, read as a checkpoint's data is.
#include "python/ranges.hpp"

#include <pybind11/stl.h>

#include <portackpt/error.hpp>

#include "checkpoint/read_data.hpp"
#include "python/dlpack.hpp"
#include "python/gil.hpp"
#include "python/nodes.hpp"
#include "python/streams.hpp"

namespace py = pybind11;

namespace portackpt::python {
namespace {

class Ranges {
 public:
  explicit Ranges(const py::object& source) : source_(open_source(source)) {
    const WithoutGil released;
    size_ = source_->size();
  }

  std::uint64_t size() const { return size_; }

  void read(const std::vector<std::tuple<std::uint64_t, std::uint64_t, std::uintptr_t>>& ranges,
            std::optional<bool> keep_cached, py::handle progress) const {
    std::vector<checkpoint::ReadExtent> extents;
    for (const auto& [offset, size, address] : ranges) {
      check(offset, size);
      extents.push_back({{offset, offset + size, pointer_to(address), offset, offset + size, 0}});
    }
    const checkpoint::ReadOptions options{false, keep_cached, make_progress(progress), false};
    std::vector<std::uint32_t> no_sums;
    checkpoint::Differences no_differences;
    const WithoutGil released;
    checkpoint::read_extents(*source_, extents, checkpoint::kDefaultBlockSize, options, no_sums,
                             no_differences);
  }

  py::list map(const std::vector<std::tuple<py::str, py::tuple, std::uint64_t>>& tensors) const {
    py::list capsules;
    const io::Memory mapping = source_->map();
    if (!mapping) return capsules;
    for (const auto& [dtype, shape, offset] : tensors) {
      const checkpoint::Dataset dataset = dataset_from_python(dtype, shape);
      check(offset, dataset.size);
      capsules.append(make_capsule(io::Memory(mapping, mapping.get() + offset), dataset));
    }
    return capsules;
  }

 private:
  void check(std::uint64_t offset, std::uint64_t size) const {
    if (offset <= size_ && size <= size_ - offset) return;
    throw Error(
        ErrorCode::corrupt,
        "the file is damaged or cut short; finish the copy or download, or use another copy");
  }

  std::unique_ptr<io::Source> source_;
  std::uint64_t size_ = 0;
};

}  // namespace

void bind_ranges(py::module_& module) {
  py::class_<Ranges>(module, "Ranges")
      .def(py::init<const py::object&>())
      .def_property_readonly("size", &Ranges::size)
      .def("read", &Ranges::read)
      .def("map", &Ranges::map);
}

}  // namespace portackpt::python
