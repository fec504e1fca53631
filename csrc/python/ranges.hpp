#pragma once

#include <pybind11/pybind11.h>

namespace portackpt::python {

void bind_ranges(pybind11::module_& module);

}  // namespace portackpt::python
