// Changes a checkpoint and repairs its sizes, addresses and checksums, so that the reader gets to
// the change. It parses by itself: a fault of the reader should show in a run, which keeps the
// file.
#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "checkpoint/blocks.hpp"
#include "checkpoint/envelope.hpp"
#include "codec/chunk.hpp"
#include "hdf5/bytes.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace portackpt::tests {
namespace {

using checkpoint::kHeadSize;
using checkpoint::kSealSize;
using Random = std::minstd_rand;

// Each starts with its type and its flags.
using Messages = std::vector<std::string>;
constexpr char kDataspace = 0x01;
constexpr char kLink = 0x06;
constexpr char kLayout = 0x08;
constexpr char kAttribute = 0x0C;
constexpr char kChunked = 2;  // a class of layouts

struct Header {
  std::uint64_t address;
  Messages messages;
};

struct Parts {
  std::string values;  // everything before the headers
  checkpoint::Envelope envelope;
  std::vector<Header> headers;
};

// The nth u64 from the end of a message, which is where addresses, sizes and integers are.
std::uint64_t last(std::string_view message, std::size_t nth = 1) {
  if (message.size() < 8 * nth) return 0;
  return hdf5::Cursor(message.substr(message.size() - 8 * nth)).get<std::uint64_t>();
}

Parts take_apart(std::string_view file) {
  hdf5::require(file.size() >= kHeadSize + kSealSize, "too short");
  Parts parts;
  parts.envelope.metadata = last(file, 4);
  hdf5::Cursor cursor(file.substr(0, file.size() - kSealSize));
  parts.values = cursor.take(std::max(kHeadSize, last(file, 3)));
  while (!cursor.done()) {
    Header header{file.size() - kSealSize - cursor.rest().size(), {}};
    cursor.take(6);
    for (hdf5::Cursor messages(cursor.take(cursor.get<std::uint32_t>())); !messages.done();) {
      std::string& message = header.messages.emplace_back(messages.take(1));
      message += messages.take(messages.get<std::uint16_t>() + 1);
    }
    cursor.take(4);
    hdf5::require(!header.messages.empty(), "an empty header");
    parts.headers.push_back(std::move(header));
  }
  hdf5::require(!parts.headers.empty(), "no headers");
  return parts;
}

std::string_view message_of(const Header& header, char type, std::string_view words = "") {
  for (const std::string& message : header.messages) {
    if (message[0] == type && message.find(words) != std::string::npos) return message;
  }
  return {};
}

struct Range {
  std::uint64_t start;
  std::uint64_t size;

