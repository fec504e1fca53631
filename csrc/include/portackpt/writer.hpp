#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <portackpt/error.hpp>
#include <portackpt/node.hpp>
#include <string>
#include <string_view>
#include <type_traits>

namespace portackpt {

namespace library {
class Draft;
}

struct WriterOptions {
  bool fsync = true;      // without it a save is faster, but may not survive a power cut
  bool compress = false;  // lossless; a reader then copies such tensors instead of mapping them
};

// Writes a checkpoint, from one thread at a time. Data is written as it is added, so it need not
// outlive the call. Dropping a writer before commit() leaves the destination as it was.
//
// A path is names joined by "/"; escape() makes a name of any key. Groups that a path needs are
// made as dicts. A mistake in the arguments is a std::invalid_argument, and adds nothing. After any
// other exception, and after commit() however it ends, the writer is closed.
class Writer {
 public:
  // On Windows, `file` is UTF-8.
  explicit Writer(const std::string& file, const WriterOptions& options = {});
  Writer(Writer&& other) noexcept;
  Writer& operator=(Writer&& other) noexcept;
  ~Writer();

  const std::string& file() const { return file_; }

  // A tensor, from CPU memory in C order. `device` is where Python will put it.
  void add(std::string_view path, DType dtype, const Shape& shape, const void* data,
           std::string_view device = "cpu");

  // A plain value: nullptr, a bool, a number or a string.
  void set(std::string_view path, std::nullptr_t);
  void set(std::string_view path, std::complex<double> value);
  void set(std::string_view path, std::string_view text);
  template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
  void set(std::string_view path, T value) {
    if constexpr (std::is_same_v<T, bool>) {
      add_dataset(path, DType::boolean, {}, &value, {{"type", std::string("bool")}});
    } else if constexpr (std::is_floating_point_v<T>) {
      const auto number = static_cast<double>(value);
      add_dataset(path, DType::float64, {}, &number, {{"type", std::string("float")}});
    } else {
      set_integer(path, static_cast<std::uint64_t>(value), std::is_signed_v<T>);
    }
  }

  // A group of a type such as "list", "tuple" or "module", before anything is added below it. The
  // items of a sequence are then added as "0", "1" and so on. The empty path is the root.
  void add_group(std::string_view path, std::string_view type, Attributes attributes = {});

  // Any dataset of spec/format.md. `item_size` is for DType::string alone.
  void add_dataset(std::string_view path, DType dtype, const Shape& shape, const void* data,
                   Attributes attributes, std::size_t item_size = 0);

  // Makes `path` another way to the node at `target`, which is stored once.
  void link(std::string_view path, std::string_view target);

  // Nothing is visible at the destination before this, and everything after.
  void commit();

 private:
  void set_integer(std::string_view path, std::uint64_t bits, bool is_signed);
  template <typename Edit>
  void edit(std::string_view path, const Edit& change);

  std::string file_;
  std::unique_ptr<library::Draft> draft_;
};

}  // namespace portackpt
