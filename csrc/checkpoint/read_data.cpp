#include "checkpoint/read_data.hpp"

#include <chrono>
#include <cstring>

#include "checkpoint/bfloat16.hpp"
#include "checkpoint/envelope.hpp"
#include "checkpoint/requests.hpp"

namespace portackpt::checkpoint {
namespace {

constexpr std::uint64_t kWorthItsOwnCall = 64 << 10;
constexpr auto kSlowRead = std::chrono::milliseconds(100);
constexpr std::uint64_t kLargeRead = 4 << 20;
constexpr std::uint64_t kLongRun = 16 << 20;
constexpr std::uint64_t kWorthDirectIo = 2 << 20;

// Pieces that lie close together in the file, in order and without overlap.
struct Task {
  const ReadExtent* first;
  const ReadExtent* last;
  std::uint64_t begin() const { return first->begin; }
  std::uint64_t end() const { return last->end; }
};

std::vector<ReadExtent> cut_into_pieces(const std::vector<ReadExtent>& extents,
                                        std::uint64_t task_size, bool to_bfloat16) {
  std::vector<ReadExtent> pieces;
  pieces.reserve(extents.size());
  for (const ReadExtent& extent : extents) {
    for (std::uint64_t at = extent.begin; at < extent.end; at += task_size) {
      ReadExtent& piece = pieces.emplace_back(extent);
      piece.begin = at;
      piece.end = std::min(at + task_size, extent.end);
      if (piece.memory != nullptr) piece.memory += (at - extent.begin) / (to_bfloat16 ? 2 : 1);
    }
  }
  std::sort(pieces.begin(), pieces.end(),
            [](const ReadExtent& a, const ReadExtent& b) { return a.begin < b.begin; });
  return pieces;
}

std::vector<Task> group_into_tasks(const std::vector<ReadExtent>& pieces, const ReadPlan& plan) {
  std::vector<Task> tasks;
  for (const ReadExtent& piece : pieces) {
    if (!tasks.empty() && piece.begin >= tasks.back().end() &&
        piece.begin - tasks.back().end() <= plan.largest_gap &&
        piece.end - tasks.back().begin() <= plan.request_size) {
      tasks.back().last = &piece;
    } else {
      tasks.push_back({&piece, &piece});
    }
  }
  return tasks;
}

// Beside the tensors that are made of it, and with as much again to spare.
bool fits_in_memory(io::Source& source) {
  return source.size() <= io::available_memory().value_or(0) / 3;
}

class TaskReader {
 public:
  TaskReader(io::Source& source, const Task& task, std::uint64_t block_size, PartialSums* sums,
             io::WorkerBuffers& buffers, std::size_t worker, bool to_bfloat16,
             Differences* differences)
      : source_(source),
        task_(task),
        next_(task.first),
        block_size_(block_size),
        sums_(sums),
        buffers_(buffers),
        worker_(worker),
        to_bfloat16_(to_bfloat16),
        differences_(differences) {}

  // From memory, small reads are best: the checksum then finds its bytes in the processor's cache.
  // Readahead makes a disk look the same. Where a read has to wait even so, the next ones are
  // large.
  void read_cached() {
    using Clock = std::chrono::steady_clock;
    std::uint64_t step = kPieceSize;
    for (std::uint64_t begin = 0, end = 0; next_ <= task_.last; begin = end) {
      begin = std::max(begin, next_->begin);
      end = std::min(begin + step, task_.end());
      if (step == kPieceSize && next_->end - begin >= kWorthItsOwnCall)
        end = std::min(end, next_->end);
      char* window = window_for(begin, end, step);
      const auto started = Clock::now();
      read_present(source_, begin, window, end - begin);
      if (Clock::now() - started > kSlowRead) step = kLargeRead;
      deliver(window, begin, end);
    }
  }

  // From a disk or a network, one large request is best.
  void read_uncached() {
    char* window = window_for(task_.begin(), task_.end(), task_.end() - task_.begin());
    read_present(source_, task_.begin(), window, task_.end() - task_.begin());
    deliver(window, task_.begin(), task_.end());
  }

  bool read_direct() {
    const std::uint64_t begin = io::round_down(task_.begin(), io::kPage);
    const std::uint64_t end = io::round_up(task_.end(), io::kPage);
    char* window = window_for(begin, end, end - begin);
    if (reinterpret_cast<std::uintptr_t>(window) % io::kPage != 0) {
      window = buffer(end - begin);
    }
    if (end > source_.size() || !source_.read_direct(begin, window, end - begin)) return false;
    deliver(window, begin, end);
    return true;
  }

 private:
  // The destination itself if it takes the whole range, else a buffer.
  char* window_for(std::uint64_t begin, std::uint64_t end, std::uint64_t buffer_size) {
    const bool takes_bytes = next_->memory != nullptr && differences_ == nullptr;
    if (takes_bytes && next_->begin <= begin && end <= next_->end) {
      return next_->memory + (begin - next_->begin);
    }
    return buffer(buffer_size);
  }

