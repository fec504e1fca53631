#include "checkpoint/compressor.hpp"

#include <future>
#include <utility>

namespace portackpt::checkpoint {
namespace {

constexpr std::uint64_t kRoundSize = 32 << 20;
constexpr std::uint64_t kSampleSize = 16 << 10;
constexpr std::uint64_t kSampleSpots = 64;
// The format limits the inline values, but allows each dataset's header about this much more.
constexpr std::uint64_t kFreeIndexSize = 4096;
constexpr std::uint64_t kMostIndexBytes = kBaseInlineSize / 4 * 3;

std::size_t workers_for(std::uint64_t bytes) {
  return std::min<std::size_t>(io::usable_cores(), 1 + bytes / kPieceSize);
}

// Bytes that stay as they are can be mapped, and load faster.
bool pays_to_compress(std::string_view bytes, std::size_t item_size, std::uint64_t index_size,
                      io::WorkerBuffers& scratch, std::size_t worker) {
  const std::uint64_t size = std::min<std::uint64_t>(bytes.size(), kSampleSize);
  char* sample = scratch.get(worker, 2 * kSampleSize);
  if (size == bytes.size()) bytes.copy(sample, size);
  constexpr std::uint64_t kSpot = kSampleSize / kSampleSpots;
  const std::uint64_t step = bytes.size() / kSampleSpots;
  for (std::uint64_t spot = 0; size < bytes.size() && spot < kSampleSpots; ++spot) {
    // The places are uneven, or they might all lie in the same columns of a matrix.
    const std::uint64_t at = spot * step + spot * 2654435761 % (step - kSpot + 1);
    bytes.copy(sample + spot * kSpot, kSpot, io::round_down(at, item_size));
  }
  const std::uint64_t stored =
      codec::compressed_size(sample, {item_size, size, size}, sample + size);
  return stored < size && bytes.size() / size * (size - stored) > index_size + bytes.size() / 50;
}

}  // namespace

// A dataset of which only a part is at hand cannot be judged, and chunks cost it next to nothing.
void Compressor::choose_layouts(const std::vector<Part>& parts) {
  std::vector<std::shared_ptr<Chunks>> chosen(parts.size());
  const auto choose = [&](std::size_t index, std::size_t worker) {
    const Part& part = parts[index];
    const Dataset& dataset = tree_.dataset(part.node);
    if (part.start != 0 || !Chunks::can_cut(dataset)) return 0;
    Chunks chunks(dataset, Chunks::choose_shape(dataset, layout_.block_size));
    if (chunks.index_size() >= dataset.size) return 0;
    if (part.bytes.size() < dataset.size ||
        pays_to_compress(part.bytes, dataset.item_size, chunks.index_size(), scratch_, worker)) {
      chosen[index] = std::make_shared<Chunks>(std::move(chunks));
    }
    return 0;
  };
  io::run_parallel(parts.size(), workers_for(parts.size() * kSampleSize), choose, {});
  for (std::size_t index = 0; index < parts.size(); ++index) {
    if (parts[index].start != 0) continue;
    Dataset& dataset = tree_.dataset(parts[index].node);
    if (chosen[index]) {
      index_bytes_ += std::max(chosen[index]->index_size(), kFreeIndexSize) - kFreeIndexSize;
      if (index_bytes_ <= kMostIndexBytes) dataset.chunks = std::move(chosen[index]);
      has_compressed_ = has_compressed_ || dataset.chunks;
    }
    layout_.add_checksums(dataset);
  }
}

void Compressor::write(const std::vector<Part>& parts, const io::Progress& progress) {
  choose_layouts(parts);
  for (const Part& part : parts) {
    if (tree_.dataset(part.node).chunks) {
      add_chunks(part, progress);
    } else {
      filling_.units.push_back({part});
      filling_.other_bytes += part.bytes.size();
    }
  }
  turn(progress);
  // Chunks alone are ours now, and can wait to be written beside the next call's encoding.
  if (encoded_.other_bytes > 0) flush(progress);
}

void Compressor::add_chunks(Part part, const io::Progress& progress) {
  const Chunks& chunks = *tree_.dataset(part.node).chunks;
  while (!part.bytes.empty()) {
    const std::uint64_t chunk = chunks.holding(part.start);
    const codec::ChunkSize size = chunks.size(chunk);
    std::string_view bytes = part.bytes.substr(0, size.used - begun_.size());
    part.start += bytes.size();
    part.bytes.remove_prefix(bytes.size());
    if (filling_.room + codec::room_for(size) > kRoundSize) turn(progress);
    if (bytes.size() < size.used) {
      if (begun_.append(bytes).size() < size.used) return;
      bytes = filling_.joined.emplace_back(std::exchange(begun_, {}));
    }
    filling_.units.push_back({{part.node, chunks.start(chunk), bytes}, filling_.room});
    filling_.room += io::round_up(codec::room_for(size), 64);
    filling_.chunk_bytes += size.used;
  }
}

void Compressor::turn(const io::Progress& progress) {
  if (filling_.units.empty()) return;
  const bool overlaps = filling_.room > kPieceSize && !encoded_.units.empty();
  const auto either = std::launch::async | std::launch::deferred;
  auto encoding = std::async(overlaps ? either : std::launch::deferred, [&] { encode(filling_); });
  flush(progress);
  encoding.get();
  encoded_ = std::exchange(filling_, {});
  if (progress) progress(encoded_.chunk_bytes);
}

// A chunk is copied first, so that its checksums hold even if another thread is changing it.
void Compressor::encode(Round& round) {
  const std::uint64_t room = round.room > kRoundSize / 8 ? kRoundSize + 64 : round.room;
  char* buffer = append_ ? rounds_.get(turns_++ % 2, room) : nullptr;
  const auto encode_one = [&](std::size_t index, std::size_t worker) {
    Unit& unit = round.units[index];
    const Dataset& dataset = tree_.dataset(unit.part.node);
    if (!dataset.chunks) return 0;
    const codec::ChunkSize size = dataset.chunks->size(dataset.chunks->holding(unit.part.start));
    char* copy = scratch_.get(worker, 2 * layout_.block_size);
    if (!append_) {
      unit.stored_size = codec::compressed_size(unit.part.bytes.data(), size, copy);
      return 0;
    }
    unit.part.bytes.copy(copy, size.used);
    unit.sums.add(extent_of(unit.part, dataset, 0), layout_.block_size, unit.part.start,
                  {copy, size.used});
    unit.stored = buffer + unit.slot;
    unit.stored_size = codec::compress(copy, size, copy + size.used, buffer + unit.slot);
    unit.checksum = io::crc32c({unit.stored, unit.stored_size});
    return 0;
  };
  io::run_parallel(round.units.size(), workers_for(round.room), encode_one, {});
}

void Compressor::flush(const io::Progress& progress) {
  std::vector<WriteExtent> extents;
  for (const Unit& unit : encoded_.units) {
    Dataset& dataset = tree_.dataset(unit.part.node);
    if (unit.part.start == 0) layout_.place(dataset);
    if (!dataset.chunks) {
      extents.push_back(extent_of(unit.part, dataset, dataset.offset));
      continue;
    }
    std::vector<std::uint64_t>& bounds = dataset.chunks->bounds;
    if (bounds.empty()) bounds.push_back(dataset.offset);
    const std::uint64_t blocks = block_count(dataset.size, layout_.block_size);
    layout_.checksums[dataset.first_block + blocks + bounds.size() - 1] = unit.checksum;
    unit.sums.merge_into(layout_.checksums);
    layout_.end += unit.stored_size;
    extents.push_back({bounds.back(), layout_.end, unit.stored, 0, 0, kNoSums});
    bounds.push_back(layout_.end);
  }
  // Chunks have been reported when they were encoded.
  const auto report = [&](std::uint64_t bytes) {
    bytes = std::min(bytes, encoded_.other_bytes);
    encoded_.other_bytes -= bytes;
    if (progress) progress(bytes);
  };
  if (append_) append_(extents, report);
  encoded_ = {};
}

}  // namespace portackpt::checkpoint
