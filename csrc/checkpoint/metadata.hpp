// Turns a tree into HDF5 object headers and back.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "checkpoint/envelope.hpp"
#include "checkpoint/stored_metadata.hpp"
#include "checkpoint/tree.hpp"

namespace portackpt::checkpoint {

constexpr std::string_view kChecksumsName = ".checksums";
constexpr std::string_view kOrderName = ".order";

// A dataset of a dtype that we lack is shown with this type, followed by the dtype's name.
constexpr std::string_view kUnknownDType = "dtype ";

inline bool has_unknown_dtype(std::string_view type) { return type.rfind(kUnknownDType, 0) == 0; }

// Whether it is one of those that complete what HDF5 says of a dataset. A dataset's Node has none.
bool is_own_attribute(const hdf5::Attribute& attribute);

// Appends the indexes of chunks and the headers to `metadata`, which holds the inline values and
// will be written at `address`. The result lacks only the metadata's checksum.
Envelope write_headers(const Tree& tree, std::uint64_t address, std::string& metadata);

// These two check every address and size, so that the rest of the reader can trust the tree. The
// second needs all of the metadata.
Tree read_headers(StoredMetadata& metadata, const Envelope& envelope);
void locate_data(Tree& tree, std::string_view metadata, const Envelope& envelope);

// Needs no header but the root's to be readable.
hdf5::Attributes read_root_attributes(StoredMetadata& metadata, const Envelope& envelope);

}  // namespace portackpt::checkpoint
