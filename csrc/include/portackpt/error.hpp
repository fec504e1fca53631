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
  // The message is the problem, "; " and the remedy.
  Error(ErrorCode code, const std::string& problem, const std::string& remedy)
      : std::runtime_error(problem + "; " + remedy), code_(code), problem_size_(problem.size()) {}
  Error(ErrorCode code, const std::string& message)
      : std::runtime_error(message), code_(code), problem_size_(message.rfind("; ")) {}

  ErrorCode code() const noexcept { return code_; }
  std::string problem() const { return std::string(what()).substr(0, problem_size_); }
  std::string remedy() const {
    const std::string message = what();
    return problem_size_ < message.size() ? message.substr(problem_size_ + 2) : std::string();
  }

 private:
  ErrorCode code_;
  std::size_t problem_size_;
};

}  // namespace portackpt
