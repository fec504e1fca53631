// The words of spec/format.md that both the reader and the writer act on.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "checkpoint/metadata.hpp"

namespace portackpt::library {

inline bool is_sequence(std::string_view type) {
  return type == "list" || type == "tuple" || type == "size" || type == "deque" || type == "set" ||
         type == "frozenset";
}

inline bool is_tensor(std::string_view type) {
  return type == "tensor" || type == "sparse" || type == "quantized" || type == "uninitialized";
}

// The core writes these by itself, and users never see them.
inline bool is_bookkeeping(std::string_view name) {
  return name == checkpoint::kChecksumsName || name == checkpoint::kOrderName;
}

inline std::string shown(std::string_view path) {
  return path.empty() ? "the root" : std::string(path);
}

// The system would stop at a NUL, and so use another file than the one that was named.
inline const std::string& checked_file_name(const std::string& file) {
  if (file.find('\0') == std::string::npos) return file;
  throw std::invalid_argument("a file's name cannot hold a NUL");
}

}  // namespace portackpt::library
