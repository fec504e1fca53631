#pragma once

#include <stdexcept>
#include <string>

namespace portackpt {

enum class ErrorCode {
  format,       // not a checkpoint, or not laid out as the format requires
  corrupt,      // damaged or cut short
  unsupported,  // needs a version or a feature that this library lacks
  limit,        // past one of the format's limits
  mismatch,     // a path is not there, or does not hold what was asked for
};

// What the operating system reports is a std::system_error instead.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace portackpt
