#include <algorithm>

#include "tests/checkpoint/blobs.hpp"
#include "tests/codec/samples.hpp"

namespace portackpt::tests {
namespace {

using checkpoint::Chunks;
using checkpoint::Dataset;
using checkpoint::make_dataset;

struct Tensors {
  std::vector<Dataset> datasets;
  Blobs blobs;

  Tensors& add(DType dtype, const hdf5::Shape& shape, bool is_noise = false) {
    const Dataset& dataset = datasets.emplace_back(make_dataset(dtype, shape));
    const auto seed = static_cast<unsigned>(datasets.size());
    blobs.push_back(is_noise ? noise(dataset.size, seed)
                             : compressible(dataset.size, dataset.item_size, seed));
    return *this;
  }
};

// The first, third and last are worth compressing.
Tensors mixed() {
  Tensors tensors;
  tensors.add(DType::float32, {7, 1001}).add(DType::uint8, {9000}, true);
  tensors.add(DType::bfloat16, {2, 3, 4500}).add(DType::float32, {0}).add(DType::int64, {3});
  return tensors.add(DType::uint8, {20'001});
}

class Saving : public checkpoint::Writer {
 public:
  Saving(FakeDisk& disk, const Tensors& tensors, std::uint64_t block_size = 4096)
      : Writer(io::replace_atomically(disk, kPath), {true, block_size, true}) {
    std::vector<checkpoint::Child> children;
    for (const Dataset& dataset : tensors.datasets) {
      children.push_back({std::to_string(children.size()), add_dataset(dataset, {})});
    }
    set_root(children, {});
  }

  void write_whole(const Blobs& blobs) { write({blobs.begin(), blobs.end()}, {}); }

  // Each piece is gone after its call, as the caller's buffer may be.
  void write_in_pieces(const Blobs& blobs, std::size_t piece, const io::Progress& progress = {}) {
    std::string all;
    for (const std::string& blob : blobs) all += blob;
    for (std::size_t at = 0; at < all.size(); at += piece) {
      std::string bytes = all.substr(at, piece);
      write({bytes}, progress);
      bytes.assign(bytes.size(), '?');
    }
  }
};

void save(FakeDisk& disk, const Tensors& tensors, std::uint64_t block_size = 4096) {
  Saving saving(disk, tensors, block_size);
  if (saving.begin_rehearsal()) {
    saving.write_whole(tensors.blobs);
    saving.end_rehearsal();
  }
  saving.write_whole(tensors.blobs);
  saving.commit();
}

// A writer that sees only a part of a dataset compresses it, however small it is.
void save_in_pieces(FakeDisk& disk, const Tensors& tensors, std::size_t piece,
                    std::uint64_t block_size = 4096) {
  Saving saving(disk, tensors, block_size);
  std::uint64_t reported = 0;
  saving.write_in_pieces(tensors.blobs, piece, [&](std::uint64_t bytes) { reported += bytes; });
  saving.commit();
  for (const std::string& blob : tensors.blobs) reported -= blob.size();
  CHECK(reported == 0);
}

// A letter for each dataset: `c` if it is compressed.
std::string layouts(FakeDisk& disk) {
  const checkpoint::Reader reader(disk.open(kPath));
  std::string letters;
  for (checkpoint::NodeId id = 0; id + 1 < reader.tree().root().children.size(); ++id) {
    letters += reader.dataset(id).chunks ? 'c' : '-';
  }
  CHECK(reader.features().count("compression") == (letters.find('c') != letters.npos));
  return letters;
}

}  // namespace

TEST(only_what_gains_is_compressed_and_all_comes_back) {
  const Tensors tensors = mixed();
  for (const std::uint64_t block_size : {4096, 256 << 10}) {
    FakeDisk disk, plain;
    save(disk, tensors, block_size);
    save_blobs(plain, tensors.blobs, block_size);
    CHECK(layouts(disk) == "c-c--c" && load_blobs(disk) == tensors.blobs);
    CHECK(disk.bytes(kPath).size() < plain.bytes(kPath).size() * 4 / 5);
    const checkpoint::Reader ours(disk.open(kPath)), theirs(plain.open(kPath));
    CHECK(ours.checksums(ours.dataset(2)) == theirs.checksums(theirs.dataset(2)));
  }
}

TEST(a_file_in_which_nothing_compresses_is_the_plain_file) {
  Tensors tensors;
  tensors.add(DType::uint8, {300'000}, true).add(DType::uint8, {100});
  FakeDisk disk, plain;
  save(disk, tensors);
  save_blobs(plain, tensors.blobs, 4096);
  CHECK(disk.bytes(kPath) == plain.bytes(kPath));
}

TEST(data_to_compress_may_come_in_any_pieces) {
  const Tensors tensors = mixed();
  for (const std::size_t piece : {61, 4004, 4096, 28'028, 50'001}) {
    FakeDisk disk;
    save_in_pieces(disk, tensors, piece);
    CHECK(layouts(disk)[2] == 'c' && load_blobs(disk) == tensors.blobs);
  }
}

TEST(rounds_that_overlap_give_the_same_bytes_on_every_way_to_the_disk) {
  Tensors tensors;
  tensors.add(DType::bfloat16, {1100, 1000}).add(DType::uint8, {1000}, true);
  tensors.add(DType::uint8, {2'000'001}, true);
  std::string first;
  for (const bool direct : {false, true}) {
    for (const std::size_t piece : {700'001, 2'300'000}) {
      FakeDisk disk;
      disk.direct = direct;
      disk.cached = piece == 700'001;
      save_in_pieces(disk, tensors, piece, 256 << 10);
      if (first.empty()) first = disk.bytes(kPath);
      CHECK(layouts(disk) == "c-c" && disk.bytes(kPath) == first);
      CHECK(load_blobs(disk) == tensors.blobs);
    }
  }
}

// Tiny chunks of wide elements take the most room in a round.
TEST(one_call_may_take_several_rounds_and_an_index_three_levels) {
  Tensors tensors;
  tensors.add(DType::complex128, {66'001});
  FakeDisk disk;
  Saving saving(disk, tensors, 64);
  saving.write({tensors.blobs[0].substr(0, 1), tensors.blobs[0].substr(1)}, {});
  saving.commit();
  CHECK(layouts(disk) == "c" && load_blobs(disk) == tensors.blobs);
}

TEST(after_a_rehearsal_the_same_file_is_written_front_to_back) {
  const Tensors tensors = mixed();
  FakeDisk disk, stream;
  stream.concurrent = false;
  save(disk, tensors);
  save(stream, tensors);
  CHECK(stream.written_in_order && stream.bytes(kPath) == disk.bytes(kPath));
  CHECK(!Saving(disk, tensors).begin_rehearsal());
}

TEST(data_that_changes_after_the_rehearsal_is_an_error_or_is_saved_as_it_is_now) {
  const Tensors tensors = mixed();
  FakeDisk disk;
  disk.concurrent = false;
  disk.put(kPath, "old");
  const auto save_changed = [&](const Blobs& changed) {
    Saving saving(disk, tensors);
    CHECK(saving.begin_rehearsal());
    saving.write_whole(tensors.blobs);
    saving.end_rehearsal();
    saving.write_whole(changed);
    saving.commit();
  };
  for (const std::string& other : {std::string(5000, '\0'), noise(5000)}) {
    Blobs changed = tensors.blobs;
    changed[2].replace(0, other.size(), other);
    CHECK_FAILS("unsupported", "tensors changed", save_changed(changed));
    CHECK(disk.file_count() == 1 && disk.bytes(kPath) == "old");
  }
  Blobs same_size = tensors.blobs;
  std::reverse(same_size[5].begin(), same_size[5].begin() + 100);
  save_changed(same_size);
  CHECK(same_size != tensors.blobs && load_blobs(disk) == same_size);
}

TEST(every_slice_reads_only_the_chunks_that_it_spans) {
  // Chunks of whole rows, of parts of a row, and of rows along an inner axis; each with padding.
  for (const hdf5::Shape& shape : {hdf5::Shape{53, 50}, {3, 901}, {2, 41, 30}}) {
    Tensors tensors;
    const std::string& blob = tensors.add(DType::int16, shape).blobs[0];
    FakeDisk disk;
    save_in_pieces(disk, tensors, 1000, 1024);
    const checkpoint::Reader reader(disk.open(kPath));
    const Chunks& chunks = *reader.dataset(0).chunks;
    CHECK(chunks.count() == 6 && chunks.size(5).used < chunks.size(5).padded);
    // Each end of each chunk, the bytes beside it, and each end of a block.
    std::vector<std::pair<std::uint64_t, std::size_t>> places;
    for (std::size_t chunk = 0; chunk < chunks.count(); ++chunk) {
      const std::uint64_t begin = chunks.start(chunk), end = chunks.start(chunk + 1);
      for (const std::uint64_t at : {begin, begin + 1, io::round_up(begin, 1024), end - 1}) {
        if (at < end) places.emplace_back(at, chunk);
      }
    }
    checkpoint::ReadOptions options;
    for (const auto& [start, first] : places) {
      for (const auto& [last_byte, last] : places) {
        if (last_byte < start) continue;
        Exact slice(last_byte + 1 - start);
        disk.bytes_read = 0;
        options.verify = !options.verify;
        CHECK(reader.read({{0, start, slice.view().size(), slice.data()}}, options).empty());
        CHECK(slice.view() == blob.substr(start, slice.view().size()));
        CHECK(disk.bytes_read == chunks.bounds[last + 1] - chunks.bounds[first]);
      }
    }
  }
}

TEST(a_flip_of_any_stored_byte_fails_its_chunk_alone_even_without_verify) {
  Tensors tensors;
  const std::string& blob = tensors.add(DType::int16, {1201}).blobs[0];
  FakeDisk disk;
  save_in_pieces(disk, tensors, 1000, 2048);
  const checkpoint::Reader reader(disk.open(kPath));
  const Chunks& chunks = *reader.dataset(0).chunks;
  const std::string sound = disk.bytes(kPath);
  for (std::uint64_t at = chunks.bounds[0]; at < chunks.bounds[2]; ++at) {
    disk.bytes(kPath) = flipped(sound, 8 * at + at % 8);
    std::string expected = blob;
    const std::size_t chunk = at < chunks.bounds[1] ? 0 : 1;
    expected.replace(chunks.start(chunk), chunks.size(chunk).used, chunks.size(chunk).used, '?');
    for (const bool verify : {false, true}) {
      checkpoint::ReadOptions options;
      options.verify = verify;
      Exact memory(blob.size());
      CHECK(reader.read({{0, 0, blob.size(), memory.data()}}, options).size() == 1);
      CHECK(memory.view() == expected);
    }
  }
}

TEST(whichever_call_of_a_compressed_save_fails_the_old_file_stays) {
  Tensors tensors;
  tensors.add(DType::bfloat16, {300'000}).add(DType::uint8, {10});
  // The second round is being encoded while the first is written.
  const auto attempt = [&](FakeDisk& disk) {
    disk.largest_transfer = 100'000;
    disk.put(kPath, "old");
    save_in_pieces(disk, tensors, 300'000, 4096);
  };
  FakeDisk sound;
  attempt(sound);
  for (std::size_t call = 1; call <= sound.calls.size(); ++call) {
    FakeDisk disk;
    disk.failing_call = call;
    CHECK_FAILS("errno " + std::to_string(EIO), "", attempt(disk));
    const bool renamed = sound.calls[call - 1] == "sync_directory";
    CHECK(disk.file_count() == 1 && disk.bytes(kPath) == (renamed ? sound.bytes(kPath) : "old"));
  }
}

}  // namespace portackpt::tests
