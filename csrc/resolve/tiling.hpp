// How a tensor is cut into chunks.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

#include "resolve/boxes.hpp"

namespace portackpt::resolve {

// The chunks do not hold each element of their tensor exactly once. The message says how they fail.
class BadTiling : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Tiling {
 public:
  // `boxes` has the start and then the size of each of `count` chunks. The shape is a dataset's.
  Tiling(const hdf5::Shape& shape, std::size_t count, std::vector<std::int64_t> boxes);

  // Throws for what is wrong with any one of these chunks by itself.
  static void check_each(const hdf5::Shape& shape, const std::int64_t* boxes, std::size_t count);

  std::size_t size() const { return count_; }
  Box box(std::size_t chunk) const;
  std::uint64_t volume(std::size_t chunk) const { return volumes_[chunk]; }
  // The chunks that have an element in a box, which is not empty. Further dimensions are ignored.
  std::vector<std::size_t> touching(const Box& box) const;

 private:
  std::uint64_t start(std::size_t chunk, std::size_t dimension) const {
    return static_cast<std::uint64_t>(boxes_[2 * rank_ * chunk + dimension]);
  }
  std::uint64_t end(std::size_t chunk, std::size_t dimension) const {
    return start(chunk, dimension) + start(chunk, rank_ + dimension);
  }
  std::vector<std::uint64_t> edges(std::size_t dimension, std::uint64_t extent) const;
  void check_sum(const hdf5::Shape& shape);

  std::size_t rank_;
  std::size_t count_;
  std::vector<std::int64_t> boxes_;
  std::vector<std::uint64_t> volumes_;  // kept, since thousands of tensors may be cut alike
  // For a search by halving: the dimension with the most cuts, the chunks in the order of their
  // starts in it, and the farthest end that has been reached up to each of them.
  std::size_t finest_ = 0;
  std::vector<std::size_t> order_;
  std::vector<std::uint64_t> reach_;
};

}  // namespace portackpt::resolve
