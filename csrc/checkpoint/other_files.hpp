// Says what a file is that is not a sealed checkpoint, and what to do about it.
#pragma once

#include <portackpt/error.hpp>
#include <string>
#include <string_view>

#include "io/file.hpp"

namespace portackpt::checkpoint {

// The file may well be sound, and somebody's work: it is HDF5 without a seal, or another format.
class Convertible : public Error {
 public:
  Convertible(bool is_hdf5, const std::string& message)
      : Error(ErrorCode::format, message), is_hdf5_(is_hdf5) {}
  bool is_hdf5() const noexcept { return is_hdf5_; }

 private:
  bool is_hdf5_;
};

[[noreturn]] void throw_unsealed(const std::string& why);

// `head` is the file's first bytes.
[[noreturn]] void explain_other_file(io::Source& source, std::string_view head);

}  // namespace portackpt::checkpoint
