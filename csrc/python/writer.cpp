#include "python/writer.hpp"

#include <pybind11/stl.h>

#include "python/gil.hpp"
#include "python/nodes.hpp"
#include "python/streams.hpp"

namespace py = pybind11;

namespace portackpt::python {
namespace {

using checkpoint::Writer;

// Each call shares the writer while it runs. So close() removes the temporary file at once, whoever
// still refers to the Python object, yet never from under another thread.
class OpenWriter {
 public:
  OpenWriter(const py::object& sink, bool durable, std::uint64_t block_size, bool compress)
      : writer_(std::make_shared<Writer>(
            open_sink(sink), checkpoint::WriteOptions{durable, block_size, compress})) {}

  py::object add(py::handle node, bool is_root) { return add_from_python(*take(), node, is_root); }

  void write(const std::vector<std::pair<std::uintptr_t, std::size_t>>& raw, py::handle progress) {
    std::vector<std::string_view> pieces;
    pieces.reserve(raw.size());
    for (const auto& [address, size] : raw) pieces.emplace_back(pointer_to(address), size);
    const std::shared_ptr<Writer> writer = take();
    const io::Progress report = make_progress(progress);
    const WithoutGil released;
    writer->write(pieces, report);
  }

  bool begin_rehearsal() { return take()->begin_rehearsal(); }
  void end_rehearsal() {
    const std::shared_ptr<Writer> writer = take();
    const WithoutGil released;
    writer->end_rehearsal();
  }

  void commit() {
    const std::shared_ptr<Writer> writer = take();
    const WithoutGil released;
    writer->commit([](std::uint64_t /*bytes*/) { check_signals(); });
  }

  void close() {
    std::shared_ptr<Writer> writer = std::move(writer_);
    const WithoutGil released;  // removing a large file takes a while
    writer.reset();
  }

 private:
  std::shared_ptr<Writer> take() {
    if (!writer_) throw py::value_error("the writer is closed");
    if (writer_.use_count() > 1) throw py::value_error("the writer is in use by another thread");
    return writer_;
  }

  std::shared_ptr<Writer> writer_;
};

}  // namespace

void bind_writer(py::module_& module) {
  py::class_<OpenWriter>(module, "Writer")
      .def(py::init<const py::object&, bool, std::uint64_t, bool>(), py::arg("sink"),
           py::arg("durable"), py::arg("block_size"), py::arg("compress") = false)
      .def("add", &OpenWriter::add)
      .def("write", &OpenWriter::write)
      .def("begin_rehearsal", &OpenWriter::begin_rehearsal)
      .def("end_rehearsal", &OpenWriter::end_rehearsal)
      .def("commit", &OpenWriter::commit)
      .def("close", &OpenWriter::close);
}

}  // namespace portackpt::python
