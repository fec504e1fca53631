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
constexpr std::uint64_t kWorthAView = 32 << 20;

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
    if (extent.chunk != nullptr) {
      pieces.push_back(extent);
      continue;
    }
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
  std::uint64_t decoded = 0;
  for (const ReadExtent& piece : pieces) {
    decoded += piece.decoded_size();
    if (!tasks.empty() && piece.begin >= tasks.back().end() &&
        piece.begin - tasks.back().end() <= plan.largest_gap &&
        piece.end - tasks.back().begin() <= plan.request_size && decoded <= 4 * plan.request_size) {
      tasks.back().last = &piece;
    } else {
      tasks.push_back({&piece, &piece});
      decoded = piece.decoded_size();
    }
  }
  return tasks;
}

// Beside the tensors that are made of it, and with as much again to spare.
bool fits_in_memory(io::Source& source) {
  return source.size() <= io::available_memory().value_or(0) / 3;
}

// What the tasks of one call share.
struct Job {
  io::Source& source;
  std::uint64_t block_size;
  const ReadOptions& options;
  Differences& differences;
  io::WorkerBuffers windows;
  io::WorkerBuffers decoded;
};

class TaskReader {
 public:
  TaskReader(Job& job, const Task& task, PartialSums& sums, std::size_t worker)
      : job_(job), task_(task), next_(task.first), sums_(sums), worker_(worker) {}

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
      for (const ReadExtent* each = next_; each <= task_.last && each->begin < end; ++each) {
        if (each->chunk != nullptr) end = std::max(end, each->end);
      }
      char* window = window_for(begin, end, std::max(step, end - begin));
      const auto started = Clock::now();
      read_present(job_.source, begin, window, end - begin);
      if (Clock::now() - started > kSlowRead) step = kLargeRead;
      deliver(window, begin, end);
    }
  }

  // If this fails, an ordinary read of the task finds out why.
  bool read_viewed(io::View& view) {
    const auto is_chunk = [](const ReadExtent& each) { return each.chunk != nullptr; };
    if (std::any_of(task_.first, task_.last + 1, is_chunk) || !view.is_safe()) return false;
    PartialSums sums;
    bool is_read = true;
    for (const ReadExtent* piece = task_.first; is_read && piece <= task_.last; ++piece) {
      const std::uint64_t whole = piece->end - piece->begin;
      // The system reports memory that cannot be written, where our own copy would crash.
      if (piece->memory != nullptr && whole >= kWorthItsOwnCall) {
        read_present(job_.source, piece->begin, piece->memory, 1);
      }
      const auto sum_of = [&](std::uint64_t at, std::size_t size) {
        char* into = piece->memory != nullptr ? piece->memory + (at - piece->begin) : nullptr;
        std::uint32_t sum = 0;
        is_read = is_read && view.read(at, into, size, &sum);
        return sum;
      };
      if (job_.options.verify) {
        sums.add(*piece, job_.block_size, piece->begin, piece->end, sum_of);
      } else {
        is_read = view.read(piece->begin, piece->memory, whole, nullptr);
      }
    }
    if (!is_read) return false;
    char last = 0;  // a view does not notice a cut in its last page
    read_present(job_.source, task_.end() - 1, &last, 1);
    sums_ = std::move(sums);
    return true;
  }

  // From a disk or a network, one large request is best.
  void read_uncached() {
    char* window = window_for(task_.begin(), task_.end(), task_.end() - task_.begin());
    read_present(job_.source, task_.begin(), window, task_.end() - task_.begin());
    deliver(window, task_.begin(), task_.end());
  }

  bool read_direct() {
    const std::uint64_t begin = io::round_down(task_.begin(), io::kPage);
    const std::uint64_t end = io::round_up(task_.end(), io::kPage);
    char* window = window_for(begin, end, end - begin);
    if (reinterpret_cast<std::uintptr_t>(window) % io::kPage != 0) {
      window = buffer(end - begin);
    }
    if (end > job_.source.size() || !job_.source.read_direct(begin, window, end - begin))
      return false;
    deliver(window, begin, end);
    return true;
  }

 private:
  bool takes_bytes(const Extent<char>& extent) const {
    return extent.memory != nullptr && !job_.options.to_bfloat16 && !job_.options.compares;
  }

  // The destination itself if it takes the whole range, else a buffer.
  char* window_for(std::uint64_t begin, std::uint64_t end, std::uint64_t buffer_size) {
    if (takes_bytes(*next_) && next_->begin <= begin && end <= next_->end) {
      return next_->memory + (begin - next_->begin);
    }
    return buffer(buffer_size);
  }

  // Tasks differ a little in size, which is not worth a new buffer each time.
  char* buffer(std::uint64_t size) {
    return job_.windows.get(worker_, io::round_up(size, kPieceSize));
  }

  void deliver(const char* window, std::uint64_t begin, std::uint64_t end) {
    for (; next_ <= task_.last && next_->begin < end; ++next_) {
      if (next_->chunk != nullptr) {
        decode(*next_->chunk, {window + (next_->begin - begin), next_->end - next_->begin});
        continue;
      }
      const std::uint64_t stop = std::min(end, next_->end);
      for (std::uint64_t at = std::max(begin, next_->begin); at < stop; at += kPieceSize) {
        const std::string_view bytes(window + (at - begin), std::min(kPieceSize, stop - at));
        if (job_.options.verify) sums_.add(*next_, job_.block_size, at, bytes);
        take(*next_, at, bytes);
      }
      if (next_->end > end) return;
    }
  }

  void decode(const ChunkRead& chunk, std::string_view stored) {
    const auto& [size, checksum, begin, wanted] = chunk;
    const std::uint64_t room = io::round_up(size.used, kPieceSize);
    char* planes = job_.decoded.get(worker_, 2 * room);
    const bool is_whole = wanted.end - wanted.begin == size.used;
    char* elements = is_whole && takes_bytes(wanted) ? wanted.memory : planes + room;
    if (io::crc32c(stored) != checksum || !codec::decompress(stored, size, planes, elements)) {
      return job_.differences.add(wanted.dataset_begin);
    }
    if (job_.options.verify) sums_.add(wanted, job_.block_size, begin, {elements, size.used});
    take(wanted, wanted.begin, {elements + (wanted.begin - begin), wanted.end - wanted.begin});
  }

  void take(const Extent<char>& extent, std::uint64_t at, std::string_view bytes) const {
    if (extent.memory == nullptr) return;
    const ReadOptions& options = job_.options;
    char* destination = extent.memory + (at - extent.begin) / (options.to_bfloat16 ? 2 : 1);
    if (options.to_bfloat16) {
      if (round_to_bfloat16(bytes, destination)) job_.differences.add(extent.dataset_begin);
    } else if (options.compares) {
      if (std::string_view(destination, bytes.size()) != bytes)
        job_.differences.add(extent.dataset_begin);
    } else if (destination != bytes.data()) {
      std::memcpy(destination, bytes.data(), bytes.size());
    }
  }

  Job& job_;
  const Task& task_;
  const ReadExtent* next_;  // the first piece that is not complete
  PartialSums& sums_;
  std::size_t worker_;
};

}  // namespace

