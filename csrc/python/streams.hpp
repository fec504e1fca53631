// Python objects as the core's memory, sources, sinks and progress callbacks.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "io/file.hpp"
#include "io/parallel.hpp"

namespace portackpt::python {

inline char* pointer_to(std::uintptr_t address) {
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr): from data_ptr()
}

// From a path as bytes, or an object with `size` and `read_into(offset, memoryview) -> int`. It
// may also have `request_size` and `parallelism`, as in io::ReadHints.
std::unique_ptr<io::Source> open_source(const pybind11::object& source);

// From a path as bytes, or an object with `write_at(offset, bytes) -> int`.
std::unique_ptr<io::Sink> open_sink(const pybind11::object& sink);

// Runs Python's signal handlers and throws what they raise. It takes the GIL itself.
void check_signals();

// Also lets Ctrl-C through, so it is worth calling when `callback` is None.
io::Progress make_progress(pybind11::handle callback);

}  // namespace portackpt::python
