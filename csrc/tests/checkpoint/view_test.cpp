// Reads through a view of a real file, whatever the size of the pages that its cache has here.
#ifdef __linux__

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "io/descriptor.hpp"
#include "io/mapped_view.hpp"
#include "tests/checkpoint/blobs.hpp"
#include "tests/scratch.hpp"

namespace portackpt::tests {
namespace {

constexpr std::size_t kLarge = 32 << 20;

// Blob 0 has kLarge bytes, and blob 1 is short.
struct Stored {
  Stored() {
    std::string large = noise(100'003);
    while (large.size() < kLarge) large += large;
    blobs = {large.substr(0, kLarge), noise(1000)};
    FakeDisk disk;
    save_blobs(disk, blobs, 256 << 10);
    bytes = disk.bytes(kPath);
  }
  Blobs blobs;
  std::string bytes;
};

const Stored& stored() {
  static const Stored once;
  return once;
}

class Viewable : public io::Source {
 public:
  explicit Viewable(const std::string& path)
      : file_(path, O_RDONLY), inner_(io::open_posix_source(path)) {}
  std::uint64_t size() override { return inner_->size(); }
  std::size_t read_some(std::uint64_t offset, char* into, std::size_t size) override {
    if (has_failed) throw io::SystemError(EIO, file_.path());
    const std::size_t got = inner_->read_some(offset, into, size);
    bytes_read += got;
    return got;
  }
  std::vector<bool> cached(const std::vector<std::uint64_t>& offsets) override {
    return std::vector<bool>(offsets.size(), true);
  }
  std::unique_ptr<io::View> view(const std::vector<std::uint64_t>& /*offsets*/) override {
    return io::open_mapped_view(file_.fd(), size());
  }

  std::atomic<std::uint64_t> bytes_read{0};
  bool has_failed = false;

 private:
  io::Descriptor file_;
  std::unique_ptr<io::Source> inner_;
};

struct Opened {
  Scratch scratch;
  std::string path = scratch / "a.h5";
  Viewable* source = new Viewable((overwrite(path, stored().bytes), path));
  checkpoint::Reader reader{std::unique_ptr<io::Source>(source)};
  io::Memory room = io::allocate(kLarge + 1000);

  // The damaged nodes.
  std::vector<checkpoint::NodeId> read(char* into, bool verify, std::size_t size = kLarge) const {
    checkpoint::ReadOptions options;
    options.verify = verify;
    options.may_view = true;
    source->bytes_read = 0;
    std::vector<checkpoint::ReadRequest> requests{{0, 0, size, into}};
    if (size == kLarge) requests.push_back({1, 0, 1000, into != nullptr ? into + size : nullptr});
    return reader.read(requests, options);
  }

  void cut(std::uint64_t size) const { CHECK(truncate(path.c_str(), size) == 0); }
};

}  // namespace

TEST(only_a_large_read_goes_through_a_view_and_it_gives_the_same_bytes) {
  const Opened opened;
  char* room = opened.room.get();
  for (const bool verify : {true, false}) {
    std::fill_n(room, kLarge + 1000, '-');
    CHECK(opened.read(room, verify).empty() && opened.source->bytes_read < 1000);
    CHECK(std::string_view(room, kLarge) == stored().blobs[0]);
    CHECK(std::string_view(room + kLarge, 1000) == stored().blobs[1]);
  }
  CHECK(opened.read(room, false, kLarge - 1).empty() && opened.source->bytes_read == kLarge - 1);

  const io::Descriptor writing(opened.path, O_WRONLY);
  const char other = static_cast<char>(~stored().blobs[0][5000]);
  CHECK(pwrite(writing.fd(), &other, 1, opened.reader.dataset(0).offset + 5000) == 1);
  CHECK(opened.read(nullptr, true) == std::vector<checkpoint::NodeId>{0});
  CHECK(opened.read(room, true) == std::vector<checkpoint::NodeId>{0});

  mprotect(room, kLarge, PROT_READ);
  CHECK_FAILS("errno " + std::to_string(EFAULT), "a.h5", opened.read(room, true));
}

TEST(a_view_that_loses_its_pages_gives_the_error_of_an_ordinary_read) {
  const Opened opened;
  // The first cut is inside the last page that is read, so it causes no fault.
  for (const std::uint64_t size : {opened.reader.dataset(1).offset + 999, std::uint64_t{5 << 20}}) {
    opened.cut(size);
    CHECK_FAILS("corrupt", "while it was being read", opened.read(nullptr, true));
    CHECK_FAILS("corrupt", "while it was being read", opened.read(opened.room.get(), true));
    CHECK_FAILS("corrupt", "while it was being read", opened.read(opened.room.get(), false));
  }
  // To a mapping, a page that the disk cannot deliver is like one that was cut off.
  opened.cut(0);
  opened.source->has_failed = true;
  CHECK_FAILS("errno " + std::to_string(EIO), "a.h5", opened.read(nullptr, true));
}

}  // namespace portackpt::tests

#endif
