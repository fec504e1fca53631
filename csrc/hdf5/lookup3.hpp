#pragma once

#include <cstdint>
#include <string_view>

namespace portackpt::hdf5 {

// Bob Jenkins' lookup3 hash with a seed of zero: the checksum on HDF5's own structures.
std::uint32_t lookup3(std::string_view bytes);

}  // namespace portackpt::hdf5
