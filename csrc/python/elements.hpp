// Loops over the elements of tensors, for which NumPy is several times slower.
#pragma once

#include <pybind11/pybind11.h>

namespace portackpt::python {

void bind_elements(pybind11::module_& module);

}  // namespace portackpt::python
