#include "checkpoint/envelope.hpp"

#include <algorithm>
#include <optional>
#include <portackpt/error.hpp>

#include "checkpoint/other_files.hpp"
#include "checkpoint/tree.hpp"
#include "hdf5/bytes.hpp"
#include "hdf5/superblock.hpp"
#include "io/crc32c.hpp"

namespace portackpt::checkpoint {
namespace {

using hdf5::put;

constexpr std::string_view kMarkMagic = "PORTCKPT";
constexpr std::string_view kSealMagic = "PORTSEAL";

std::string with_crc(std::string bytes) {
  put<std::uint32_t>(bytes, io::crc32c(bytes));
  return bytes;
}

std::string write_mark(std::uint32_t version) {
  std::string mark(kMarkMagic);
  put<std::uint32_t>(mark, version);
  return with_crc(mark);
}

std::optional<std::uint32_t> marked_version(std::string_view head) {
  if (head.size() < kHeadSize) return std::nullopt;
  const std::string_view mark = head.substr(hdf5::kSuperblockSize);
  const auto version = hdf5::Cursor(mark.substr(kMarkMagic.size())).get<std::uint32_t>();
  return mark == write_mark(version) ? std::optional(version) : std::nullopt;
}

std::optional<Envelope> read_seal(std::string_view seal) {
  if (seal.size() < kSealSize) return std::nullopt;
  hdf5::Cursor cursor(seal.substr(kSealMagic.size()));
  Envelope envelope;
  envelope.metadata = cursor.get<std::uint64_t>();
  envelope.headers = cursor.get<std::uint64_t>();
  envelope.node_count = cursor.get<std::uint64_t>();
  envelope.metadata_crc = cursor.get<std::uint32_t>();
  return seal == write_seal(envelope) ? std::optional(envelope) : std::nullopt;
}

std::string read_range(io::Source& source, std::uint64_t offset, std::uint64_t size) {
  std::string bytes(size, '\0');
  read_present(source, offset, bytes.data(), bytes.size());
  return bytes;
}

[[noreturn]] void throw_cut_short(std::uint64_t size, const std::string& expected) {
  throw Error(ErrorCode::corrupt, "the file is cut short: it has " + std::to_string(size) +
                                      " bytes, not " + expected +
                                      "; finish the copy or download, or use another checkpoint");
}

}  // namespace

std::string write_head(const Envelope& envelope) {
  std::string head;
  hdf5::write_superblock(head, {envelope.end, envelope.root});
  return head + write_mark(kFormatVersion);
}

std::string write_seal(const Envelope& envelope) {
  std::string seal(kSealMagic);
  put<std::uint64_t>(seal, envelope.metadata);
  put<std::uint64_t>(seal, envelope.headers);
  put<std::uint64_t>(seal, envelope.node_count);
  put<std::uint32_t>(seal, envelope.metadata_crc);
  return with_crc(seal);
}

void check_limits(const Envelope& envelope) {
  check_limit(envelope.node_count, kMaxNodes, "nodes");
  check_limit(envelope.end - envelope.metadata, kMaxMetadataSize, "bytes of metadata");
  // Opening reads these, and unlike headers they could all be a hole in a sparse file.
  check_limit(envelope.headers - envelope.metadata,
              kBaseInlineSize + 32 * (envelope.end - envelope.headers),
              "bytes of inline values and checksums");
}

void throw_damaged(const std::string& what) {
  throw Error(ErrorCode::corrupt,
              what + "; the file is damaged, so use another copy or checkpoint");
}

void read_present(io::Source& source, std::uint64_t offset, char* into, std::size_t size) {
  if (!io::read_exactly(source, offset, into, size)) {
    throw_damaged("the file was cut short while it was being read");
  }
}

Envelope read_envelope(io::Source& source) {
  const std::uint64_t size = source.size();
  const std::string head = read_range(source, 0, std::min(size, kHeadSize));
  const auto version = marked_version(head);
  if (version && *version != kFormatVersion) {
    throw Error(ErrorCode::unsupported, "the file has format version " + std::to_string(*version) +
                                            " but this library reads version " +
                                            std::to_string(kFormatVersion) + "; upgrade portackpt");
  }
  if (size > 0 && size < kHeadSize && head.rfind(hdf5::kSignature.substr(0, size), 0) == 0) {
    throw_cut_short(size, "even a header");
  }
  const std::uint64_t tail_size = std::min(size, kSealSize);
  const std::string tail = read_range(source, size - tail_size, tail_size);
  auto envelope = read_seal(tail);
  const auto superblock = hdf5::read_superblock(head);
  // An archive that holds a checkpoint can end in a seal too, so a seal alone proves nothing.
  if (!version && !(envelope && superblock)) explain_other_file(source, head);
  if (!version || !superblock) throw_damaged("the header fails its checksum");

  const std::uint64_t end = superblock->end_of_file;
  if (size == end) {
    throw_unsealed(
        "the file has lost its seal, as happens when an HDF5 program opens it to edit it");
  }
  if (size < end || size - end < kSealSize) throw_cut_short(size, std::to_string(end + kSealSize));
  if (size - end > kSealSize) {
    throw_damaged("there are " + std::to_string(size - end - kSealSize) + " bytes too many");
  }
  if (tail == std::string(kSealSize, '\0')) {
    throw Error(ErrorCode::corrupt,
                "the file ends in zeros, as a half-finished download or copy does; finish it, or "
                "use another checkpoint");
  }
  if (!envelope) throw_damaged("the seal fails its checksum");

  envelope->root = superblock->root;
  envelope->end = end;
  hdf5::require(kHeadSize <= envelope->metadata && envelope->metadata <= envelope->headers &&
                    envelope->headers <= envelope->root && envelope->root < end,
                "a seal whose addresses are out of order");
  check_limits(*envelope);
  return *envelope;
}

}  // namespace portackpt::checkpoint
