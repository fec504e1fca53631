#include "library/unfolded.hpp"

#include <charconv>
#include <cstring>
#include <set>

#include "resolve/messages.hpp"

namespace portackpt::library {
namespace {

using checkpoint::Child;
using checkpoint::find_child;
using checkpoint::Node;
using resolve::type_of;

constexpr std::uint64_t kReadAtOnce = 256 << 10;
constexpr std::uint64_t kMostCells = std::uint64_t{1} << 30;

bool is_columns(const Node& node) { return !node.dataset && type_of(node) == "columns"; }
bool is_gather(const Node& node) { return !node.dataset && type_of(node) == "gather"; }

void require(bool holds, const char* problem) {
  if (!holds) resolve::throw_invalid("a sequence of columns", problem);
}

[[noreturn]] void throw_too_many() {
  throw Error(ErrorCode::limit, "its columns stand for far more than the file holds",
              "use another checkpoint");
}

std::optional<std::uint64_t> row_named(std::string_view name, std::uint64_t rows) {
  std::uint64_t row = rows;
  std::from_chars(name.data(), name.data() + name.size(), row);
  return row < rows && std::to_string(row) == name ? std::optional(row) : std::nullopt;
}

}  // namespace

UnfoldedTree::UnfoldedTree(const resolve::ResolvedTree& stored, Read read)
    : stored_(stored), children_(stored), read_(std::move(read)), next_id_(stored.size()) {
  std::uint64_t size = std::uint64_t{1} << 27;
  for (NodeId id = 0; id < stored.size(); ++id) {
    const Node& node = stored[id];
    size += 2048;
    for (const Child& each : node.children) size += 16 * each.name.size();
    if (!is_columns(node)) continue;
    const auto* type = hdf5::find<std::string>(node.attributes, "sequence");
    require(type != nullptr && (*type == "list" || *type == "tuple" || *type == "deque"),
            "it is no kind of sequence");
    const Child* top = find_child(node, ".column");
    const auto is_item = [](const Child& each) { return checkpoint::continues_paths(each.name); };
    require(top != nullptr && std::none_of(node.children.begin(), node.children.end(), is_item),
            "it has items, or no column");
    const Node& column = stored[top->node];
    require(!is_gather(column) || find_child(column, ".tensors") == nullptr,
            "a row has a tensor record");
    cost_ += add_column(top->node);
  }
  std::uint64_t bytes = 0;
  for (const auto& [dataset, own] : paid_) bytes = std::min(bytes + own, kMostCells << 20);
  if (cost_ > 4 * bytes) throw_too_many();
  if (!columns_.empty()) largest_size_ = size + 512 * (next_id_ - stored.size()) / 2;
}

std::uint64_t UnfoldedTree::add_column(NodeId id) {
  if (const auto known = columns_.find(id); known != columns_.end()) return known->second.rows;
  const Node& node = stored_[id];
  const std::string_view type = type_of(node);
  Column column;
  std::uint64_t fields = 0;
  if (node.dataset) {
    require(!node.dataset->shape.empty() && type != "reference" && type != "callable" &&
                type != "unsupported",
            "a dataset is no column");
    column.rows = node.dataset->shape[0];
    paid_[id] = node.dataset->size;
  } else if (is_gather(node)) {
    const Child* index = find_child(node, ".index");
    const auto& numbers = stored_[index != nullptr ? index->node : id].dataset;
    require(numbers && numbers->dtype == DType::uint32 && numbers->shape.size() == 1,
            "a gather has no index");
    column.rows = numbers->shape[0];
    paid_[index->node] = numbers->size;
    while (const Child* source =
               children_.find(node, "." + std::to_string(column.sources.size()))) {
      add_column(column.sources.emplace_back(source->node));
    }
    for (const Child& each : node.children) {
      require(!checkpoint::continues_paths(each.name) || row_named(each.name, column.rows),
              "a name is no row");
    }
  } else {
    static const std::set<std::string_view> kNeverRecords{
        "sparse",        "quantized",       "uninitialized", "module", "optimizer",
        "scheduler",     "scaler",          "stateful",      "value",  "columns",
        "tensor_object", "tensor_subclass", "registered"};
    require(kNeverRecords.count(type) == 0, "a group of its type is no record");
    const auto* rows = hdf5::find<std::int64_t>(node.attributes, "rows");
    require(rows != nullptr && *rows >= 0, "a record has no number of rows");
    column.rows = static_cast<std::uint64_t>(*rows);
    for (const Child& each : node.children) {
      if (each.name == ".fields" || each.name == ".order") continue;
      require(!checkpoint::is_reserved(each.name), "a field has a reserved name");
      require(add_column(each.node) == column.rows, "a field has other rows");
      ++fields;
    }
  }
  if (column.rows > kMostCells || next_id_ > kMostCells) throw_too_many();
  cost_ += column.rows * (1 + fields);
  column.first = static_cast<NodeId>(next_id_);
  if (column.rows > 0) by_first_[column.first] = id;
  next_id_ += 2 * column.rows;
  return (columns_[id] = std::move(column)).rows;
}

const Node& UnfoldedTree::operator[](NodeId id) const {
  if (!is_cell(id) && !is_columns(stored_[id])) return stored_[id];
  const std::lock_guard<std::mutex> lock(mutex_);
  if (const auto known = made_.find(id); known != made_.end()) return known->second;
  return made_.emplace(id, is_cell(id) ? make_cell(id) : make_sequence(id)).first->second;
}

const Child* UnfoldedTree::child(NodeId group, std::string_view name) const {
  const Node& node = (*this)[group];
  if (is_cell(group)) return find_child(node, name);
  if (!is_columns(stored_[group])) return children_.find(node, name);
  const auto row = row_named(name, node.children.size());
  if (row && node.children[*row].name == name) return &node.children[*row];
  return checkpoint::is_reserved(name) ? find_child(node, name) : nullptr;
}

std::pair<NodeId, std::uint64_t> UnfoldedTree::place_of(NodeId cell) const {
  const auto [first, column] = *std::prev(by_first_.upper_bound(cell));
  return {column, cell - first};
}

const std::vector<std::uint32_t>& UnfoldedTree::index_of(NodeId gather) const {
  Column& column = columns_.at(gather);
  if (column.index.size() == column.rows) return column.index;
  const Node& node = stored_[gather];
  std::vector<std::uint32_t> index(column.rows);
  read_({find_child(node, ".index")->node, 0, 4 * column.rows,
         reinterpret_cast<char*>(index.data())});
  std::uint64_t total = 0;
  for (const NodeId source : column.sources) total += columns_.at(source).rows;
  for (std::uint64_t row = 0; row < column.rows; ++row) {
    require(index[row] < total || children_.find(node, std::to_string(row)) != nullptr,
            "an index is past the end of its sources");
  }
  return column.index = std::move(index);
}

void UnfoldedTree::check_indexes() const {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (const auto& [id, column] : columns_) {
    if (is_gather(stored_[id])) index_of(id);
  }
}

NodeId UnfoldedTree::cell_at(NodeId column, std::uint64_t row) const {
  while (is_gather(stored_[column])) {
    if (const Child* odd = children_.find(stored_[column], std::to_string(row))) return odd->node;
    row = index_of(column)[row];
    for (const NodeId source : columns_.at(column).sources) {
      column = source;
      if (row < columns_.at(source).rows) break;
      row -= columns_.at(source).rows;
    }
  }
  return static_cast<NodeId>(columns_.at(column).first + row);
}

Node UnfoldedTree::make_sequence(NodeId id) const {
  const Node& stored = stored_[id];
  Node node{resolve::without(stored.attributes, {"type", "sequence"}), {}, {}};
  node.attributes.push_back({"type", *hdf5::find<std::string>(stored.attributes, "sequence")});
  const NodeId top = find_child(stored, ".column")->node;
  for (std::uint64_t row = 0, rows = columns_.at(top).rows; row < rows; ++row) {
    node.children.push_back({std::to_string(row), cell_at(top, row)});
  }
  for (const Child& each : stored.children) {
    if (each.name != ".column") node.children.push_back(each);
  }
  return node;
}

Node UnfoldedTree::make_cell(NodeId id) const {
  const auto [column, place] = place_of(id);
  const Node& stored = stored_[column];
  const std::uint64_t rows = columns_.at(column).rows;
  Node node{resolve::without(stored.attributes, {"rows", "batch"}), {}, stored.dataset};
  if (node.dataset) {
    node.dataset->shape.erase(node.dataset->shape.begin());
    node.dataset->size /= rows;
    return node;
  }
  Node records;
  for (const auto& [name, field] : stored.children) {
    const bool is_field = !checkpoint::is_reserved(name);
    node.children.push_back({name, is_field ? cell_at(field, place % rows) : field});
    const Child* all =
        is_gather(stored_[field]) ? children_.find(stored_[field], ".tensors") : nullptr;
    const Child* record =
        all != nullptr ? children_.find(stored_[all->node], std::to_string(place % rows)) : nullptr;
    if (record != nullptr) records.children.push_back({name, record->node});
  }
  if (place >= rows) return records;
  if (!records.children.empty())
    node.children.push_back({".tensors", static_cast<NodeId>(id + rows)});
  return node;
}

// Cells are mostly read in their order, and each read verifies a whole block.
bool UnfoldedTree::redirect(resolve::Request& request, resolve::Box& room) const {
  if (!is_cell(request.node)) return true;
  const auto [id, row] = place_of(request.node);
  const std::lock_guard<std::mutex> lock(mutex_);
  Column& column = columns_.at(id);
  const std::uint64_t whole = stored_.dataset(id).size;
  const std::uint64_t size = whole / column.rows;
  request.node = id;
  if (request.box != nullptr) {
    room = *request.box;
    room.start.insert(room.start.begin(), row);
    room.size.insert(room.size.begin(), 1);
    request.box = &room;
    return true;
  }
  request.start += row * size;
  if (request.memory == nullptr || request.size == 0 || size > kReadAtOnce) return true;
  const std::uint64_t step = kReadAtOnce / size * size;
  const std::uint64_t from = row * size / step * step;
  if (column.held.empty() || column.held_from != from) {
    std::string bytes(std::min(step, whole - from), '\0');
    read_({id, from, bytes.size(), bytes.data()});
    column.held = std::move(bytes);
    column.held_from = from;
  }
  std::memcpy(request.memory, column.held.data() + (request.start - from), request.size);
  return false;
}

}  // namespace portackpt::library
