#include "resolve/tiling.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

namespace portackpt::resolve {
namespace {

constexpr std::uint64_t kPrime = (std::uint64_t{1} << 31) - 1;  // a product fits in 64 bits
constexpr const char* kNotOnce = "its chunks overlap or leave a gap";

// A number modulo the prime, for each of three independent trials.
using Trials = std::array<std::uint64_t, 3>;

Trials random_trials() {
  thread_local std::mt19937_64 generator(std::random_device{}());
  return {generator() % kPrime, generator() % kPrime, generator() % kPrime};
}

}  // namespace

Tiling::Tiling(const hdf5::Shape& shape, std::size_t count, std::vector<std::int64_t> boxes)
    : rank_(shape.size()), count_(count), boxes_(std::move(boxes)) {
  if (boxes_.size() != 2 * rank_ * count_) throw std::invalid_argument("a box has another rank");
  check_each(shape, boxes_.data(), count_);
  if (rank_ == 0 && count_ != 1) throw BadTiling(kNotOnce);
  volumes_.assign(count_, 1);
  for (std::size_t chunk = 0; chunk < count_; ++chunk) {
    for (std::size_t i = 0; i < rank_; ++i) volumes_[chunk] *= end(chunk, i) - start(chunk, i);
  }
  if (rank_ == 0) return;
  check_sum(shape);
  order_.resize(count_);
  std::iota(order_.begin(), order_.end(), std::size_t{0});
  std::stable_sort(order_.begin(), order_.end(), [&](std::size_t a, std::size_t b) {
    return start(a, finest_) < start(b, finest_);
  });
  reach_.reserve(count_);
  for (const std::size_t chunk : order_) {
    reach_.push_back(std::max(end(chunk, finest_), reach_.empty() ? 0 : reach_.back()));
  }
}

void Tiling::check_each(const hdf5::Shape& shape, const std::int64_t* boxes, std::size_t count) {
  const std::size_t rank = shape.size();
  for (std::size_t at = 0; at < 2 * rank * count; at += 2 * rank) {
    for (std::size_t i = 0; i < rank; ++i) {
      if (boxes[at + rank + i] <= 0) throw BadTiling("a chunk is empty");
    }
  }
  for (std::size_t at = 0; at < 2 * rank * count; at += 2 * rank) {
    for (std::size_t i = 0; i < rank; ++i) {
      const std::int64_t room = static_cast<std::int64_t>(shape[i]) - boxes[at + rank + i];
      if (boxes[at + i] < 0 || boxes[at + i] > room) {
        throw BadTiling("a chunk reaches outside the tensor");
      }
    }
  }
}

std::vector<std::uint64_t> Tiling::edges(std::size_t dimension, std::uint64_t extent) const {
  std::vector<std::uint64_t> found{0, extent};
  for (std::size_t chunk = 0; chunk < count_; ++chunk) {
    found.insert(found.end(), {start(chunk, dimension), end(chunk, dimension)});
  }
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

// To compare each pair of chunks would take quadratic time. Instead, each dimension is stretched at
// random, modulo a prime. Chunks that hold each element once keep the volume of the whole under any
// stretching. Others do so in one trial with a chance of at most rank / prime.
void Tiling::check_sum(const hdf5::Shape& shape) {
  std::vector<Trials> volumes(count_, {1, 1, 1});
  Trials expected{1, 1, 1};
  std::size_t most_edges = 0;
  for (std::size_t dimension = 0; dimension < rank_; ++dimension) {
    const std::vector<std::uint64_t> cuts = edges(dimension, shape[dimension]);
    if (cuts.size() > most_edges) finest_ = dimension;
    most_edges = std::max(most_edges, cuts.size());
    std::vector<Trials> moved(cuts.size());
    std::generate(moved.begin(), moved.end(), random_trials);
    const auto stretch = [&](Trials& product, std::uint64_t from, std::uint64_t to) {
      const Trials& low = moved[std::lower_bound(cuts.begin(), cuts.end(), from) - cuts.begin()];
      const Trials& high = moved[std::lower_bound(cuts.begin(), cuts.end(), to) - cuts.begin()];
      for (std::size_t i = 0; i < product.size(); ++i) {
        product[i] = product[i] * (kPrime + high[i] - low[i]) % kPrime;
      }
    };
    stretch(expected, 0, shape[dimension]);
    for (std::size_t chunk = 0; chunk < count_; ++chunk) {
      stretch(volumes[chunk], start(chunk, dimension), end(chunk, dimension));
    }
  }
  Trials sum{};
  for (const Trials& each : volumes) {
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] = (sum[i] + each[i]) % kPrime;
  }
  if (sum != expected) throw BadTiling(kNotOnce);
}

Box Tiling::box(std::size_t chunk) const {
  const std::int64_t* first = boxes_.data() + 2 * rank_ * chunk;
  return {{first, first + rank_}, {first + rank_, first + 2 * rank_}};
}

std::vector<std::size_t> Tiling::touching(const Box& box) const {
  if (rank_ == 0) return {0};
  std::vector<std::size_t> found;
  const auto first = std::upper_bound(reach_.begin(), reach_.end(), box.start[finest_]);
  for (auto chunk = order_.begin() + (first - reach_.begin()); chunk != order_.end(); ++chunk) {
    if (start(*chunk, finest_) >= box.start[finest_] + box.size[finest_]) break;
    bool touches = true;
    for (std::size_t i = 0; touches && i < rank_; ++i) {
      touches = start(*chunk, i) < box.start[i] + box.size[i] && end(*chunk, i) > box.start[i];
    }
    if (touches) found.push_back(*chunk);
  }
  return found;
}

}  // namespace portackpt::resolve
