#include "resolve/boxes.hpp"

#include <algorithm>

namespace portackpt::resolve {
namespace {

// `box` has the size 1 in each dimension before `dimension`.
void cover(const Box& box, std::size_t dimension, std::uint64_t begin, std::uint64_t end,
           std::vector<Box>& found) {
  if (begin == end) return;
  if (end - begin == volume(box)) return found.push_back(box);
  const std::uint64_t row = volume(box) / box.size[dimension];
  const auto rows = [&](std::uint64_t first, std::uint64_t count) {
    Box part = box;
    part.start[dimension] += first;
    part.size[dimension] = count;
    return part;
  };
  std::uint64_t first = begin / row;
  const std::uint64_t last = end / row;
  if (first == last) return cover(rows(first, 1), dimension + 1, begin % row, end % row, found);
  if (begin % row != 0) cover(rows(first++, 1), dimension + 1, begin % row, row, found);
  if (first < last) found.push_back(rows(first, last - first));
  cover(rows(last, 1), dimension + 1, 0, end % row, found);
}

}  // namespace

bool is_inside(const Box& box, const hdf5::Shape& shape) {
  if (box.start.size() != shape.size() || box.size.size() != shape.size()) return false;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (box.start[i] > shape[i] || box.size[i] > shape[i] - box.start[i]) return false;
  }
  return true;
}

std::uint64_t volume(const Box& box) {
  std::uint64_t product = 1;
  for (const std::uint64_t size : box.size) product *= size;
  return product;
}

std::vector<Box> covering(const Box& box, std::uint64_t begin, std::uint64_t end) {
  std::vector<Box> found;
  cover(box, 0, begin, end, found);
  return found;
}

Overlap overlap(const Box& source, const Box& target) {
  Overlap shared{0, 0, {{1, 1, 1}}};
  std::uint64_t source_step = 1;
  std::uint64_t target_step = 1;
  for (std::size_t i = source.size.size(); i-- > 0;) {
    const std::uint64_t low = std::max(source.start[i], target.start[i]);
    const std::uint64_t length =
        std::min(source.start[i] + source.size[i], target.start[i] + target.size[i]) - low;
    shared.source_start += (low - source.start[i]) * source_step;
    shared.target_start += (low - target.start[i]) * target_step;
    Axis& inner = shared.axes.back();
    if (source_step == inner.length * inner.source_step &&
        target_step == inner.length * inner.target_step) {
      inner.length *= length;
    } else if (length > 1) {
      shared.axes.push_back({length, source_step, target_step});
    }
    source_step *= source.size[i];
    target_step *= target.size[i];
  }
  std::reverse(shared.axes.begin(), shared.axes.end());
  return shared;
}

}  // namespace portackpt::resolve
