#include "python/streams.hpp"

#include <algorithm>
#include <optional>

#include "io/atomic_file.hpp"
#include "python/gil.hpp"

namespace py = pybind11;

namespace portackpt::python {
namespace {

class Method {
 public:
  Method(const py::object& owner, const char* name) : method_(owner.attr(name)) {}
  std::size_t operator()(std::uint64_t offset, const py::object& bytes) const {
    return call_python(method_.get(), offset, bytes).cast<std::size_t>();
  }
  void operator()(std::uint64_t size) const { call_python(method_.get(), size); }

 private:
  Held method_;
};

std::size_t hint(const py::object& source, const char* name) {
  return py::getattr(source, name, py::int_(0)).cast<std::size_t>();
}

class ObjectSource : public io::Source {
 public:
  explicit ObjectSource(const py::object& source)
      : read_into_(source, "read_into"),
        size_(source.attr("size").cast<std::uint64_t>()),
        hints_{hint(source, "request_size"), hint(source, "parallelism")} {}

  std::uint64_t size() override { return size_; }
  io::ReadHints read_hints() const override { return hints_; }

  std::size_t read_some(std::uint64_t offset, char* into, std::size_t size) override {
    const WithGil gil;
    const auto view = py::memoryview::from_memory(into, static_cast<py::ssize_t>(size));
    try {
      const auto got = read_into_(offset, view);
      view.attr("release")();
      return std::min(got, size);
    } catch (const py::error_already_set&) {
      view.attr("release")();  // the traceback keeps the view, but the memory is about to go
      throw;
    }
  }

 private:
  Method read_into_;
  std::uint64_t size_;
  io::ReadHints hints_;
};

class ObjectSink : public io::Sink {
 public:
  explicit ObjectSink(const py::object& sink) : write_at_(sink, "write_at") {
    if (py::hasattr(sink, "reserve")) reserve_.emplace(sink, "reserve");
  }

  void reserve(std::uint64_t size) override {
    const WithGil gil;
    if (reserve_) (*reserve_)(size);
  }

  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    const WithGil gil;
    // A copy, since some file objects keep what they are given.
    return write_at_(offset, py::bytes(bytes.substr(0, 8 << 20)));
  }

 private:
  Method write_at_;
  std::optional<Method> reserve_;
};

}  // namespace

std::unique_ptr<io::Source> open_source(const py::object& source) {
  if (!py::isinstance<py::bytes>(source)) return std::make_unique<ObjectSource>(source);
  const auto path = source.cast<std::string>();
  const WithoutGil released;
  return io::native_file_system().open(path);
}

std::unique_ptr<io::Sink> open_sink(const py::object& sink) {
  if (!py::isinstance<py::bytes>(sink)) return std::make_unique<ObjectSink>(sink);
  const auto path = sink.cast<std::string>();
  const WithoutGil released;
  return io::replace_atomically(io::native_file_system(), path);
}

void check_signals() {
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

io::Progress make_progress(py::handle callback) {
  return [callback](std::uint64_t bytes) {
    const WithGil gil;
    check_signals();
    if (!callback.is_none()) call_python(callback, bytes);
  };
}

}  // namespace portackpt::python
