#include "hdf5/bytes.hpp"
#include "tests/checkpoint/blobs.hpp"

namespace portackpt::tests {
namespace {

std::string sound_file(const hdf5::Attributes& root_attributes = {}) {
  FakeDisk disk;
  checkpoint::Writer writer = writer_on(disk);
  writer.set_root({add_blob(writer, noise(100)), add_blob(writer, noise(3))}, root_attributes);
  writer.write({noise(100), noise(3)}, {});
  writer.commit();
  return disk.bytes(kPath);
}

Blobs load(const std::string& file) {
  FakeDisk disk;
  disk.put(kPath, file);
  return load_blobs(disk);
}

checkpoint::Envelope envelope_of(const std::string& file) {
  FakeDisk disk;
  disk.put(kPath, file);
  return checkpoint::read_envelope(*disk.open(kPath));
}

// As a faulty writer would have left it: wrong, but with checksums that hold.
std::string resealed(const std::string& file, checkpoint::Envelope envelope) {
  const std::string body = file.substr(0, envelope.end);
  envelope.metadata_crc = io::crc32c(body.substr(envelope.metadata));
  return body + checkpoint::write_seal(envelope);
}

std::string edited(std::string file, const std::string& from, const std::string& to) {
  const checkpoint::Envelope envelope = envelope_of(file);
  file.replace(file.find(from, envelope.headers), from.size(), to);
  return resealed(file, envelope);
}

std::string u64(std::uint64_t value) {
  std::string bytes;
  hdf5::put<std::uint64_t>(bytes, value);
  return bytes;
}

}  // namespace

TEST(every_flipped_bit_is_reported_unless_it_is_padding) {
  const std::string file = sound_file();
  for (std::size_t bit = 0; bit < 8 * file.size(); ++bit) {
    std::string flipped = file;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << bit % 8));
    if (bit / 8 >= 64 + 100 && bit / 8 < 192) {
      CHECK(load(flipped) == Blobs{noise(100), noise(3)});
    } else {
      CHECK_FAILS("corrupt", "damaged", load(flipped));
    }
  }
}

TEST(every_truncation_is_reported) {
  const std::string file = sound_file();
  CHECK_FAILS("format", "empty", load(""));
  for (std::size_t size = 1; size < file.size(); ++size) {
    if (size == file.size() - checkpoint::kSealSize) {
      CHECK_FAILS("format", "lost its seal", load(file.substr(0, size)));
    } else {
      CHECK_FAILS("corrupt", "cut short", load(file.substr(0, size)));
    }
  }
  CHECK_FAILS("corrupt", "1 bytes too many", load(file + "\n"));
}

TEST(a_file_that_shrinks_under_its_reader_is_reported) {
  FakeDisk disk;
  disk.put(kPath, sound_file());
  const checkpoint::Reader reader(disk.open(kPath));
  disk.bytes(kPath).resize(100);
  CHECK_FAILS("corrupt", "while it was being read", (void)reader.read({{0, 0, 100, nullptr}}, {}));
}

TEST(other_files_are_named_for_what_they_are) {
  CHECK_FAILS("format", "zip archive", load("PK\3\4" + sound_file()));
  CHECK_FAILS("format", "safetensors", load(u64(2) + "{}"));
  CHECK_FAILS("format", "safetensors", load(u64(0x4B50) + "{}"));  // the length reads "PK"
  CHECK_FAILS("format", "pickle", load("\x80\2}."));
  CHECK_FAILS("format", "Git LFS", load("version https://git-lfs.github.com/spec/v1\n"));
  CHECK_FAILS("format", "web page", load("<!DOCTYPE html>"));
  CHECK_FAILS("format", "no portackpt seal", load("\x89HDF\r\n\x1A\n" + noise(200)));
  CHECK_FAILS("format", "web page", load("\xEF\xBB\xBF\r\n <html>"));
  CHECK_FAILS("format", "found text", load("PKG-INFO"));
  CHECK_FAILS("format", "found text", load("404: Not Found\n"));
  CHECK_FAILS("format", "a file that is not HDF5", load(noise(2000)));
  CHECK_FAILS("format", "user block", load("<" + noise(1023) + "\x89HDF\r\n\x1A\n"));
}

