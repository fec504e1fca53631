#include "python/storage.hpp"

#include <pybind11/stl.h>

#include <limits>

#include "python/gil.hpp"
#include "python/streams.hpp"

namespace py = pybind11;

namespace portackpt::python {
namespace {

// Tells the core, in its own terms, of a file that was deleted while it was open.
class Deletable : public io::Source {
 public:
  Deletable(std::unique_ptr<io::Source> source, std::string location)
      : source_(std::move(source)), location_(std::move(location)) {}

  std::uint64_t size() override { return source_->size(); }
  io::ReadHints read_hints() const override { return source_->read_hints(); }
  std::size_t read_some(std::uint64_t offset, char* into, std::size_t size) override {
    try {
      return source_->read_some(offset, into, size);
    } catch (const py::error_already_set& error) {
      const WithGil gil;
      if (error.matches(PyExc_FileNotFoundError)) throw io::SystemError(ENOENT, location_);
      throw;
    }
  }

 private:
  std::unique_ptr<io::Source> source_;
  std::string location_;
};

class ObjectStorage : public resolve::Storage {
 public:
  explicit ObjectStorage(const py::object& storage)
      : storage_(storage), is_local_(storage.attr("is_local").cast<bool>()) {}

  std::vector<std::string> locate(const std::string& name) override {
    const WithGil gil;
    return call("locate", name).cast<std::vector<std::string>>();
  }

  std::vector<std::string> search(const std::string& digest) override {
    const WithGil gil;
    return call("search", digest).cast<std::vector<std::string>>();
  }

  std::unique_ptr<io::Source> open(const std::string& location) override {
    const WithGil gil;
    const py::object source = call("open", location);
    if (source.is_none()) return nullptr;
    if (py::isinstance<py::bytes>(source)) return open_source(source);
    return std::make_unique<Deletable>(open_source(source), location);
  }

  std::map<std::string, std::uint64_t> sizes() override {
    const WithGil gil;
    std::map<std::string, std::uint64_t> found;
    for (const auto& [name, size] : py::dict(call("sizes"))) {
      found[encoded(name)] = size.cast<std::uint64_t>();
    }
    return found;
  }

  std::size_t most_open() const override {
    return is_local_ ? resolve::kMostOpenFiles : std::numeric_limits<std::size_t>::max();
  }

 private:
  template <typename... Arguments>
  py::object call(const char* method, const Arguments&... arguments) const {
    return call_python(py::object(storage_.get().attr(method)), arguments...);
  }

  Held storage_;
  bool is_local_;
};

}  // namespace

std::unique_ptr<resolve::Storage> open_storage(const py::object& storage) {
  return std::make_unique<ObjectStorage>(storage);
}

std::string encoded(py::handle text) {
  return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

}  // namespace portackpt::python
