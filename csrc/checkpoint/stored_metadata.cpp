#include "checkpoint/stored_metadata.hpp"

#include <algorithm>

#include "io/crc32c.hpp"

namespace portackpt::checkpoint {
namespace {

constexpr std::uint64_t kLookahead = 128 << 10;  // a message has a 16-bit size
constexpr std::uint64_t kRequestSize = 16 << 20;

}  // namespace

StoredMetadata::StoredMetadata(io::Source& source, const Envelope& envelope)
    : source_(source),
      envelope_(envelope),
      size_(envelope.end - envelope.metadata),
      memory_(io::allocate(size_)),
      begin_(size_),
      end_(size_) {
  if (size_ <= kMetadataReadAtOnce) finish();
}

std::string_view StoredMetadata::from(std::uint64_t address) const {
  return std::string_view(memory_.get(), size_).substr(address - envelope_.metadata);
}

void StoredMetadata::fetch(const char* position) {
  const auto at = static_cast<std::uint64_t>(position - memory_.get());
  if (at < begin_ || at > end_) begin_ = end_ = at;
  if (end_ == size_ || at + kLookahead <= end_) return;
  const std::uint64_t end = std::min(end_ + kRequestSize, size_);
  read(end_, end);
  end_ = end;
}

io::Memory StoredMetadata::finish() {
  if (is_verified_) return memory_;
  read(0, begin_);
  begin_ = 0;
  if (io::crc32c(from(envelope_.metadata)) != envelope_.metadata_crc) {
    throw_damaged("the metadata fails its checksum");
  }
  is_verified_ = true;
  return memory_;
}

void StoredMetadata::read(std::uint64_t begin, std::uint64_t end) {
  read_present(source_, envelope_.metadata + begin, memory_.get() + begin, end - begin);
}

}  // namespace portackpt::checkpoint
