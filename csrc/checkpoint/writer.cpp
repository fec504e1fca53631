#include "checkpoint/writer.hpp"

#include <cstring>
#include <portackpt/error.hpp>
#include <portackpt/version.hpp>
#include <stdexcept>
#include <utility>

#include "checkpoint/features.hpp"
#include "checkpoint/metadata.hpp"
#include "hdf5/bytes.hpp"

namespace portackpt::checkpoint {

Writer::Writer(std::unique_ptr<io::Sink> sink, const WriteOptions& options)
    : sink_(std::move(sink)), options_(options), file_{{options.block_size}} {
  if (!is_block_size(options.block_size)) {
    throw std::invalid_argument("the block size must be a power of two from 64 bytes to 16 MiB");
  }
  if (options.compress) start_compressing();
}

void Writer::start_compressing() {
  compressor_.emplace(file_.tree, file_.layout, [this](const auto& extents, const auto& progress) {
    append(extents, progress);
  });
}

NodeId Writer::add(Node node) {
  if (file_.root || file_.envelope) throw std::logic_error("nothing can be added after the root");
  try {
    return file_.tree.add(std::move(node));
  } catch (const hdf5::Malformed& error) {
    throw std::invalid_argument(std::string("cannot store ") + error.what());
  }
}

NodeId Writer::add_inline(Dataset dataset, hdf5::Attributes attributes, std::string_view bytes) {
  if (bytes.size() != dataset.size) throw std::invalid_argument("the bytes do not fit the shape");
  dataset.is_inline = true;
  dataset.offset = file_.metadata.size();
  const NodeId id = add({std::move(attributes), {}, std::move(dataset)});
  file_.metadata += bytes;
  return id;
}

NodeId Writer::add_dataset(Dataset dataset, hdf5::Attributes attributes) {
  if (dataset.size == 0) return add_inline(std::move(dataset), std::move(attributes), {});
  const NodeId id = add({std::move(attributes), {}, std::move(dataset)});
  if (!compressor_) {
    file_.layout.add_checksums(file_.tree.dataset(id));
    file_.layout.place(file_.tree.dataset(id));
  }
  file_.awaited.push_back(id);
  return id;
}

NodeId Writer::add_group(std::vector<Child> children, hdf5::Attributes attributes) {
  if (const auto order = explicit_order(children)) {
    check_limit(order->size(), kMaxMetadataSize, "bytes of names in one group");
    auto known = file_.orders.find(*order);
    if (known == file_.orders.end()) {
      const auto size = static_cast<std::uint32_t>(order->size());
      const NodeId id = add_inline(make_dataset(DType::string, {}, size), {}, *order);
      known = file_.orders.emplace(*order, id).first;
    }
    children.push_back({std::string(kOrderName), known->second});
  }
  return add({std::move(attributes), std::move(children), std::nullopt});
}

void Writer::set_root(std::vector<Child> children, hdf5::Attributes attributes) {
  if (file_.root || file_.envelope) throw std::logic_error("the root has been set already");
  file_.root = {std::move(attributes), std::move(children), std::nullopt};
  if (compressor_) return;
  add_root();
  if (!data_) head_ = file_.envelope;
}

// Once every dataset has its place.
void Writer::add_root() {
  if (!file_.root) throw std::logic_error("the checkpoint is not complete");
  if (compressor_) compressor_->flush({});
  const bool has_compressed = compressor_ && compressor_->has_compressed();
  compressor_.reset();  // its buffers make way for the metadata
  auto [attributes, children, no_dataset] = *std::exchange(file_.root, std::nullopt);
  const std::uint64_t sums = file_.layout.checksums.size();
  file_.checksums_offset = file_.metadata.size();
  const NodeId table = add_inline(make_dataset(DType::uint32, {sums}),
                                  {{"block_size", static_cast<std::int64_t>(options_.block_size)}},
                                  std::string(4 * sums, '\0'));
  children.push_back({std::string(kChecksumsName), table});
  attributes.insert(attributes.begin(), {{"format", std::string("portackpt")},
                                         {"format_version", std::int64_t{kFormatVersion}},
                                         {"portackpt_version", std::string(PORTACKPT_VERSION)}});
  if (has_compressed) add_feature(attributes, kCompressionFeature);
  add_group(std::move(children), std::move(attributes));
  file_.tree.finish();
  file_.envelope = write_headers(file_.tree, file_.layout.end, file_.metadata);
}

bool Writer::begin_rehearsal() {
  if (!compressor_ || sink_->concurrent() || data_) return false;
  before_rehearsal_ = file_;
  compressor_.emplace(file_.tree, file_.layout, nullptr);
  return true;
}

void Writer::end_rehearsal() {
  if (!before_rehearsal_ || !file_.awaited.empty())
    throw std::logic_error("no rehearsal has ended");
  add_root();
  head_ = file_.envelope;
  file_ = *std::exchange(before_rehearsal_, std::nullopt);
  start_compressing();
}

DataWriter& Writer::data() {
  if (owner_ != io::process_id()) {
    throw Error(ErrorCode::unsupported,
                "this writer was inherited through a fork, and the file is the parent's; make a "
                "writer of its own in each process");
  }
  if (data_) return *data_;
  if (head_) sink_->reserve(head_->end + kSealSize);
  data_ = std::make_unique<DataWriter>(*sink_,
                                       head_ ? write_head(*head_) : std::string(kHeadSize, '\0'),
                                       options_.block_size, options_.durable);
  return *data_;
}

void Writer::append(const std::vector<WriteExtent>& extents, const io::Progress& progress) {
  if (!head_ && !extents.empty()) data().allocate(extents.back().end);
  data().append(extents, progress, file_.layout.checksums);
}

void Writer::write(const std::vector<std::string_view>& pieces, const io::Progress& progress) {
  std::vector<Part> parts;
  parts.reserve(pieces.size());
  for (std::string_view piece : pieces) {
    while (!piece.empty()) {
      if (file_.awaited.empty()) throw std::invalid_argument("more bytes than the datasets hold");
      const std::uint64_t size = file_.tree.dataset(file_.awaited.front()).size;
      parts.push_back({file_.awaited.front(), file_.given, piece.substr(0, size - file_.given)});
      piece.remove_prefix(parts.back().bytes.size());
      file_.given = (file_.given + parts.back().bytes.size()) % size;
      if (file_.given == 0) file_.awaited.pop_front();
    }
  }
  if (compressor_) return compressor_->write(parts, progress);
  std::vector<WriteExtent> extents;
  extents.reserve(parts.size());
  for (const Part& part : parts) {
    const Dataset& dataset = file_.tree.dataset(part.node);
    extents.push_back(extent_of(part, dataset, dataset.offset));
  }
  append(extents, progress);
}

void Writer::commit(const io::Progress& last_chance) {
  if (!file_.awaited.empty() || before_rehearsal_) {
    throw std::logic_error("the checkpoint is not complete");
  }
  if (!file_.envelope) add_root();
  Envelope envelope = file_.envelope.value();
  if (head_ && write_head(*head_) != write_head(envelope)) {
    throw Error(
        ErrorCode::unsupported, "the tensors changed while they were being compressed",
        "stop what changes them during the save, or use save_async, which copies them first");
  }
  const std::vector<std::uint32_t>& sums = file_.layout.checksums;
  if (!sums.empty())
    std::memcpy(&file_.metadata[file_.checksums_offset], sums.data(), 4 * sums.size());
  envelope.metadata_crc = io::crc32c(file_.metadata);
  data().finish(envelope.metadata);
  io::write_all(*sink_, envelope.metadata, file_.metadata);
  io::write_all(*sink_, envelope.end, write_seal(envelope));
  if (!head_) io::write_all(*sink_, 0, write_head(envelope));
  if (options_.durable) sink_->sync();
  if (last_chance) last_chance(0);
  sink_->close();
}

}  // namespace portackpt::checkpoint
