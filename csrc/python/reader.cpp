#include "python/reader.hpp"

#include <pybind11/stl.h>

#include <deque>

#include "python/dlpack.hpp"
#include "python/gil.hpp"
#include "python/nodes.hpp"
#include "python/storage.hpp"
#include "python/streams.hpp"
#include "resolve/checkpoint.hpp"

namespace py = pybind11;

namespace portackpt::python {
namespace {

using checkpoint::NodeId;
using SealedFile = checkpoint::Reader;
using RawRequest = std::tuple<NodeId, std::uint64_t, std::uint64_t, std::uintptr_t>;

template <typename Call>
auto without_gil(const Call& call) {
  const WithoutGil released;
  return call();
}

// Its own members are used only with the GIL.
class Reader {
 public:
  explicit Reader(std::unique_ptr<resolve::Checkpoint> opened) : opened_(std::move(opened)) {}

  const resolve::Checkpoint& opened() const { return *opened_; }

  NodeId add_box(NodeId node, hdf5::Shape start, hdf5::Shape size) {
    resolve::Box box{std::move(start), std::move(size)};
    if (!is_inside(box, opened_->tree().dataset(node).shape)) {
      throw std::out_of_range("the box reaches outside its dataset");
    }
    boxes_.emplace_back(node, std::move(box));
    return static_cast<NodeId>(opened_->tree().size() + boxes_.size() - 1);
  }

  template <bool to_bfloat16>
  std::vector<NodeId> read_into(const std::vector<RawRequest>& raw, bool verify,
                                std::optional<bool> keep_cached, py::handle progress) {
    std::vector<resolve::Request> requests;
    requests.reserve(raw.size());
    for (const auto& [id, start, size, address] : raw) {
      requests.push_back({id, start, size, pointer_to(address)});
      if (id < opened_->tree().size()) continue;
      const auto& [node, box] = boxes_.at(id - opened_->tree().size());
      requests.back().node = node;
      requests.back().box = &box;
    }
    return read(requests, {verify, keep_cached, make_progress(progress), to_bfloat16, false, true});
  }

  py::tuple read_new(const std::vector<NodeId>& nodes, bool map, bool verify,
                     std::optional<bool> keep_cached, py::handle progress) {
    std::vector<io::Memory> memory = without_gil([&] { return mapped(nodes, map); });
    std::vector<std::uint64_t> sizes;
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      if (!memory[i]) sizes.push_back(opened_->tree().dataset(nodes[i]).size);
    }
    std::vector<io::Memory> blocks = io::allocate_many(sizes);
    auto block = blocks.begin();
    std::vector<resolve::Request> requests;
    py::list capsules(nodes.size());
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      const checkpoint::Dataset& dataset = opened_->tree().dataset(nodes[i]);
      requests.push_back({nodes[i], 0, dataset.size, memory[i] ? nullptr : block->get()});
      capsules[i] = make_capsule(std::move(memory[i] ? memory[i] : *block++), dataset);
    }
    return py::make_tuple(capsules, read(requests, {verify, map ? true : keep_cached,
                                                    make_progress(progress), false, false, map}));
  }

  std::string culprits(const py::iterable& ids) const {
    for (const py::handle id : ids) {
      const auto found = culprits_.find(id.cast<NodeId>());
      if (found != culprits_.end()) return found->second;
    }
    return {};
  }

 private:
  std::vector<NodeId> read(const std::vector<resolve::Request>& requests,
                           const checkpoint::ReadOptions& options) {
    resolve::Damage damage = without_gil([&] { return opened_->read(requests, options); });
    if (!damage.where.empty()) {
      for (const NodeId node : damage.nodes) culprits_[node] = damage.where;
    }
    return std::move(damage.nodes);
  }

  // Null for those that have to be read instead. Mapped or not, each is looked up, so that a base
  // has vouched for its size before memory is set aside.
  std::vector<io::Memory> mapped(const std::vector<NodeId>& nodes, bool map) const {
    std::vector<io::Memory> memory(nodes.size());
    // Tensors that are merely equal must share no memory, so each use has a mapping of its own.
    std::map<std::pair<const SealedFile*, NodeId>, std::size_t> uses;
    std::map<std::pair<const SealedFile*, std::size_t>, io::Memory> mappings;
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      const std::optional<resolve::Stored> stored = opened_->stored(nodes[i]);
      if (!map || !stored) continue;
      const SealedFile* file = stored->member->reader.get();
      const checkpoint::Dataset& dataset = file->dataset(stored->node);
      if (dataset.is_inline) continue;
      const std::size_t use = file == &opened_->file() ? 0 : uses[{file, stored->node}]++;
      io::Memory& mapping = mappings[{file, use}];
      if (!mapping) stored->member->blame([&] { mapping = file->map(); });
      if (mapping) memory[i] = io::Memory(mapping, mapping.get() + dataset.offset);
    }
    return memory;
  }

  std::unique_ptr<resolve::Checkpoint> opened_;
  std::deque<std::pair<NodeId, resolve::Box>> boxes_;  // their ids follow those of the nodes
  std::map<NodeId, std::string> culprits_;
};

