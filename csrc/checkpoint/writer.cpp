#include "checkpoint/writer.hpp"

#include <cstring>
#include <portackpt/error.hpp>
#include <portackpt/version.hpp>
#include <stdexcept>

#include "checkpoint/metadata.hpp"
#include "hdf5/bytes.hpp"

namespace portackpt::checkpoint {
namespace {

// From this size on a dataset starts on a page, so direct I/O can read it in place.
constexpr std::uint64_t kPageAlignedFrom = 256 << 10;

}  // namespace

Writer::Writer(std::unique_ptr<io::Sink> sink, const WriteOptions& options)
    : sink_(std::move(sink)), options_(options) {
  if (!is_block_size(options.block_size)) {
    throw std::invalid_argument("the block size must be a power of two from 64 bytes to 16 MiB");
  }
}

NodeId Writer::add(Node node) {
  if (envelope_) throw std::logic_error("nothing can be added after the root");
  try {
    return tree_.add(std::move(node));
  } catch (const hdf5::Malformed& error) {
    throw std::invalid_argument(std::string("cannot store ") + error.what());
  }
}

NodeId Writer::add_inline(Dataset dataset, hdf5::Attributes attributes, std::string_view bytes) {
  if (bytes.size() != dataset.size) throw std::invalid_argument("the bytes do not fit the shape");
  dataset.is_inline = true;
  dataset.offset = metadata_.size();
  const NodeId id = add({std::move(attributes), {}, std::move(dataset)});
  metadata_ += bytes;
  return id;
}

NodeId Writer::add_dataset(Dataset dataset, hdf5::Attributes attributes) {
  const std::uint64_t size = dataset.size;
  if (size == 0) return add_inline(std::move(dataset), std::move(attributes), {});
  const std::uint64_t begin = io::round_up(data_end_, size >= kPageAlignedFrom ? io::kPage : 64);
  const std::uint64_t blocks = checksums_.size() + block_count(size, options_.block_size);
  check_limit(4 * blocks, kMaxMetadataSize, "bytes of checksums");
  dataset.offset = begin;
  dataset.first_block = checksums_.size();
  const NodeId id = add({std::move(attributes), {}, std::move(dataset)});
  data_end_ = begin + size;
  awaited_.push_back({begin, data_end_, nullptr, begin, data_end_, checksums_.size()});
  checksums_.resize(blocks);
  return id;
}

NodeId Writer::add_group(std::vector<Child> children, hdf5::Attributes attributes) {
  if (const auto order = explicit_order(children)) {
    check_limit(order->size(), kMaxMetadataSize, "bytes of names in one group");
    auto known = orders_.find(*order);
    if (known == orders_.end()) {
      const auto size = static_cast<std::uint32_t>(order->size());
      const NodeId id = add_inline(make_dataset(DType::string, {}, size), {}, *order);
      known = orders_.emplace(*order, id).first;
    }
    children.push_back({std::string(kOrderName), known->second});
  }
  return add({std::move(attributes), std::move(children), std::nullopt});
}

void Writer::set_root(std::vector<Child> children, hdf5::Attributes attributes) {
  checksums_offset_ = metadata_.size();
  const NodeId table = add_inline(make_dataset(DType::uint32, {checksums_.size()}),
                                  {{"block_size", static_cast<std::int64_t>(options_.block_size)}},
                                  std::string(4 * checksums_.size(), '\0'));
  children.push_back({std::string(kChecksumsName), table});
  attributes.insert(attributes.begin(), {{"format", std::string("portackpt")},
                                         {"format_version", std::int64_t{kFormatVersion}},
                                         {"portackpt_version", std::string(PORTACKPT_VERSION)}});
  add_group(std::move(children), std::move(attributes));
  tree_.finish();
  envelope_ = write_headers(tree_, data_end_, metadata_);
}

DataWriter& Writer::data() {
  if (owner_ != io::process_id()) {
    throw Error(ErrorCode::unsupported,
                "this writer was inherited through a fork, and the file is the parent's; make a "
                "writer of its own in each process");
  }
  if (data_) return *data_;
  head_is_blank_ = !envelope_;
  if (envelope_) sink_->reserve(envelope_->end + kSealSize);
  data_ = std::make_unique<DataWriter>(
      *sink_, envelope_ ? write_head(*envelope_) : std::string(kHeadSize, '\0'),
      options_.block_size, options_.durable);
  return *data_;
}

void Writer::write(const std::vector<std::string_view>& pieces, const io::Progress& progress) {
  std::vector<WriteExtent> extents;
  extents.reserve(pieces.size());
  for (std::string_view piece : pieces) {
    while (!piece.empty()) {
      if (awaited_.empty()) throw std::invalid_argument("more bytes than the datasets hold");
      WriteExtent& awaited = awaited_.front();
      WriteExtent& extent = extents.emplace_back(awaited);
      extent.end = std::min<std::uint64_t>(awaited.end, awaited.begin + piece.size());
      extent.memory = piece.data();
      piece.remove_prefix(extent.end - extent.begin);
      awaited.begin = extent.end;
      if (awaited.begin == awaited.end) awaited_.pop_front();
    }
  }
  data().append(extents, progress, checksums_);
}

void Writer::commit(const io::Progress& last_chance) {
  if (!envelope_ || !awaited_.empty()) throw std::logic_error("the checkpoint is not complete");
  Envelope envelope = *envelope_;
  if (!checksums_.empty()) {
    std::memcpy(&metadata_[checksums_offset_], checksums_.data(), 4 * checksums_.size());
  }
  envelope.metadata_crc = io::crc32c(metadata_);
  data().finish(envelope.metadata);
  io::write_all(*sink_, envelope.metadata, metadata_);
  io::write_all(*sink_, envelope.end, write_seal(envelope));
  if (head_is_blank_) io::write_all(*sink_, 0, write_head(envelope));
  if (options_.durable) sink_->sync();
  if (last_chance) last_chance(0);
  sink_->close();
}

}  // namespace portackpt::checkpoint
