// Takes a checkpoint apart, and puts it together with its sizes, addresses and checksums repaired.
// It parses by itself: a fault of the reader should show in a run, which keeps the file.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "checkpoint/blocks.hpp"
#include "checkpoint/envelope.hpp"
#include "codec/chunk.hpp"
#include "hdf5/bytes.hpp"

namespace portackpt::tests {

using checkpoint::kHeadSize;
using checkpoint::kSealSize;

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
inline std::uint64_t last(std::string_view message, std::size_t nth = 1) {
  if (message.size() < 8 * nth) return 0;
  return hdf5::Cursor(message.substr(message.size() - 8 * nth)).get<std::uint64_t>();
}

inline Parts take_apart(std::string_view file) {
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

inline std::string_view message_of(const Header& header, char type, std::string_view words = "") {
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
inline std::vector<Range> chunks_under(std::uint64_t node, std::size_t rank,
                                       std::uint64_t item_size, std::string_view file) {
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
inline std::vector<Dataset> datasets_of(const Parts& parts) {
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
inline void repair_checksums(Parts& parts) {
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

inline std::string sealed(std::string file, checkpoint::Envelope envelope) {
  envelope.end = file.size();
  file.replace(0, kHeadSize, checkpoint::write_head(envelope));
  envelope.metadata_crc =
      io::crc32c(std::string_view(file).substr(std::min(envelope.metadata, envelope.end)));
  return file + checkpoint::write_seal(envelope);
}

inline void put_headers(Parts& parts, std::string& file) {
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

}  // namespace portackpt::tests
