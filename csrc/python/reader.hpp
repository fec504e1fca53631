#pragma once

#include <pybind11/pybind11.h>

namespace portackpt::python {

// Adds `SealedFile`, `Reader` and `open_directory`.
void bind_reader(pybind11::module_& module);

}  // namespace portackpt::python