  // As much of it as there is.
  std::string_view of(std::string_view bytes) const {
    return bytes.substr(std::min<std::uint64_t>(start, bytes.size()), size);
  }
};

struct Dataset {
  std::uint64_t first_block;
  Range plain;                // of a compressed one, only the size counts
  std::vector<Range> chunks;  // with their tables of lanes
};

// From the first leaf of the index on, which the first child of each node leads to.
std::vector<Range> chunks_under(std::uint64_t node, std::size_t rank, std::uint64_t item_size,
                                std::string_view file) {
  std::vector<Range> chunks;
  for (int visits = 0; node < file.size() && visits < 16; ++visits) {
    hdf5::Cursor cursor(file.substr(node));
    const bool is_leaf = cursor.take(6)[5] == 0;
    const auto children = cursor.get<std::uint16_t>();
    node = last(cursor.take(16));
    for (int child = 0; child < (is_leaf ? std::min<int>(children, 64) : 1); ++child) {
      const auto size = cursor.get<std::uint32_t>();
      const std::uint64_t address = last(cursor.take(8 * rank + 20));
      if (is_leaf) chunks.push_back({address, size + codec::lane_table_size(item_size)});
      if (!is_leaf) node = address;
    }
  }
  return chunks;
}

// Those that have checksums, and can still be made out.
std::vector<Dataset> datasets_of(const Parts& parts) {
  std::vector<Dataset> datasets;
  for (const Header& header : parts.headers) try {
      const std::string_view layout = message_of(header, kLayout);
      const std::string_view first_block = message_of(header, kAttribute, "first_block");
      if (first_block.empty()) continue;
      Dataset dataset{last(first_block), {last(layout, 2), last(layout)}, {}};
      if (hdf5::Cursor cursor(layout); cursor.take(4)[3] == kChunked) {
        const std::size_t rank = std::max<std::size_t>(cursor.get<std::uint8_t>(), 1) - 1;
        const std::uint64_t item_size = last(layout) >> 32;
        dataset.plain = {parts.values.size(), item_size};
        for (std::size_t axis = 1; axis <= rank; ++axis) {
          dataset.plain.size *= last(message_of(header, kDataspace), axis);
        }
        dataset.chunks = chunks_under(cursor.get<std::uint64_t>(), rank, item_size, parts.values);
      }
      datasets.push_back(std::move(dataset));
    } catch (const hdf5::Malformed&) {
    }
  return datasets;
}

// The blocks of a compressed dataset keep their checksums, since they would have to be decoded. The
// reader compares those only after it has decoded, and only if it verifies.
void repair_checksums(Parts& parts) {
  for (const Header& header : parts.headers) {
    const std::uint64_t block_size = last(message_of(header, kAttribute, "block_size"));
    if (!checkpoint::is_block_size(block_size)) continue;
    const Range table{last(message_of(header, kLayout), 2), last(message_of(header, kLayout))};
    const auto repair = [&](std::uint64_t entry, std::string_view bytes) {
      if (entry >= table.of(parts.values).size() / 4) return;
      hdf5::put_at<std::uint32_t>(parts.values, table.start + 4 * entry, io::crc32c(bytes));
    };
    for (const auto& [first_block, plain, chunks] : datasets_of(parts)) {
      const std::string_view data = plain.of(parts.values);
      for (std::uint64_t at = 0; at < data.size(); at += block_size) {
        repair(first_block + at / block_size, data.substr(at, block_size));
      }
      std::uint64_t entry = first_block + checkpoint::block_count(plain.size, block_size);
      for (const Range& chunk : chunks) repair(entry++, chunk.of(parts.values));
    }
  }
}

std::string sealed(std::string file, checkpoint::Envelope envelope) {
  envelope.end = file.size();
  file.replace(0, kHeadSize, checkpoint::write_head(envelope));
  envelope.metadata_crc =
      io::crc32c(std::string_view(file).substr(std::min(envelope.metadata, envelope.end)));
  return file + checkpoint::write_seal(envelope);
}

void put_headers(Parts& parts, std::string& file) {
  std::map<std::uint64_t, std::uint64_t> moved;
  parts.envelope.headers = file.size();
  parts.envelope.node_count = parts.headers.size();
  for (auto& [address, messages] : parts.headers) {
    const std::size_t start = parts.envelope.root = moved[address] = file.size();
    file.append("OHDR\2\2\0\0\0\0", 10);
    for (std::string& message : messages) {
      if (message[0] == kLink && moved.count(last(message)) != 0) {
        hdf5::put_at<std::uint64_t>(message, message.size() - 8, moved[last(message)]);
      }
      file += message[0];
      hdf5::put<std::uint16_t>(file, message.size() - 2);
      file.append(message, 1);
    }
    hdf5::put_at<std::uint32_t>(file, start + 6, file.size() - start - 10);
    file.append(4, '\0');  // the reader does not compare lookup3
  }
}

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

// False if the dataset that it picks has no chunks.
bool mutate_some_chunk(Parts& parts, Random& random) {
  const std::vector<Dataset> datasets = datasets_of(parts);
  if (datasets.empty()) return false;
  const std::vector<Range>& chunks = datasets[random() % datasets.size()].chunks;
  if (chunks.empty()) return false;
  const Range range = chunks[random() % chunks.size()];
  std::string chunk(range.of(parts.values));
  mutate_chunk(chunk, random);
  if (!chunk.empty()) parts.values.replace(range.start, chunk.size(), chunk);
  return true;
}

// Its values, or the root of its index. A delta's are too small to be hit often by chance.
void mutate_dataset(Parts& parts, const Header& header, Random& random) {
  const std::string_view layout = message_of(header, kLayout);
  Range range{last(layout, 2), last(layout)};
  if (layout.size() > 13 && layout[3] == kChunked) range = {last(layout.substr(0, 13)), 128};
  std::string bytes(range.of(parts.values));
  mutate_within(bytes, 0, 16, random);
  if (!bytes.empty()) parts.values.replace(range.start, bytes.size(), bytes);
}

void mutate_parts(Parts& parts, Random& random) {
  const auto any = [&](auto& items) { return items.begin() + random() % items.size(); };
  const auto header = any(parts.headers);
  Messages& messages = header->messages;
  const auto message = any(messages);
  const std::string borrowed = *any(any(parts.headers)->messages);
  switch (random() % 12) {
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
    case 8:
      return mutate_dataset(parts, *header, random);
    default:
      return mutate_within(*message, 2, 16, random);
  }
}

std::string mutated(const std::string& original, Random& random) {
  Parts parts = take_apart(original);
  if (random() % 2 == 0 || !mutate_some_chunk(parts, random)) mutate_parts(parts, random);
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