TEST(a_download_that_was_given_its_full_size_first_is_recognised) {
  const std::string file = sound_file();
  CHECK_FAILS("format", "only zeros", load(std::string(file.size(), '\0')));
  CHECK_FAILS("corrupt", "ends in zeros",
              load(file.substr(0, 100).append(file.size() - 100, '\0')));
}

TEST(a_later_version_is_refused_before_anything_else_is_read) {
  std::string mark = "PORTCKPT";
  hdf5::put<std::uint32_t>(mark, 2);
  hdf5::put<std::uint32_t>(mark, io::crc32c(mark));
  CHECK_FAILS("unsupported", "version 2", load(noise(48) + mark));
}

TEST(a_required_feature_is_refused_by_name_even_if_it_makes_nodes_unreadable) {
  const std::string file = sound_file({{"required_features", std::string("shards")}});
  CHECK_FAILS("unsupported", "shards", load(file));
  CHECK_FAILS("unsupported", "shards", load(edited(file, "\3\1" + u64(64), "\3\2" + u64(64))));
  CHECK_FAILS("format", "not text", load(sound_file({{"required_features", std::int64_t{1}}})));
  CHECK(load(sound_file({{"from_the_future", std::int64_t{1}}})).size() == 2);
}

TEST(required_features_are_a_set_of_which_the_caller_has_to_know_each) {
  using checkpoint::Features;
  FakeDisk disk;
  const auto features = [&](const char* text, const Features& known) {
    disk.put(kPath, sound_file({{"required_features", std::string(text)}}));
    return checkpoint::Reader(disk.open(kPath), known).features();
  };
  CHECK(features("  ", {}).empty());
  CHECK(features("b", {"a", "b"}) == Features{"b"});
  CHECK(features(" b  a b ", {"a", "b"}) == Features{"a", "b"});
  CHECK_FAILS("unsupported", "lacks: a c;", features("c b a", {"b"}));
  CHECK_FAILS("unsupported", "lacks: ab;", features("ab", {"a", "b"}));
}

TEST(metadata_that_lies_is_refused) {
  const std::string file = sound_file();
  const checkpoint::Envelope envelope = envelope_of(file);
  const std::string place = u64(64) + u64(100);
  CHECK_FAILS("format", "overlaps", load(edited(file, u64(192) + u64(3), u64(128) + u64(3))));
  CHECK_FAILS("format", "exceeds", load(edited(file, place, u64(~0ULL - 63) + u64(100))));
  CHECK_FAILS("format", "not aligned", load(edited(file, place, u64(65) + u64(100))));
  CHECK_FAILS("format", "contradicts", load(edited(file, place, u64(64) + u64(1ULL << 40))));
  CHECK_FAILS("format", "cycle", load(edited(file, u64(envelope.headers), u64(envelope.root))));
  CHECK_FAILS("format", "no table", load(edited(file, ".checksums", ".checksumz")));
  CHECK_FAILS("format", "its part of the file", load(edited(file, "first_block", "first_blocx")));

  checkpoint::Envelope miscounted = envelope;
  miscounted.node_count += 1;
  CHECK_FAILS("format", "fewer nodes", load(resealed(file, miscounted)));
  miscounted.node_count = 1ULL << 40;
  CHECK_FAILS("limit", "nodes", load(resealed(file, miscounted)));
}

TEST(no_change_to_one_byte_of_resealed_headers_gets_wrong_data_through) {
  const std::string file = sound_file();
  const checkpoint::Envelope envelope = envelope_of(file);
  for (std::size_t at = envelope.headers; at < envelope.end; ++at) {
    for (const int change : {0x01, 0x40, 0xFF}) {
      std::string changed = file;
      changed[at] = static_cast<char>(changed[at] ^ change);
      try {
        CHECK(load(resealed(changed, envelope)) == Blobs{noise(100), noise(3)});
      } catch (const Error& error) {
        CHECK(error.code() != ErrorCode::mismatch);
      }
    }
  }
}

}  // namespace portackpt::tests
