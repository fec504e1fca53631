#include "checkpoint/write_data.hpp"

#include <cstring>

#include "checkpoint/requests.hpp"

namespace portackpt::checkpoint {
namespace {

constexpr std::uint64_t kWorthDirectIo = 1 << 20;
constexpr std::uint64_t kBufferedWindow = 512 << 10;
// File systems let one thread at a time into a file's page cache; the others only prepare windows.
constexpr std::size_t kBufferedWorkers = 3;
// A sync cannot be interrupted, so no single one may have much to do.
constexpr std::uint64_t kMostUnsynced = 128 << 20;

}  // namespace

DataWriter::DataWriter(io::Sink& sink, std::string head, std::uint64_t block_size, bool durable)
    : sink_(sink), block_size_(block_size), durable_(durable), held_(std::move(head)) {}

std::uint64_t DataWriter::gather(const std::vector<WriteExtent>& extents, std::uint64_t begin,
                                 std::uint64_t end, char* window, PartialSums& sums) const {
  std::uint64_t at = begin;
  std::uint64_t data = 0;
  if (begin == written_) at += held_.copy(window, held_.size());
  auto extent = std::partition_point(extents.begin(), extents.end(),
                                     [&](const WriteExtent& each) { return each.end <= begin; });
  for (; extent != extents.end() && extent->begin < end; ++extent) {
    if (at < extent->begin) std::memset(window + (at - begin), 0, extent->begin - at);
    const std::uint64_t stop = std::min(end, extent->end);
    for (at = std::max(at, extent->begin); at < stop;) {
      const std::uint64_t size = std::min(kPieceSize, stop - at);
      char* piece = window + (at - begin);
      std::memcpy(piece, extent->memory + (at - extent->begin), size);
      sums.add(*extent, block_size_, at, {piece, size});
      at += size;
      data += size;
    }
  }
  std::memset(window + (at - begin), 0, end - at);
  return data;
}

void DataWriter::write_buffered(std::uint64_t offset, std::string_view bytes) {
  io::write_all(sink_, offset, bytes);
  if (!durable_) return;
  const std::lock_guard<std::mutex> others_wait(unsynced_mutex_);
  unsynced_ += bytes.size();
  if (unsynced_ < kMostUnsynced) return;
  unsynced_ = 0;
  sink_.sync();
}

// File systems let only one direct write at a time make a file longer.
void DataWriter::allocate(std::uint64_t end) {
  if (sink_.concurrent() && end - written_ >= kWorthDirectIo)
    sink_.allocate(written_, end - written_);
}

void DataWriter::append(const std::vector<WriteExtent>& extents, const io::Progress& progress,
                        std::vector<std::uint32_t>& sums) {
  if (extents.empty()) return;
  const std::uint64_t end = extents.back().end;
  // A durable file has to reach the disk anyway, so the page cache would only be a detour.
  const bool direct = durable_ && sink_.concurrent() && end - written_ >= kWorthDirectIo;
  const std::uint64_t window_size = direct ? request_size(end - written_) : kBufferedWindow;
  const std::size_t workers = !sink_.concurrent() ? 1
                              : direct            ? io::waiting_threads(kRequestsInFlight)
                                                  : std::min(io::usable_cores(), kBufferedWorkers);
  const std::uint64_t base = io::round_down(written_, window_size);
  std::vector<PartialSums> partial(block_count(end - base, window_size));
  std::string rest;

  const auto write_window = [&](std::size_t index, std::size_t worker) {
    const std::uint64_t begin = std::max(written_, base + index * window_size);
    const std::uint64_t stop = std::min(end, base + (index + 1) * window_size);
    char* window = buffers_.get(worker, window_size);
    const std::uint64_t data = gather(extents, begin, stop, window, partial[index]);
    const std::string_view pages(window, io::round_down(stop - begin, io::kPage));
    if (!direct || pages.empty() || !sink_.write_direct(begin, pages)) {
      write_buffered(begin, pages);
    }
    if (stop == end) rest.assign(window + pages.size(), window + (stop - begin));
    return data;
  };
  io::run_parallel(partial.size(), workers, write_window, progress);
  for (const PartialSums& part : partial) part.merge_into(sums);
  written_ = end - rest.size();
  held_ = std::move(rest);
}

void DataWriter::finish(std::uint64_t end) {
  held_.resize(end - written_);
  io::write_all(sink_, written_, held_);
}

}  // namespace portackpt::checkpoint
