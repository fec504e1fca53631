// Version 2 object headers: a group with compact hard links, or a dataset that is contiguous or
// in compressed chunks.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "hdf5/attribute.hpp"
#include "hdf5/bytes.hpp"
#include "hdf5/dataspace.hpp"

namespace portackpt::hdf5 {

struct Link {
  std::string_view name;
  std::uint64_t address;
};

// The views point into bytes that the caller keeps.
struct Object {
  Attributes attributes;
  std::uint32_t references = 1;  // hard links to it; the superblock counts as one

  std::vector<Link> links;

  std::string_view datatype;  // empty for a group
  Shape shape;
  std::uint64_t data_address = kUndefinedAddress;
  std::uint64_t data_size = 0;

  // Only a dataset in chunks has these. Its address is that of their index, and it has no size.
  Shape chunk;
  std::uint32_t item_size = 0;
};

void write_object(std::string& out, const Object& object);

// Told of the place that is read next, at the start of a header and of each of its messages.
using Watcher = std::function<void(const char* next, const Object& so_far)>;

// Consumes one header. Its lookup3 checksum is not compared; the caller has a stronger one.
Object read_object(Cursor& cursor, const Watcher& watch);

}  // namespace portackpt::hdf5
