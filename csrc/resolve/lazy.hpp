#pragma once

#include <atomic>
#include <memory>

namespace portackpt::resolve {

// A value that is made on first use. Threads that race each make one, and all use the first.
//
// It has no lock, since making a value may wait for Python's, and a forked child must inherit none.
template <typename Value>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  Lazy& operator=(const Lazy&) = delete;
  ~Lazy() { delete value_.load(); }

  // `make` returns a std::unique_ptr. If it throws, the next call tries again.
  template <typename Make>
  const Value& get(const Make& make) const {
    const Value* known = value_.load();
    if (known != nullptr) return *known;
    std::unique_ptr<const Value> made = make();
    return value_.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
  }

 private:
  mutable std::atomic<const Value*> value_{nullptr};
};

}  // namespace portackpt::resolve
