// Reads a file through the public library in every way: by itself, and in each role that it could
// have among the vectors, as an index, a shard or a base. Any exception but an Error is a finding,
// as is a disagreement between two ways to the same bytes.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <portackpt/portackpt.hpp>
#include <random>
#include <set>

#include "checkpoint/envelope.hpp"
#include "checkpoint/reader.hpp"
#include "codec/chunk.hpp"
#include "io/sha256.hpp"
#include "resolve/member.hpp"
#include "tests/scratch.hpp"

namespace portackpt::tests {
namespace {

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "expected that %s\n", what);
  std::abort();
}

const Scratch& folder() {
  static const Scratch scratch;
  return scratch;
}

std::string put(const std::string& name, const std::string& bytes) {
  std::filesystem::remove(folder() / name);  // to truncate it would wait for the disk
  overwrite(folder() / name, bytes);
  return folder() / name;
}

const std::string kIncremental = VECTORS "/incremental/";

// An input that holds the word is taken for this base, which the vector `user` refers to.
struct BaseVector {
  const char* name;
  const char* word;
  const char* user;
};
constexpr BaseVector kBases[] = {{"compressed-base.h5", "zeros", "deltas.h5"},
                                 {"base.h5", "layer", "valid.h5"}};

// The files of the valid vectors that have several, by their paths in the folder, which gets a
// copy.
const std::map<std::string, std::string>& companions() {
  static const auto files = [] {
    std::map<std::string, std::string> found;
    for (const std::string directory :
         {"sharded/", "directories/valid/", "directories/ranks/", "directories/compressed/"}) {
      std::filesystem::create_directories(folder() / directory);
      for (const auto& each : std::filesystem::directory_iterator(VECTORS "/" + directory)) {
        found[directory + each.path().filename().string()] = contents_of(each.path());
      }
    }
    for (const BaseVector& base : kBases) {
      found[base.name] = contents_of(kIncremental + base.name);
    }
    for (const auto& [name, bytes] : found) put(name, bytes);
    return found;
  }();
  return files;
}

template <typename Call>
bool succeeds(const Call& call) {
  try {
    call();
    return true;
  } catch (const Error& error) {
    expect(std::string_view(error.what()).rfind(folder() / "", 0) == 0, "errors name the file");
    return false;
  }
}

class Visitor {
 public:
  Visitor(const Reader& reader, std::size_t stored_size, unsigned seed)
      : reader_(reader), stored_size_(stored_size), random_(seed) {}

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
    expect(info.nbytes <= codec::kGreatestRatio * stored_size_, "its files bound a dataset's size");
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
    read_box(path, info, bytes);
  }

  void read_box(const std::string& path, const Info& info, std::string_view whole) {
    Box box;
    std::vector<std::size_t> elements{0};
    for (const std::int64_t extent : info.shape) {
      box.start.push_back(whole.empty() ? 0 : random_() % extent);
      const std::int64_t most = std::min<std::int64_t>(extent - box.start.back(), 512);
      box.size.push_back(whole.empty() ? 0 : 1 + random_() % most);
      std::vector<std::size_t> inner;
      for (const std::size_t outer : elements) {
        for (std::int64_t i = 0; i < box.size.back(); ++i) {
          inner.push_back(outer * extent + box.start.back() + i);
        }
      }
      elements = std::move(inner);
    }
    std::string expected;
    for (const std::size_t at : elements)
      expected += whole.substr(at * info.item_size, info.item_size);
    std::vector<char> part(expected.size());
    reader_.read_box(path, box, info.dtype, part.data(), part.size());
    expect(expected == std::string_view(part.data(), part.size()), "a box is part of the whole");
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
  std::size_t stored_size_;
  std::minstd_rand random_;
  std::set<std::uint64_t> seen_;
};

void read_everything(const std::string& name, const std::string& input,
                     const std::string& base = "") {
  // Taken from the input, so that a finding repeats.
  const auto seed = static_cast<unsigned>(std::hash<std::string>()(input));
  std::optional<Reader> reader;
  if (!succeeds([&] { reader.emplace(name, ReaderOptions{seed % 4 != 0, base}); })) return;
  succeeds([&] { reader->verify(); });
  succeeds([&] {
    for (const auto& path : reader->tensors()) expect(reader->contains(path), "tensors are there");
  });
  std::size_t stored_size = input.size();
  for (const auto& [companion, bytes] : companions()) stored_size += bytes.size();
  // The rows of columns are made from data, whose damage shows only when they are first asked for.
  expect(succeeds([&] { Visitor(*reader, stored_size, seed).visit(""); }) ||
             input.find(".column") != input.npos,
         "a file that opens can be listed");
}

std::string digest_of(const std::string& path) {
  return io::sha256(resolve::open_sealed(io::native_file_system().open(path))->metadata());
}

// The base's user, with another digest for it.
std::string pinned_to(const BaseVector& base, const std::string& digest) {
  const std::string path = kIncremental + base.user;
  auto envelope = checkpoint::read_envelope(*io::native_file_system().open(path));
  std::string file = contents_of(path).substr(0, envelope.end);
  file.replace(file.find(digest_of(folder() / base.name)), digest.size(), digest);
  envelope.metadata_crc = io::crc32c(std::string_view(file).substr(envelope.metadata));
  return file + checkpoint::write_seal(envelope);
}

void read_in_each_role(const std::string& input) {
  const auto& others = companions();
  const auto mentions = [&](const std::string& words) { return input.find(words) != input.npos; };
  const std::string file = put("input.h5", input);
  read_everything(file, input);
  // An index lists its shards, and a shard holds its own name.
  std::set<std::string> places;
  for (const auto& [path, original] : others) {
    const std::size_t name = path.find("shard-");
    if (name == path.npos || !mentions(path.substr(name))) continue;
    places.insert(mentions(".shards") ? path.substr(0, name) + "index.h5" : path);
  }
  for (const std::string& place : places) {
    read_everything(std::filesystem::path(put(place, input)).parent_path(), input);
    put(place, others.at(place));
  }
  const auto* base = std::find_if(std::begin(kBases), std::end(kBases),
                                  [&](const BaseVector& each) { return mentions(each.word); });
  if (base == std::end(kBases)) return;
  std::string digest;
  try {
    digest = digest_of(file);
  } catch (const Error&) {
    return;
  }
  read_everything(put("pinned.h5", pinned_to(*base, digest)), input, file);
  std::filesystem::remove(folder() / "pinned.h5");
}

}  // namespace
}  // namespace portackpt::tests

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  portackpt::tests::read_in_each_role({data, data + size});
  return 0;
}
