#pragma once

#include <pybind11/pybind11.h>

namespace portackpt::python {

// Adds portackpt._core.Writer.
void bind_writer(pybind11::module_& module);

}  // namespace portackpt::python
