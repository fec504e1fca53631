// A test harness small enough to cross-compile anywhere.
#pragma once

#include <functional>
#include <portackpt/error.hpp>
#include <string>
#include <string_view>

namespace portackpt::tests {

bool enrol(const char* name, void (*body)()) noexcept;

// Not a std::exception, so that the code under test cannot take it for an error of its own.
struct Failure {
  std::string message;
};

void check(bool holds, const char* what, const char* file, int line);

// How `call` ended: "ok", or the kind of error, a colon and its message. The kinds are ErrorCode's
// names, "errno N", "argument", "logic" and "other".
std::string outcome(const std::function<void()>& call);

void check_outcome(const std::string& found, std::string_view kind, std::string_view words,
                   const char* file, int line);

std::string from_hex(std::string_view digits);

// The same bytes on every platform.
std::string noise(std::size_t size, unsigned seed = 1);

}  // namespace portackpt::tests

#define TEST(name)                                                            \
  static void name();                                                         \
  static const bool name##_enrolled = ::portackpt::tests::enrol(#name, name); \
  static void name()

#define CHECK(...) ::portackpt::tests::check((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

// The statement must throw an error of this kind, with these words in its message.
#define CHECK_FAILS(kind, words, ...)                                                        \
  ::portackpt::tests::check_outcome(::portackpt::tests::outcome([&] { __VA_ARGS__; }), kind, \
                                    words, __FILE__, __LINE__)
