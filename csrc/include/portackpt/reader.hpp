#pragma once

#include <cstdint>
#include <memory>
#include <portackpt/error.hpp>
#include <portackpt/node.hpp>
#include <portackpt/view.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace portackpt {

namespace library {
class OpenFile;
}

struct ReaderOptions {
  bool verify = true;     // check the data that is read or viewed; the metadata is always checked
  std::string base = {};  // an incremental file's base, or its folder, if it is not beside the file
};

// A part of a tensor: where it starts and how large it is in each dimension, in elements.
struct Box {
  Shape start;
  Shape size;
};

// Bytes of one dataset, and where they go. With a null `into` they are only verified.
struct Request {
  std::string path;
  void* into = nullptr;
  std::uint64_t nbytes = 0;
  std::uint64_t offset = 0;
};

// An open checkpoint. Any number of threads may use one at once, and its copies share the file.
//
// A path is names joined by "/". Where the file has no such path, dots and slashes stand for each
// other, so "fc/weight" finds the key "fc.weight" of a flat state dict, and the reverse.
class Reader {
 public:
  // `file` may be the directory of a sharded checkpoint. Its shards, or the base of an incremental
  // file, have to be there. On Windows, `file` is UTF-8.
  explicit Reader(const std::string& file, const ReaderOptions& options = {});

  const std::string& file() const;
  bool contains(std::string_view path) const;
  Info info(std::string_view path) const;
  // The names of a group's items, in order; with `reserved`, of all that a copy of it needs.
  std::vector<std::string> children(std::string_view path = "", bool reserved = false) const;
  // The path of every tensor from `path` down.
  std::vector<std::string> tensors(std::string_view path = "") const;

  // A plain value, a tensor of one element, or an item of a packed list. T is bool, std::int64_t,
  // double (which takes integers too), std::complex<double> or std::string.
  template <typename T>
  T get(std::string_view path) const;
  // A list, tuple or other sequence of such values.
  template <typename T>
  std::vector<T> list(std::string_view path) const;

  // No bytes are copied, except those of a tensor that is compressed, a delta or in several shards.
  // Each call verifies them, so keep the view rather than asking again.
  template <typename T>
  View<T> view(std::string_view path) const {
    return {map(path, DTypeOf<T>::value), info(path).shape};
  }
  // The same, for a dtype that is only known at run time.
  std::shared_ptr<const void> map(std::string_view path, DType dtype) const;

  // Fills `into` with a whole dataset, which must have exactly `count` elements of this type.
  template <typename T>
  void read(std::string_view path, T* into, std::size_t count) const {
    read(path, DTypeOf<T>::value, into, count * sizeof(T));
  }
  void read(std::string_view path, DType dtype, void* into, std::uint64_t nbytes) const;
  // Fills `into` with a box of a dataset, in C order. The box must have exactly `count` elements.
  // Only the shards and the blocks that it spans are read and verified.
  template <typename T>
  void read_box(std::string_view path, const Box& box, T* into, std::size_t count) const {
    read_box(path, box, DTypeOf<T>::value, into, count * sizeof(T));
  }
  void read_box(std::string_view path, const Box& box, DType dtype, void* into,
                std::uint64_t nbytes) const;
  // Any bytes of any datasets, in parallel. After an error the destinations hold nothing of use.
  void read(const std::vector<Request>& requests) const;

  // Checks all data, whatever the options say. The error names what is damaged.
  void verify() const;

 private:
  std::shared_ptr<const library::OpenFile> file_;
};

}  // namespace portackpt
