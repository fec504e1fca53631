// Changes a checkpoint and repairs its sizes, addresses and checksums, so that the reader gets to
// the change. It parses by itself: a fault of the reader should show in a run, which keeps the
// file.
#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "checkpoint/blocks.hpp"
#include "checkpoint/envelope.hpp"
#include "hdf5/bytes.hpp"

extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace portackpt::tests {
namespace {

using checkpoint::kHeadSize;
using checkpoint::kSealSize;
using Random = std::minstd_rand;

// Each starts with its type and its flags.
using Messages = std::vector<std::string>;
constexpr char kLink = 0x06;
constexpr char kLayout = 0x08;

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

// Calls `use` with the address, the size and the integer attribute of each dataset that has it.
template <typename Use>
void for_datasets_with(const Parts& parts, std::string_view attribute, const Use& use) {
  for (const auto& [address, messages] : parts.headers) {
    const auto layout = std::find_if(messages.begin(), messages.end(),
                                     [](const auto& each) { return each[0] == kLayout; });
    const auto found = std::find_if(messages.begin(), messages.end(), [&](const auto& each) {
      return each.find(attribute) != std::string::npos;
    });
    if (layout == messages.end() || found == messages.end()) continue;
    const std::uint64_t start = last(*layout, 2);
    const std::uint64_t size = last(*layout);
    if (start <= parts.values.size() && size <= parts.values.size() - start) {
      use(start, size, last(*found));
    }
  }
}

void repair_blocks(Parts& parts) {
  for_datasets_with(parts, "block_size", [&](auto table, auto table_size, auto block_size) {
    if (!checkpoint::is_block_size(block_size)) return;
    for_datasets_with(parts, "first_block", [&](auto start, auto size, auto block) {
      const std::string_view data = std::string_view(parts.values).substr(start, size);
      for (std::uint64_t at = 0; at < size && block < table_size / 4; at += block_size, ++block) {
        hdf5::put_at<std::uint32_t>(parts.values, table + 4 * block,
                                    io::crc32c(data.substr(at, block_size)));
      }
    });
  });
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

void mutate_parts(Parts& parts, Random& random) {
  const auto any = [&](auto& items) { return items.begin() + random() % items.size(); };
  const auto header = any(parts.headers);
  Messages& messages = header->messages;
  const auto message = any(messages);
  const std::string borrowed = *any(any(parts.headers)->messages);
  switch (random() % 10) {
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
    default:
      return mutate_within(*message, 2, 16, random);
  }
}

std::string mutated(const std::string& original, Random& random) {
  Parts parts = take_apart(original);
  mutate_parts(parts, random);
  if (random() % 8 != 0) repair_blocks(parts);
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