  // Tasks differ a little in size, which is not worth a new buffer each time.
  char* buffer(std::uint64_t size) { return buffers_.get(worker_, io::round_up(size, kPieceSize)); }

  void deliver(const char* window, std::uint64_t begin, std::uint64_t end) {
    for (; next_ <= task_.last && next_->begin < end; ++next_) {
      const std::uint64_t stop = std::min(end, next_->end);
      for (std::uint64_t at = std::max(begin, next_->begin); at < stop; at += kPieceSize) {
        const std::string_view bytes(window + (at - begin), std::min(kPieceSize, stop - at));
        if (sums_ != nullptr) sums_->add(*next_, block_size_, at, bytes);
        if (next_->memory == nullptr) continue;
        if (to_bfloat16_) {
          if (round_to_bfloat16(bytes, next_->memory + (at - next_->begin) / 2)) {
            differences_->add(next_->dataset_begin);
          }
          continue;
        }
        char* destination = next_->memory + (at - next_->begin);
        if (differences_ != nullptr) {
          if (std::string_view(destination, bytes.size()) != bytes) {
            differences_->add(next_->dataset_begin);
          }
        } else if (destination != bytes.data()) {
          std::memcpy(destination, bytes.data(), bytes.size());
        }
      }
      if (next_->end > end) return;
    }
  }

  io::Source& source_;
  const Task& task_;
  const ReadExtent* next_;  // the first piece that is not complete
  std::uint64_t block_size_;
  PartialSums* sums_;
  io::WorkerBuffers& buffers_;
  std::size_t worker_;
  bool to_bfloat16_;
  Differences* differences_;  // null unless this is a comparison
};

}  // namespace

void read_extents(io::Source& source, const std::vector<ReadExtent>& extents,
                  std::uint64_t block_size, const ReadOptions& options,
                  std::vector<std::uint32_t>& sums, Differences& differences) {
  std::uint64_t total = 0;
  for (const ReadExtent& extent : extents) total += extent.end - extent.begin;
  const io::ReadHints hints = source.read_hints();
  ReadPlan plan = plan_reads(hints, total);
  std::vector<ReadExtent> pieces = cut_into_pieces(extents, plan.request_size, options.to_bfloat16);
  std::vector<Task> tasks = group_into_tasks(pieces, plan);
  std::vector<std::uint64_t> middles;
  middles.reserve(tasks.size());
  for (const Task& task : tasks) {
    middles.push_back(task.begin() + (task.end() - task.begin()) / 2);
  }
  const std::vector<bool> cached = source.cached(middles);
  const bool is_warm = std::find(cached.begin(), cached.end(), false) == cached.end();
  const bool direct = !is_warm && total >= kWorthDirectIo &&
                      !(options.keep_cached ? *options.keep_cached : fits_in_memory(source));
  // Readahead fills the page cache fastest behind small reads that go on in order for long.
  const bool reads_ahead =
      !is_warm && !direct && hints.reads_ahead && total > kRequestsInFlight * kLongRun;
  if (reads_ahead) {
    plan.request_size = kLongRun;
    pieces = cut_into_pieces(extents, plan.request_size, options.to_bfloat16);
    tasks = group_into_tasks(pieces, plan);
  }
  const std::size_t cores = io::usable_cores();
  const std::size_t in_flight =
      hints.parallelism != 0 ? plan.in_flight : std::max(cores, plan.in_flight);
  const std::size_t workers = is_warm ? std::min<std::size_t>(cores, 1 + total / kMebibyte)
                                      : io::waiting_threads(in_flight);

  std::vector<PartialSums> partial(tasks.size());
  io::WorkerBuffers buffers(workers);
  const auto run = [&](std::size_t index, std::size_t worker) {
    const Task& task = tasks[index];
    const auto differs = [&](const ReadExtent& each) {
      return differences.has(each.dataset_begin);
    };
    if (options.compares && std::all_of(task.first, task.last + 1, differs))
      return std::uint64_t{0};
    TaskReader reader(source, task, block_size, options.verify ? &partial[index] : nullptr, buffers,
                      worker, options.to_bfloat16,
                      options.compares || options.to_bfloat16 ? &differences : nullptr);
    if (reads_ahead || cached[index]) {
      reader.read_cached();
    } else if (!direct || !reader.read_direct()) {
      reader.read_uncached();
    }
    std::uint64_t bytes = 0;
    for (const ReadExtent* piece = task.first; piece <= task.last; ++piece) {
      bytes += piece->end - piece->begin;
    }
    return bytes;
  };
  io::run_parallel(tasks.size(), workers, run, options.progress);
  for (const PartialSums& part : partial) part.merge_into(sums);
}

}  // namespace portackpt::checkpoint
