#include <algorithm>
#include <portackpt/reader.hpp>

#include "library/open_file.hpp"
#include "library/vocabulary.hpp"

namespace portackpt {
namespace {

using library::NodeId;
using library::OpenFile;

void collect_tensors(const OpenFile& file, NodeId id, std::string_view path,
                     std::vector<std::string>& paths, std::uint64_t& size) {
  size += 64 + path.size();
  if (size > file.largest_size()) {
    throw Error(ErrorCode::limit,
                file.name() +
                    ": its columns stand for far more than the file holds; use another checkpoint");
  }
  if (library::is_tensor(file.type(id))) {
    paths.emplace_back(path);
    return;
  }
  for (const checkpoint::Child& child : file.node(id).children) {
    if (!checkpoint::continues_paths(child.name)) continue;
    collect_tensors(file, child.node, join(path, child.name), paths, size);
  }
}

// Bits of an unknown dtype must not pass for the integers that hold them.
bool holds(const OpenFile& file, NodeId id, DType dtype) {
  const auto& dataset = file.node(id).dataset;
  return dataset && dataset->dtype == dtype && !checkpoint::has_unknown_dtype(file.type(id));
}

// To use any other byte as a bool is undefined behaviour.
void check_booleans(const OpenFile& file, std::string_view path, const void* data,
                    std::uint64_t size) {
  const auto* bytes = static_cast<const unsigned char*>(data);
  if (std::all_of(bytes, bytes + size, [](unsigned char byte) { return byte <= 1; })) return;
  throw Error(ErrorCode::format, file.name() + ": " + std::string(path) +
                                     " holds a bool that is neither 0 nor 1; read it as bytes");
}

}  // namespace

Reader::Reader(const std::string& file, const ReaderOptions& options)
    : file_(std::make_shared<const OpenFile>(file, options)) {}

const std::string& Reader::file() const { return file_->name(); }

bool Reader::contains(std::string_view path) const { return file_->find(path).has_value(); }

Info Reader::info(std::string_view path) const {
  const NodeId id = file_->at(path);
  const checkpoint::Node& node = file_->node(id);
  Info info;
  info.type = file_->type(id);
  info.id = id;
  info.is_group = !node.dataset;
  for (const hdf5::Attribute& each : node.attributes) {
    info.attributes.push_back({each.name, each.value});
  }
  if (library::is_tensor(info.type)) {
    const auto* device = info.attribute<std::string>("device");
    info.device = device != nullptr ? *device : "cpu";
  }
  if (node.dataset) {
    info.dtype = node.dataset->dtype;
    info.shape.assign(node.dataset->shape.begin(), node.dataset->shape.end());
    info.item_size = node.dataset->item_size;
    info.nbytes = node.dataset->size;
  }
  return info;
}

std::vector<std::string> Reader::children(std::string_view path, bool reserved) const {
  std::vector<std::string> names;
  for (const checkpoint::Child& child : file_->node(file_->at(path)).children) {
    if (reserved ? !library::is_bookkeeping(child.name) : !checkpoint::is_reserved(child.name)) {
      names.push_back(child.name);
    }
  }
  return names;
}

std::vector<std::string> Reader::tensors(std::string_view path) const {
  std::vector<std::string> paths;
  std::uint64_t size = 0;
  collect_tensors(*file_, file_->at(path), path, paths, size);
  return paths;
}

std::shared_ptr<const void> Reader::map(std::string_view path, DType dtype) const {
  const NodeId id = file_->at(path);
  const auto& dataset = file_->node(id).dataset;
  if (!holds(*file_, id, dtype)) file_->refuse(path, id, std::string(name_of(dtype)));
  std::shared_ptr<const void> data = file_->map(id);
  if (dtype == DType::boolean) check_booleans(*file_, path, data.get(), dataset->size);
  return data;
}

void Reader::read(std::string_view path, DType dtype, void* into, std::uint64_t nbytes) const {
  const NodeId id = file_->at(path);
  const auto& dataset = file_->node(id).dataset;
  if (!holds(*file_, id, dtype) || dataset->size != nbytes) {
    file_->refuse(path, id, std::to_string(nbytes) + " bytes of " + std::string(name_of(dtype)));
  }
  if (into == nullptr && nbytes > 0) throw std::invalid_argument("the destination is null");
  file_->read({{id, 0, nbytes, static_cast<char*>(into)}});
  if (dtype == DType::boolean) check_booleans(*file_, path, into, nbytes);
}

void Reader::read_box(std::string_view path, const Box& box, DType dtype, void* into,
                      std::uint64_t nbytes) const {
  const NodeId id = file_->at(path);
  const auto& dataset = file_->node(id).dataset;
  // A negative number becomes one that is past the end of every dataset.
  const resolve::Box part{{box.start.begin(), box.start.end()}, {box.size.begin(), box.size.end()}};
  if (!holds(*file_, id, dtype) || !is_inside(part, dataset->shape) ||
      volume(part) * dataset->item_size != nbytes) {
    const std::string start = describe(dtype, box.start).substr(name_of(dtype).size());
    file_->refuse(
        path, id,
        "a box " + describe(dtype, box.size) + " at " + start + " of " + std::to_string(nbytes) +
            " bytes" +
            (dataset && !is_inside(part, dataset->shape) ? ", which is out of bounds" : ""));
  }
  if (into == nullptr && nbytes > 0) throw std::invalid_argument("the destination is null");
  file_->read({{id, 0, nbytes, static_cast<char*>(into), &part}});
  if (dtype == DType::boolean) check_booleans(*file_, path, into, nbytes);
}

void Reader::read(const std::vector<Request>& requests) const {
  std::vector<resolve::Request> resolved;
  resolved.reserve(requests.size());
  for (const auto& [path, into, nbytes, offset] : requests) {
    const NodeId id = file_->at(path);
    const auto& dataset = file_->node(id).dataset;
    if (!dataset || offset > dataset->size || nbytes > dataset->size - offset) {
      file_->refuse(path, id,
                    std::to_string(nbytes) + " bytes from byte " + std::to_string(offset));
    }
    resolved.push_back({id, offset, nbytes, static_cast<char*>(into)});
  }
  file_->read(resolved);
}

void Reader::verify() const { file_->verify(); }

}  // namespace portackpt
