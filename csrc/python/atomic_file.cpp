#include "python/atomic_file.hpp"

#include "python/gil.hpp"
#include "python/streams.hpp"

namespace py = pybind11;

namespace portackpt::python {
namespace {

constexpr std::size_t kWorthStartingSync = 256 << 10;

// Each call shares the sink while it runs, so close() cannot free it under another thread.
class AtomicFile {
 public:
  explicit AtomicFile(const py::bytes& path) : sink_(open_sink(path)) {}

  std::size_t write_at(std::uint64_t offset, const py::buffer& data) const {
    const py::buffer_info bytes = data.request();
    if (bytes.ndim != 1 || bytes.itemsize != 1 || bytes.strides[0] != 1) {
      throw py::type_error("expected contiguous bytes");
    }
    const auto size = static_cast<std::size_t>(bytes.size);
    const std::shared_ptr<io::Sink> sink = take();
    const WithoutGil released;
    io::write_all(*sink, offset, {static_cast<const char*>(bytes.ptr), size});
    if (size >= kWorthStartingSync) sink->start_sync(offset, size);
    return size;
  }

  void commit() const {
    const std::shared_ptr<io::Sink> sink = take();
    const WithoutGil released;
    sink->sync();
    check_signals();
    sink->close();
  }

  void close() {
    std::shared_ptr<io::Sink> sink = std::move(sink_);
    const WithoutGil released;  // removing a large file takes a while
    sink.reset();
  }

 private:
  std::shared_ptr<io::Sink> take() const {
    if (!sink_) throw py::value_error("the file is closed");
    return sink_;
  }

  std::shared_ptr<io::Sink> sink_;
};

}  // namespace

void bind_atomic_file(py::module_& module) {
  py::class_<AtomicFile>(module, "AtomicFile")
      .def(py::init<const py::bytes&>())
      .def("write_at", &AtomicFile::write_at)
      .def("commit", &AtomicFile::commit)
      .def("close", &AtomicFile::close);
}

}  // namespace portackpt::python
