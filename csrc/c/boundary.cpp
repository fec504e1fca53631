#include "c/boundary.hpp"

#include <array>
#include <cstdio>
#include <new>
#include <system_error>

namespace portackpt::c {
namespace {

// Of a fixed size, so that reporting cannot fail in its turn.
thread_local std::array<char, 8192> last_message;
thread_local int last_errno;

portackpt_status record(portackpt_status status, const char* message, int number = 0) noexcept {
  static_cast<void>(std::snprintf(last_message.data(), last_message.size(), "%s", message));
  last_errno = number;
  return status;
}

portackpt_status status_of(ErrorCode code) noexcept {
  switch (code) {
    case ErrorCode::format:
      return PORTACKPT_FORMAT;
    case ErrorCode::corrupt:
      return PORTACKPT_CORRUPT;
    case ErrorCode::unsupported:
      return PORTACKPT_UNSUPPORTED;
    case ErrorCode::limit:
      return PORTACKPT_LIMIT;
    case ErrorCode::mismatch:
      return PORTACKPT_MISMATCH;
  }
  return PORTACKPT_INTERNAL;
}

}  // namespace

portackpt_status fail() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(status_of(error.code()), error.what());
  } catch (const std::system_error& error) {
    return record(PORTACKPT_SYSTEM, error.what(), error.code().value());
  } catch (const std::invalid_argument& error) {
    return record(PORTACKPT_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return record(PORTACKPT_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return record(PORTACKPT_INTERNAL, error.what());
  } catch (...) {
    return record(PORTACKPT_INTERNAL, "an unknown exception");
  }
}

DType dtype_named(const char* name) {
  if (const auto dtype = dtype_of(given(name))) return *dtype;
  throw std::invalid_argument(std::string(name) + " is not a dtype; use a name such as float32");
}

bool only_flag(std::uint32_t flags, std::uint32_t flag) {
  if ((flags & ~flag) != 0) throw std::invalid_argument("a flag that this function does not take");
  return flags != 0;
}

}  // namespace portackpt::c

uint32_t portackpt_abi_version(void) { return PORTACKPT_ABI_VERSION; }
const char* portackpt_version(void) { return PORTACKPT_VERSION; }
const char* portackpt_last_error(void) { return portackpt::c::last_message.data(); }
int32_t portackpt_last_errno(void) { return portackpt::c::last_errno; }
