#ifdef __linux__

#include "io/mapped_view.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <csetjmp>
#include <csignal>

#include "io/crc32c.hpp"

namespace portackpt::io {
namespace {

using Action = struct sigaction;

// Mapped pages count as the process's memory, but each release of them interrupts all its threads.
constexpr std::uint64_t kReleasedAtOnce = 16 << 20;

// How many views have the handler. Whoever sets it to kBusy may change `earlier`. It is not a lock,
// which a forked child could wait on for ever.
constexpr int kBusy = -1;
std::atomic<int> guarded{0};
Action earlier;
// Where a thread that is reading a view goes after a fault. The first use of a thread_local may
// allocate, which a handler must not.
pthread_key_t way_out;
const bool kHasKey = pthread_key_create(&way_out, nullptr) == 0;

void on_bus_error(int number, siginfo_t* about, void* context) {
  auto* out = static_cast<sigjmp_buf*>(pthread_getspecific(way_out));
  const bool is_fault = about->si_code > 0 && about->si_code != BUS_MCEERR_AO;
  if (out != nullptr && is_fault) siglongjmp(*out, 1);
  if (earlier.sa_handler == SIG_IGN && !is_fault) return;
  if (earlier.sa_handler == SIG_DFL || earlier.sa_handler == SIG_IGN) {
    static_cast<void>(std::signal(number, SIG_DFL));
    if (!is_fault) static_cast<void>(std::raise(number));  // a fault comes again by itself
  } else if ((earlier.sa_flags & SA_SIGINFO) != 0) {
    earlier.sa_sigaction(number, about, context);
  } else {
    earlier.sa_handler(number);
  }
}

bool has_our_handler() {
  Action current{};
  return sigaction(SIGBUS, nullptr, &current) == 0 && current.sa_sigaction == on_bus_error;
}

bool add_guard() {
  int count = guarded;
  do {
    if (count == kBusy || !kHasKey) return false;
  } while (!guarded.compare_exchange_weak(count, count == 0 ? kBusy : count + 1));
  if (count != 0) return true;
  Action ours{};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK | SA_RESTART;
  const bool is_set = has_our_handler() || (sigaction(SIGBUS, nullptr, &earlier) == 0 &&
                                            sigaction(SIGBUS, &ours, nullptr) == 0);
  guarded = is_set ? 1 : 0;
  return is_set;
}

// A handler that has replaced ours may pass signals on to it. If ours went on top of that one
// again, they would go round in a circle. So the guard then stays busy, and no more views are made.
void remove_guard() {
  int count = guarded;
  while (!guarded.compare_exchange_weak(count, count == 1 ? kBusy : count - 1)) {
  }
  if (count == 1 && has_our_handler() && sigaction(SIGBUS, &earlier, nullptr) == 0) guarded = 0;
}

class MappedView : public View {
 public:
  MappedView(int fd, std::uint64_t size)
      : base_(static_cast<char*>(mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0))),
        size_(size),
        is_guarded_(base_ != MAP_FAILED && add_guard()) {}
  MappedView(const MappedView&) = delete;
  MappedView& operator=(const MappedView&) = delete;
  ~MappedView() override {
    if (is_guarded_) remove_guard();
    if (base_ != MAP_FAILED) munmap(base_, size_);
  }

  // The system ends a process for a fault that its thread has blocked.
  bool is_safe() const override {
    sigset_t blocked;
    return is_guarded_ && pthread_sigmask(SIG_BLOCK, nullptr, &blocked) == 0 &&
           sigismember(&blocked, SIGBUS) == 0 && has_our_handler();
  }

  // Nothing that the jump leaves has a destructor or holds a lock.
  bool read(std::uint64_t offset, char* into, std::size_t size, std::uint32_t* sum) override {
    sigjmp_buf out;
    if (offset > size_ || size > size_ - offset || pthread_setspecific(way_out, &out) != 0) {
      return false;
    }
    if (sigsetjmp(out, 1) != 0) {  // a sanitizer blocks every signal while a handler runs
      pthread_setspecific(way_out, nullptr);
      return false;
    }
    const std::string_view bytes(base_ + offset, size);
    if (into != nullptr) {
      copy_in_bulk(into, bytes, sum);
    } else if (sum != nullptr) {
      *sum = crc32c(bytes);
    }
    pthread_setspecific(way_out, nullptr);
    const std::uint64_t before = bytes_read_.fetch_add(size);
    if (before % kReleasedAtOnce + size >= kReleasedAtOnce) madvise(base_, size_, MADV_DONTNEED);
    return true;
  }

 private:
  char* base_;
  std::uint64_t size_;
  bool is_guarded_;
  std::atomic<std::uint64_t> bytes_read_{0};
};

// How many faults it takes to read a byte, or -1.
long faults_at(View& view, std::uint64_t offset) {
  rusage before{};
  rusage after{};
  char byte = 0;
  if (getrusage(RUSAGE_THREAD, &before) != 0 || !view.read(offset, &byte, 1, nullptr) ||
      getrusage(RUSAGE_THREAD, &after) != 0) {
    return -1;
  }
  return after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt;
}

}  // namespace

std::unique_ptr<View> open_mapped_view(int fd, std::uint64_t size) {
  auto view = std::make_unique<MappedView>(fd, size);
  if (!view->is_safe()) return nullptr;
  return view;
}

// One fault maps a whole piece of the page cache, or 64 KiB of small ones.
bool has_large_pages(int fd, std::uint64_t size, const std::vector<std::uint64_t>& offsets) {
  MappedView view(fd, size);
  if (!view.is_safe()) return false;
  constexpr std::uint64_t kLarge = 256 << 10;
  const std::size_t samples = std::min<std::size_t>(offsets.size(), 8);
  for (std::size_t i = 0, small = 0; i < samples; ++i) {
    const std::uint64_t at =
        round_down(offsets[(2 * i + 1) * offsets.size() / samples / 2], kLarge);
    const bool is_large = faults_at(view, at) > 0 && faults_at(view, at + kLarge - 1) == 0;
    if (!is_large && ++small > samples / 4) return false;
  }
  return true;
}

}  // namespace portackpt::io

#endif
