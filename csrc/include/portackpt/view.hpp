#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <portackpt/node.hpp>
#include <stdexcept>
#include <utility>

namespace portackpt {

// A tensor's elements in C order, where they lie in the mapped file. A view keeps the mapping
// alive, so it may outlive its Reader.
template <typename T>
class View {
 public:
  View(std::shared_ptr<const void> data, Shape shape)
      : data_(std::move(data)), shape_(std::move(shape)) {
    for (const std::int64_t extent : shape_) size_ *= static_cast<std::size_t>(extent);
  }

  const Shape& shape() const noexcept { return shape_; }
  std::size_t size() const noexcept { return size_; }
  const T* data() const noexcept { return static_cast<const T*>(data_.get()); }
  const T* begin() const noexcept { return data(); }
  const T* end() const noexcept { return data() + size_; }
  const T& operator[](std::size_t position) const noexcept { return data()[position]; }

  // Takes one index for each dimension, and throws std::out_of_range.
  template <typename... Index>
  const T& at(Index... index) const {
    const std::array<std::int64_t, sizeof...(Index)> indices{static_cast<std::int64_t>(index)...};
    bool fits = indices.size() == shape_.size();
    std::int64_t position = 0;
    for (std::size_t i = 0; fits && i < indices.size(); ++i) {
      fits = indices[i] >= 0 && indices[i] < shape_[i];
      if (fits) position = position * shape_[i] + indices[i];
    }
    if (!fits) throw std::out_of_range("no such index in " + describe(DTypeOf<T>::value, shape_));
    return data()[position];
  }

 private:
  std::shared_ptr<const void> data_;
  Shape shape_;
  std::size_t size_ = 1;
};

}  // namespace portackpt
