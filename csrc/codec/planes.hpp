// HDF5's shuffle filter: plane n holds byte n of every element, and the planes follow each other.
#pragma once

#include <cstddef>

#include "codec/instructions.hpp"

namespace portackpt::codec {

// An element has 1, 2, 4, 8 or 16 bytes.
void shuffle(const char* elements, std::size_t count, std::size_t item_size, char* planes,
             Instructions instructions);
void unshuffle(const char* planes, std::size_t count, std::size_t item_size, char* elements,
               Instructions instructions);

}  // namespace portackpt::codec
