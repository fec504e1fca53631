// Files other than checkpoints, replaced and cleared away as checkpoints are.
#pragma once

#include <pybind11/pybind11.h>

namespace portackpt::python {

void bind_atomic_file(pybind11::module_& module);

}  // namespace portackpt::python