py::tuple base_of(const Reader& reader) {
  const resolve::Base* base = reader.opened().base();
  if (base == nullptr) throw std::invalid_argument("the checkpoint has no base");
  py::dict ids;
  for (const auto& [id, path] : base->paths()) ids[py::int_(id)] = base->delta(id) != nullptr;
  return py::make_tuple(base->pin().name, base->pin().digest, ids);
}

const resolve::Index& index_in(const Reader& reader) {
  const resolve::Shards* shards = reader.opened().shards();
  if (shards == nullptr) throw std::invalid_argument("the checkpoint has no shards");
  return shards->index();
}

std::vector<std::string> file_names(const Reader& reader) {
  std::vector<std::string> names = index_in(reader).files;
  names.insert(names.begin(), resolve::kIndexName);
  return names;
}

py::tuple index_of(const Reader& reader) {
  const resolve::Index& index = index_in(reader);
  std::map<const resolve::Tiling*, py::list> tilings;
  py::dict chunks;
  for (const auto& [id, tensor] : index.tensors) {
    const auto [known, is_new] = tilings.try_emplace(tensor.tiling.get());
    for (std::size_t chunk = 0; is_new && chunk < tensor.tiling->size(); ++chunk) {
      const resolve::Box box = tensor.tiling->box(chunk);
      known->second.append(py::make_tuple(box.start, box.size));
    }
    chunks[py::int_(id)] = known->second;
  }
  return py::make_tuple(index.keys, index.paths, chunks);
}

std::vector<NodeId> differing(const SealedFile& file, const std::vector<RawRequest>& raw) {
  std::vector<checkpoint::ReadRequest> requests;
  requests.reserve(raw.size());
  for (const auto& [node, start, size, address] : raw) {
    requests.push_back({node, start, size, pointer_to(address)});
  }
  const checkpoint::ReadOptions options{true, std::nullopt, make_progress(py::none()), false, true};
  return without_gil([&] { return file.read(requests, options); });
}

std::vector<std::uint64_t> stored_sizes(const Reader& reader, const std::vector<NodeId>& nodes) {
  std::vector<std::uint64_t> sizes;
  sizes.reserve(nodes.size());
  for (const NodeId node : nodes) sizes.push_back(reader.opened().stored_size(node));
  return sizes;
}

void bind_sealed_file(py::module_& module) {
  py::class_<SealedFile, std::shared_ptr<SealedFile>>(module, "SealedFile")
      .def(py::init([](const py::object& source) {
        std::unique_ptr<io::Source> opened = open_source(source);
        return without_gil([&] { return resolve::open_sealed(std::move(opened)); });
      }))
      .def_property_readonly("features", &SealedFile::features)
      .def("nodes",
           [](const SealedFile& file, const py::type& node_class) {
             return nodes_to_python(resolve::ResolvedTree(file.tree()), file, node_class, "");
           })
      .def("metadata", [](const SealedFile& file) { return py::bytes(file.metadata()); })
      .def("block_size", &SealedFile::block_size)
      .def("checksums", [](const SealedFile& file,
                           NodeId node) { return py::bytes(file.checksums(file.dataset(node))); })
      .def("differing", differing)
      .def("find_base", [](const SealedFile& file, const py::object& given) {
        const std::unique_ptr<resolve::Storage> storage = open_storage(given);
        const resolve::Pin pin = resolve::pin_of(file.tree().root());
        return without_gil([&] { return resolve::find_base(pin, *storage).reader; });
      });
}

}  // namespace

void bind_reader(py::module_& module) {
  bind_sealed_file(module);
  py::class_<Reader>(module, "Reader")
      .def(py::init([](const std::shared_ptr<SealedFile>& file, const py::object& given) {
             std::unique_ptr<resolve::Storage> storage;
             if (!given.is_none()) storage = open_storage(given);
             return Reader(without_gil(
                 [&] { return std::make_unique<resolve::Checkpoint>(file, std::move(storage)); }));
           }),
           py::arg("file").none(false), py::arg("storage") = py::none())
      .def(
          "nodes",
          [](const Reader& reader, const py::type& node_class, std::string_view without) {
            return nodes_to_python(reader.opened().tree(), reader.opened().file(), node_class,
                                   without);
          },
          py::arg("node_class"), py::arg("without") = "")
      .def("base", base_of)
      .def("file_names", file_names)
      .def("table", [](const Reader& reader) { return index_in(reader).table; })
      .def("index", index_of)
      .def(
          "require_files", [](const Reader& reader) { reader.opened().require_files(); },
          py::call_guard<WithoutGil>())
      .def("stored_sizes", stored_sizes, py::call_guard<WithoutGil>())
      .def_property_readonly("features",
                             [](const Reader& reader) { return reader.opened().file().features(); })
      .def("add_box", &Reader::add_box)
      .def("read_into", &Reader::read_into<false>)
      .def("read_as_bfloat16", &Reader::read_into<true>)
      .def("read_new", &Reader::read_new)
      .def("culprits", &Reader::culprits);
  module.def("open_directory", [](const py::object& given) -> std::unique_ptr<Reader> {
    std::unique_ptr<resolve::Storage> storage = open_storage(given);
    auto opened =
        without_gil([&] { return resolve::Checkpoint::in_directory(std::move(storage)); });
    return opened ? std::make_unique<Reader>(std::move(opened)) : nullptr;
  });
}

}  // namespace portackpt::python
