// Turns exceptions into status codes, and C's arguments into C++'s.
#pragma once

#include <portackpt/portackpt.h>

#include <portackpt/portackpt.hpp>
#include <stdexcept>

namespace portackpt::c {

// Records the exception that is being handled as this thread's latest failure.
portackpt_status fail() noexcept;

template <typename Call>
portackpt_status guarded(const Call& call) noexcept {
  try {
    call();
    return PORTACKPT_OK;
  } catch (...) {
    return fail();
  }
}

template <typename T>
T* given(T* pointer) {
  if (pointer == nullptr) throw std::invalid_argument("an argument that is required is NULL");
  return pointer;
}

template <typename T>
std::vector<T> copied(const T* items, std::size_t count) {
  if (count == 0) return {};
  return std::vector<T>(items, given(items) + count);
}

DType dtype_named(const char* name);

// Whether `flag` is set. Any other is refused, so that it can be given a meaning later.
bool only_flag(std::uint32_t flags, std::uint32_t flag);

}  // namespace portackpt::c
