// Reads a file through the public library in every way. Any exception but an Error is a finding,
// as is a disagreement between two ways to the same bytes.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <portackpt/portackpt.hpp>
#include <random>
#include <set>

namespace portackpt::tests {
namespace {

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "expected that %s\n", what);
  std::abort();
}

// The library opens files by name.
const std::string& file_holding(const std::uint8_t* data, std::size_t size) {
  static const int fd = memfd_create("checkpoint", 0);
  static const std::string name = "/proc/self/fd/" + std::to_string(fd);
  const auto length = static_cast<off_t>(size);
  expect(pwrite(fd, data, size, 0) == length && ftruncate(fd, length) == 0, "the input is written");
  return name;
}

template <typename Call>
bool succeeds(const Call& call) {
  try {
    call();
    return true;
  } catch (const Error& error) {
    expect(std::string_view(error.what()).rfind("/proc/self/fd/", 0) == 0, "errors name the file");
    return false;
  }
}

class Visitor {
 public:
  Visitor(const Reader& reader, std::string_view file, unsigned seed)
      : reader_(reader), file_(file), random_(seed) {}

  void visit(const std::string& path) {
    const Info info = reader_.info(path);
    if (!seen_.insert(info.id).second) return;
    if (!info.is_group) read_bytes(path, info);
    read_as(info.dtype, path, info);
    // Exceptions are slow under a sanitizer, so only some nodes get the calls that tend to fail.
    if (random_() % 8 == 0) misread(path, info);
    for (const std::string& name : reader_.children(path, true)) {
      expect(unescape(escape(unescape(name))) == unescape(name), "escapes are reversible");
      visit(join(path, name));
    }
  }

 private:
  void read_bytes(const std::string& path, const Info& info) {
    expect(info.nbytes <= file_.size(), "a dataset is no larger than its file");
    std::vector<char> whole(info.nbytes);
    if (!succeeds([&] { reader_.read(path, info.dtype, whole.data(), whole.size()); })) return;
    const std::string_view bytes(whole.data(), whole.size());
    const auto mapped = reader_.map(path, info.dtype);
    expect(bytes == std::string_view(static_cast<const char*>(mapped.get()), bytes.size()),
           "a view shows what a read gives");
    const std::size_t start = random_() % (bytes.size() + 1);
    std::vector<char> part(random_() % (bytes.size() - start + 1));
    reader_.read({{path, part.data(), part.size(), start}, {path, nullptr, start, 0}});
    expect(bytes.substr(start, part.size()) == std::string_view(part.data(), part.size()),
           "a slice is part of the whole");
  }

  template <typename T>
  void read_values(const std::string& path, const Info& info) {
    if (info.type == "list" || info.type == "tuple" || info.type == "set") {
      succeeds([&] { reader_.list<T>(path); });
      succeeds([&] { reader_.get<T>(join(path, std::to_string(random_() % 20))); });
    } else if (!info.is_group && (info.type != "tensor" || info.nbytes == info.item_size)) {
      succeeds([&] { reader_.get<T>(path); });
    }
  }

  template <typename Element, typename Value>
  void read_elements(const std::string& path, const Info& info) {
    read_values<Value>(path, info);
    succeeds([&] {
      const View<Element> view = reader_.view<Element>(path);
      expect(std::vector<Element>(view.begin(), view.end()).size() * sizeof(Element) == info.nbytes,
             "a view has the size of its dataset");
    });
  }

  void read_as(DType dtype, const std::string& path, const Info& info) {
    using Complex = std::complex<double>;
    if (dtype == DType::boolean) return read_elements<bool, bool>(path, info);
    if (dtype == DType::int64) return read_elements<std::int64_t, std::int64_t>(path, info);
    if (dtype == DType::float32) return read_elements<float, double>(path, info);
    if (dtype == DType::float64) return read_elements<double, double>(path, info);
    if (dtype == DType::complex128) return read_elements<Complex, Complex>(path, info);
    if (dtype == DType::string || dtype == DType::uint8) read_values<std::string>(path, info);
    if (dtype != DType::string) read_values<double>(path, info);
  }

  void misread(std::string path, const Info& info) {
    read_as(static_cast<DType>(random_() % 16), path, info);
    succeeds([&] { reader_.list<std::int64_t>(path); });
    succeeds([&] { reader_.get<std::string>(path); });
    succeeds([&] { reader_.read({{path, nullptr, info.nbytes, 1}}); });
    if (!path.empty()) path[random_() % path.size()] = "./"[random_() % 2];
    expect(reader_.contains(path) == succeeds([&] { reader_.children(path); }),
           "what a file contains can be listed");
  }

  const Reader& reader_;
  std::string_view file_;
  std::minstd_rand random_;
  std::set<std::uint64_t> seen_;
};

void read_everything(const std::string& name, std::string_view file) {
  // Taken from the input, so that a finding repeats.
  const auto seed = static_cast<unsigned>(std::hash<std::string_view>()(file));
  std::optional<Reader> reader;
  if (!succeeds([&] { reader.emplace(name, ReaderOptions{seed % 4 != 0}); })) return;
  succeeds([&] { reader->verify(); });
  succeeds([&] {
    for (const auto& path : reader->tensors()) expect(reader->contains(path), "tensors are there");
  });
  Visitor(*reader, file, seed).visit("");
}

}  // namespace
}  // namespace portackpt::tests

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace portackpt::tests;
  read_everything(file_holding(data, size), {reinterpret_cast<const char*>(data), size});
  return 0;
}
