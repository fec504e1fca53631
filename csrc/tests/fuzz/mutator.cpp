// Changes a checkpoint and repairs it, so that the reader gets to the change.
#include <random>

#include "tests/fuzz/parts.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace portackpt::tests {
namespace {

using Random = std::minstd_rand;

void mutate(std::string& bytes, std::size_t min_size, std::size_t max_size) {
  const std::size_t size = bytes.size();
  bytes.resize(max_size);
  auto* data = reinterpret_cast<std::uint8_t*>(bytes.data());
  bytes.resize(std::max(min_size, LLVMFuzzerMutate(data, size, max_size)));
}

void mutate_within(std::string& bytes, std::size_t first, std::size_t most, Random& random) {
  if (first >= bytes.size()) return;
  const std::size_t at = first + random() % (bytes.size() - first);
  std::string piece = bytes.substr(at, most);
  mutate(piece, piece.size(), piece.size());
  bytes.replace(at, piece.size(), piece);
}

// Most changes leave a code incomplete, or its end in another place. Two of these do neither.
void mutate_chunk(std::string& chunk, Random& random) {
  if (chunk.size() < sizeof(codec::LaneBits)) return;
  switch (random() % 4) {
    case 0: {  // two fields of four bits, such as lengths of codes, change places
      const std::size_t first = random() % (8 * chunk.size() - 4);
      const std::size_t second = std::min(first + 4 * (random() % 256), 8 * chunk.size() - 4);
      for (std::size_t a = first, b = second; a < first + 4; ++a, ++b) {
        const int differs = (chunk[a / 8] >> a % 8 ^ chunk[b / 8] >> b % 8) & 1;
        chunk[a / 8] ^= differs << a % 8;
        chunk[b / 8] ^= differs << b % 8;
      }
      return;
    }
    case 1: {  // a lane takes bits from the one before it
      const std::size_t at =
          chunk.size() - 8 - 4 * (random() % std::min<std::size_t>(chunk.size() / 4 - 1, 16));
      const std::uint64_t bits = random() % (2 << random() % 12);
      const std::uint64_t moved = (bits << 32) - bits;
      const std::uint64_t both = codec::word_at(&chunk[at]);
      return hdf5::put_at<std::uint64_t>(chunk, at, random() % 2 ? both + moved : both - moved);
    }
    default:
      return mutate_within(chunk, 0, 1 << random() % 8, random);
  }
}

template <typename Change>
void mutate_range(Parts& parts, const Range& range, const Change& change) {
  std::string bytes(range.of(parts.values));
  if (bytes.empty()) return;
  change(bytes);
  parts.values.replace(range.start, bytes.size(), bytes);
}

// Its values, or the root of its index.
void mutate_dataset(Parts& parts, const Header& header, Random& random) {
  const std::string_view layout = message_of(header, kLayout);
  Range range{last(layout, 2), last(layout)};
  if (layout.size() > 13 && layout[3] == kChunked) range = {last(layout.substr(0, 13)), 128};
  mutate_range(parts, range, [&](std::string& bytes) { mutate_within(bytes, 0, 16, random); });
}

// A chunk or the positions of a delta, which most other changes keep the reader from getting to.
// False if the file has neither.
bool mutate_encoded(Parts& parts, Random& random) {
  std::vector<Range> chunks;
  for (const Dataset& dataset : datasets_of(parts)) {
    if (!dataset.chunks.empty()) chunks.push_back(dataset.chunks[random() % dataset.chunks.size()]);
  }
  std::vector<const Header*> positions;
  for (const Header& delta : parts.headers) {
    const std::string_view link = message_of(delta, kLink, ".positions");
    for (const Header& header : parts.headers) {
      if (header.address == last(link)) positions.push_back(&header);
    }
  }
  if (chunks.empty() && positions.empty()) return false;
  if (const std::size_t pick = random() % (chunks.size() + positions.size());
      pick < chunks.size()) {
    mutate_range(parts, chunks[pick], [&](std::string& chunk) { mutate_chunk(chunk, random); });
  } else {
    mutate_dataset(parts, *positions[pick - chunks.size()], random);
  }
  return true;
}

void mutate_parts(Parts& parts, Random& random) {
  const auto any = [&](auto& items) { return items.begin() + random() % items.size(); };
  const auto header = any(parts.headers);
  Messages& messages = header->messages;
  const auto message = any(messages);
  const std::string borrowed = *any(any(parts.headers)->messages);
  switch (random() % 11) {
    case 0:
      return mutate(*message, 2, message->size() + 32);
    case 1:
      *message = borrowed;
      return;
    case 2:
      messages.insert(message, borrowed);
      return;
    case 3:
      if (messages.size() > 1) messages.erase(message);
      return;
    case 4:
      return std::iter_swap(message, any(messages));
    case 5: {  // a second link to some node
      std::string link{kLink, 0, 1, 0x11, 1, 1, 0, "0123a.%@"[random() % 8]};
      hdf5::put<std::uint64_t>(link, any(parts.headers)->address);
      messages.insert(message, link);
      return;
    }
    case 6:
      return mutate_within(parts.values, kHeadSize, 16, random);
    case 7:
      return mutate_dataset(parts, *header, random);
    default:
      return mutate_within(*message, 2, 16, random);
  }
}

std::string mutated(const std::string& original, Random& random) {
  Parts parts = take_apart(original);
  if (random() % 4 == 0 || !mutate_encoded(parts, random)) mutate_parts(parts, random);
  if (random() % 8 != 0) repair_checksums(parts);
  std::string file = parts.values;
  put_headers(parts, file);
  if (random() % 16 == 0) mutate_within(file, parts.envelope.headers, 64, random);
  if (random() % 32 == 0) {
    auto& [metadata, headers, root, end, node_count, crc] = parts.envelope;
    std::uint64_t* fields[] = {&metadata, &headers, &root, &node_count};
    LLVMFuzzerMutate(reinterpret_cast<std::uint8_t*>(fields[random() % 4]), 8, 8);
  }
  return sealed(std::move(file), parts.envelope);
}

}  // namespace
}  // namespace portackpt::tests

extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size,
                                               std::size_t max_size, unsigned seed) {
  portackpt::tests::Random random(seed);
  // Some changes stay unrepaired, for the code that reports damage.
  if (random() % 32 == 0) return LLVMFuzzerMutate(data, size, max_size);
  try {
    const std::string file = portackpt::tests::mutated({data, data + size}, random);
    if (file.size() <= max_size) return std::copy(file.begin(), file.end(), data) - data;
  } catch (const portackpt::hdf5::Malformed&) {
  }
  return LLVMFuzzerMutate(data, size, max_size);
}
