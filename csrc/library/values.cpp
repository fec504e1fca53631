// Reader::get and Reader::list.
#include <charconv>
#include <cstring>
#include <limits>
#include <portackpt/reader.hpp>

#include "library/open_file.hpp"
#include "library/vocabulary.hpp"

namespace portackpt {
namespace {

using library::NodeId;
using library::OpenFile;
using Complex = std::complex<double>;

// Nothing stands for a value that none of the others can hold exactly.
using Scalar = std::variant<std::monostate, bool, std::int64_t, double, Complex, std::string>;

template <typename Stored, typename Held>
Scalar widened(std::string_view bytes) {
  Stored stored{};
  std::memcpy(&stored, bytes.data(), sizeof stored);
  if constexpr (std::is_same_v<Stored, std::uint64_t>) {
    if (stored > std::uint64_t{std::numeric_limits<std::int64_t>::max()}) return {};
  }
  return static_cast<Held>(stored);
}

Scalar element(DType dtype, std::string_view bytes) {
  using Integer = std::int64_t;
  switch (dtype) {
    case DType::boolean:
      return bytes[0] != 0;
    case DType::int8:
      return widened<std::int8_t, Integer>(bytes);
    case DType::int16:
      return widened<std::int16_t, Integer>(bytes);
    case DType::int32:
      return widened<std::int32_t, Integer>(bytes);
    case DType::int64:
      return widened<std::int64_t, Integer>(bytes);
    case DType::uint8:
      return widened<std::uint8_t, Integer>(bytes);
    case DType::uint16:
      return widened<std::uint16_t, Integer>(bytes);
    case DType::uint32:
      return widened<std::uint32_t, Integer>(bytes);
    case DType::uint64:
      return widened<std::uint64_t, Integer>(bytes);
    case DType::float32:
      return widened<float, double>(bytes);
    case DType::float64:
      return widened<double, double>(bytes);
    case DType::complex64:
      return widened<std::complex<float>, Complex>(bytes);
    case DType::complex128:
      return widened<Complex, Complex>(bytes);
    case DType::string:
      return std::string(bytes.substr(0, bytes.find('\0')));
    default:
      return {};
  }
}

std::string bytes_of(const OpenFile& file, NodeId id, std::uint64_t start, std::uint64_t size) {
  std::string bytes(size, '\0');
  file.read({{id, start, size, bytes.data()}});
  return bytes;
}

Scalar scalar_of(const OpenFile& file, NodeId id) {
  const auto& dataset = file.node(id).dataset;
  const std::string_view type = file.type(id);
  if (!dataset || library::is_sequence(type) || type == "unsupported") return {};
  if (checkpoint::has_unknown_dtype(type)) return {};
  if (dataset->dtype == DType::string && type == "int") return {};  // beyond 64 bits
  if (dataset->dtype == DType::uint8 && (type == "str" || type == "bytes")) {
    return bytes_of(file, id, 0, dataset->size);
  }
  if (dataset->size != dataset->item_size) return {};
  return element(dataset->dtype, bytes_of(file, id, 0, dataset->size));
}

template <typename T>
T as(Scalar scalar, const OpenFile& file, std::string_view path, NodeId id) {
  if (auto* value = std::get_if<T>(&scalar)) return std::move(*value);
  if constexpr (std::is_same_v<T, double>) {
    if (const auto* value = std::get_if<std::int64_t>(&scalar)) return static_cast<double>(*value);
  }
  constexpr std::array kNames{"", "bool", "int64", "float", "complex", "string"};
  file.refuse(path, id, std::string("one ") + kNames.at(Scalar(T{}).index()));
}

}  // namespace

template <typename T>
T Reader::get(std::string_view path) const {
  // Whether a list is packed depends on its length, so its items have paths either way.
  const std::size_t slash = path.rfind('/');
  const auto list =
      slash == std::string_view::npos ? std::nullopt : file_->find(path.substr(0, slash));
  if (list && file_->node(*list).dataset && library::is_sequence(file_->type(*list))) {
    const checkpoint::Dataset& packed = *file_->node(*list).dataset;
    const char* end = path.data() + path.size();
    std::uint64_t index = 0;
    const auto parsed = std::from_chars(path.data() + slash + 1, end, index);
    if (parsed.ec == std::errc() && parsed.ptr == end && index < packed.size / packed.item_size) {
      const std::string bytes = bytes_of(*file_, *list, index * packed.item_size, packed.item_size);
      return as<T>(element(packed.dtype, bytes), *file_, path.substr(0, slash), *list);
    }
  }
  const NodeId id = file_->at(path);
  return as<T>(scalar_of(*file_, id), *file_, path, id);
}

template <typename T>
std::vector<T> Reader::list(std::string_view path) const {
  const NodeId id = file_->at(path);
  if (!library::is_sequence(file_->type(id))) file_->refuse(path, id, "a list");
  std::vector<T> items;
  if (const auto& packed = file_->node(id).dataset) {
    const std::string bytes = bytes_of(*file_, id, 0, packed->size);
    for (std::size_t at = 0; at < bytes.size(); at += packed->item_size) {
      const std::string_view item = std::string_view(bytes).substr(at, packed->item_size);
      items.push_back(as<T>(element(packed->dtype, item), *file_, path, id));
    }
  }
  for (const auto& [name, child] : file_->node(id).children) {
    if (checkpoint::is_reserved(name)) continue;
    items.push_back(as<T>(scalar_of(*file_, child), *file_, join(path, name), child));
  }
  return items;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a type
#define PORTACKPT_INSTANTIATE(T)                     \
  template T Reader::get<T>(std::string_view) const; \
  template std::vector<T> Reader::list<T>(std::string_view) const;
// NOLINTEND(bugprone-macro-parentheses)
PORTACKPT_INSTANTIATE(bool)
PORTACKPT_INSTANTIATE(std::int64_t)
PORTACKPT_INSTANTIATE(double)
PORTACKPT_INSTANTIATE(Complex)
PORTACKPT_INSTANTIATE(std::string)

}  // namespace portackpt