void read_extents(io::Source& source, const std::vector<ReadExtent>& extents,
                  std::uint64_t block_size, const ReadOptions& options,
                  std::vector<std::uint32_t>& sums, Differences& differences) {
  std::uint64_t total = 0;
  for (const ReadExtent& extent : extents) total += extent.decoded_size();
  const io::ReadHints hints = source.read_hints();
  ReadPlan plan = plan_reads(hints, total);
  std::vector<ReadExtent> pieces = cut_into_pieces(extents, plan.request_size, options.to_bfloat16);
  std::vector<Task> tasks = group_into_tasks(pieces, plan);
  std::vector<std::uint64_t> middles;
  middles.reserve(tasks.size());
  for (const Task& task : tasks) {
    middles.push_back(task.begin() + (task.end() - task.begin()) / 2);
  }
  // One small read is the same wherever its bytes are, and asking would take longer than reading.
  const bool is_small = tasks.size() == 1 && tasks[0].end() - tasks[0].begin() < kWorthItsOwnCall;
  const std::vector<bool> cached = is_small ? std::vector{true} : source.cached(middles);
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

  const bool may_view = options.may_view && !options.to_bfloat16 && !options.compares;
  const std::unique_ptr<io::View> view =
      may_view && is_warm && total >= kWorthAView ? source.view(middles) : nullptr;

  std::vector<PartialSums> partial(tasks.size());
  Job job{source,
          block_size,
          options,
          differences,
          io::WorkerBuffers(workers),
          io::WorkerBuffers(workers)};
  const auto run = [&](std::size_t index, std::size_t worker) {
    const Task& task = tasks[index];
    const auto differs = [&](const ReadExtent& each) {
      return differences.has(each.dataset_begin);
    };
    if (options.compares && std::all_of(task.first, task.last + 1, differs))
      return std::uint64_t{0};
    TaskReader reader(job, task, partial[index], worker);
    if (reads_ahead || cached[index]) {
      if (!view || !reader.read_viewed(*view)) reader.read_cached();
    } else if (!direct || !reader.read_direct()) {
      reader.read_uncached();
    }
    std::uint64_t bytes = 0;
    for (const ReadExtent* piece = task.first; piece <= task.last; ++piece) {
      bytes += piece->wanted_size();
    }
    return bytes;
  };
  io::run_parallel(tasks.size(), workers, run, options.progress);
  for (const PartialSums& part : partial) part.merge_into(sums);
}

}  // namespace portackpt::checkpoint
