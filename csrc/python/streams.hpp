// Python objects as the core's sources, sinks and progress callbacks.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "io/file.hpp"
#include "io/parallel.hpp"

namespace portackpt::python {

// From a path as bytes, or an object with `size` and `read_into(offset, memoryview) -> int`.
std::unique_ptr<io::Source> open_source(const pybind11::object& source);

// From a path as bytes, or an object with `write_at(offset, bytes) -> int`.
std::unique_ptr<io::Sink> open_sink(const pybind11::object& sink);

// Also lets Ctrl-C through, so it is worth calling when `callback` is None.
io::Progress make_progress(pybind11::handle callback);

}  // namespace portackpt::python
