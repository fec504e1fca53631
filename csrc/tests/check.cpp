#include "tests/check.hpp"

#include <array>
#include <cstdio>
#include <random>
#include <system_error>
#include <vector>

#include "io/crc32c.hpp"

namespace portackpt::tests {
namespace {

struct Test {
  const char* name;
  void (*body)();
};

std::vector<Test>& all_tests() {
  static std::vector<Test> tests;
  return tests;
}

[[noreturn]] void fail(const std::string& what, const char* file, int line) {
  throw Failure{std::string(file) + ":" + std::to_string(line) + ": " + what};
}

std::string run(const Test& test) {
  try {
    return outcome(test.body);
  } catch (const Failure& failure) {
    return failure.message;
  }
}

}  // namespace

bool enrol(const char* name, void (*body)()) noexcept {
  all_tests().push_back({name, body});
  return true;
}

void check(bool holds, const char* what, const char* file, int line) {
  if (!holds) fail(what, file, line);
}

std::string outcome(const std::function<void()>& call) {
  constexpr std::array kCodes{"format", "corrupt", "unsupported", "limit", "mismatch"};
  try {
    call();
    return "ok";
  } catch (const Error& error) {
    return kCodes.at(static_cast<std::size_t>(error.code())) + std::string(": ") + error.what();
  } catch (const std::system_error& error) {
    return "errno " + std::to_string(error.code().value()) + ": " + error.what();
  } catch (const std::invalid_argument& error) {
    return std::string("argument: ") + error.what();
  } catch (const std::logic_error& error) {
    return std::string("logic: ") + error.what();
  } catch (const std::exception& error) {
    return std::string("other: ") + error.what();
  }
}

void check_outcome(const std::string& found, std::string_view kind, std::string_view words,
                   const char* file, int line) {
  if (found.substr(0, found.find(':')) == kind && found.find(words) != std::string::npos) return;
  fail("expected " + std::string(kind) + " with \"" + std::string(words) + "\", found " + found,
       file, line);
}

std::string from_hex(std::string_view digits) {
  std::string bytes;
  for (std::size_t i = 0; i < digits.size(); ++i) {
    if (digits[i] == ' ') continue;
    bytes += static_cast<char>(std::stoi(std::string(digits.substr(i++, 2)), nullptr, 16));
  }
  return bytes;
}

std::string noise(std::size_t size, unsigned seed) {
  std::minstd_rand generator(seed);
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(generator() >> 8);
  return bytes;
}

}  // namespace portackpt::tests

// An argument selects the tests whose names contain it.
int main(int argc, char** argv) {
  using namespace portackpt;
  std::printf("CRC32C kernel: %s\n", io::crc32c_kernel().name);
  int passed = 0;
  int failed = 0;
  for (const tests::Test& test : tests::all_tests()) {
    if (argc > 1 && std::string_view(test.name).find(argv[1]) == std::string_view::npos) continue;
    const std::string result = tests::run(test);
    ++(result == "ok" ? passed : failed);
    if (result != "ok") std::printf("FAILED %s\n  %s\n", test.name, result.c_str());
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed == 0 && passed > 0 ? 0 : 1;
}
