// Boxes in arrays of C order.
#pragma once

#include <cstdint>
#include <vector>

#include "hdf5/dataspace.hpp"

namespace portackpt::resolve {

// A start and a size in each dimension, in elements.
struct Box {
  hdf5::Shape start;
  hdf5::Shape size;
};

inline Box whole(const hdf5::Shape& shape) { return {hdf5::Shape(shape.size()), shape}; }

bool is_inside(const Box& box, const hdf5::Shape& shape);

// The number of its elements. The box has to be inside a dataset, or this could overflow.
std::uint64_t volume(const Box& box);

// The few boxes that the elements of `box` from `begin` up to `end` consist of, in order.
std::vector<Box> covering(const Box& box, std::uint64_t begin, std::uint64_t end);

// One loop of a copy: its length, and its step on either side.
struct Axis {
  std::uint64_t length;
  std::uint64_t source_step;
  std::uint64_t target_step;
};

// How to copy the elements that two arrays share.
struct Overlap {
  std::uint64_t source_start = 0;
  std::uint64_t target_start = 0;
  // The outermost comes first. The last is a run of consecutive elements, as long as can be.
  std::vector<Axis> axes;
};

// Each box says which part of a larger array its array is. They have an element in common.
Overlap overlap(const Box& source, const Box& target);

}  // namespace portackpt::resolve
