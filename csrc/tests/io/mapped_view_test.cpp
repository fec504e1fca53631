#ifdef __linux__

#include "io/mapped_view.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <thread>

#include "io/crc32c.hpp"
#include "io/descriptor.hpp"
#include "io/parallel.hpp"
#include "tests/check.hpp"
#include "tests/scratch.hpp"

namespace portackpt::tests {
namespace {

constexpr std::size_t kSize = 1 << 20;

struct Viewed {
  Scratch scratch;
  std::string bytes = noise(kSize);
  std::string path = scratch / "a";
  io::Descriptor file{(overwrite(path, bytes), path), O_RDONLY};

  std::unique_ptr<io::View> open() const { return io::open_mapped_view(file.fd(), kSize); }
  void cut(off_t size) const { CHECK(truncate(path.c_str(), size) == 0); }
};

bool can_sum(io::View& view, std::uint64_t offset) {
  std::uint32_t sum = 0;
  return view.read(offset, nullptr, 1000, &sum);
}

using Handler = void (*)(int);

Handler handler() {
  struct sigaction current {};
  sigaction(SIGBUS, nullptr, &current);
  return current.sa_handler;
}

void set_handler(Handler next) { static_cast<void>(std::signal(SIGBUS, next)); }

// The exit status, or minus the signal. What the child does to its signals stays there.
int in_child(const std::function<int()>& body) {
  static_cast<void>(std::fflush(nullptr));
  const pid_t child = fork();
  if (child == 0) _exit(body());
  int status = 0;
  waitpid(child, &status, 0);
  return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace

TEST(a_view_copies_and_sums_and_leaves_the_handler_as_it_was) {
  const Viewed viewed;
  const Handler before = handler();
  std::unique_ptr<io::View> view = viewed.open();
  std::string copy(kSize - 3, '\0');
  std::uint32_t sum = 0;
  CHECK(view->read(3, copy.data(), copy.size(), &sum));
  CHECK(copy == viewed.bytes.substr(3) && sum == io::crc32c(copy));
  CHECK(view->read(0, copy.data(), 9, nullptr));
  CHECK(copy.substr(0, 9) == viewed.bytes.substr(0, 9));
  CHECK(!can_sum(*view, kSize - 999));
  CHECK(viewed.open() != nullptr && view->is_safe());  // the last one to go takes the guard
  view.reset();
  CHECK(handler() == before);
}

TEST(a_view_of_a_file_that_is_cut_short_fails_on_every_thread) {
  const Viewed viewed;
  const std::unique_ptr<io::View> view = viewed.open();
  CHECK(can_sum(*view, kSize / 2));
  viewed.cut(kSize / 2);
  const auto task = [&](std::size_t index, std::size_t /*worker*/) {
    const std::unique_ptr<io::View> own = viewed.open();
    CHECK(view->is_safe() && can_sum(*view, index) && !can_sum(*view, kSize / 2 + index));
    std::string copy(kSize, '\0');
    CHECK(own != nullptr && !own->read(0, copy.data(), kSize, nullptr));
    return std::uint64_t{0};
  };
  io::run_parallel(40, 4, task, {});
}

TEST(a_thread_that_blocks_the_signal_may_not_read_a_view) {
  const Viewed viewed;
  const std::unique_ptr<io::View> view = viewed.open();
  bool is_safe = true;
  std::thread([&] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    is_safe = view->is_safe();
  }).join();
  CHECK(!is_safe && view->is_safe());
}

TEST(a_signal_that_is_not_a_views_has_its_usual_effect) {
  const Viewed viewed;
  const auto* other =
      static_cast<volatile char*>(mmap(nullptr, kSize, PROT_READ, MAP_SHARED, viewed.file.fd(), 0));
  viewed.cut(0);
  const auto outcome_with = [&](Handler earlier, bool is_fault) {
    return in_child([&] {
      set_handler(earlier);
      const std::unique_ptr<io::View> view = viewed.open();
      if (can_sum(*view, 0)) return 1;
      return is_fault ? int{*other} : std::raise(SIGBUS);
    });
  };
  for (const bool is_fault : {false, true}) {
    CHECK(outcome_with(SIG_DFL, is_fault) == -SIGBUS);
    CHECK(outcome_with(SIG_IGN, is_fault) == (is_fault ? -SIGBUS : 0));
    CHECK(outcome_with([](int) { _exit(7); }, is_fault) == 7);
  }
  munmap(const_cast<char*>(other), kSize);
}

TEST(a_handler_that_comes_later_stays_and_ends_the_use_of_views) {
  const Viewed viewed;
  CHECK(in_child([&] {
          const Handler later = [](int) { _exit(7); };
          std::unique_ptr<io::View> view = viewed.open();
          set_handler(later);
          if (view->is_safe()) return 1;
          view.reset();
          return viewed.open() == nullptr && handler() == later ? 0 : 2;
        }) == 0);
}

}  // namespace portackpt::tests

#endif
