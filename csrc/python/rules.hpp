#pragma once

#include <pybind11/pybind11.h>

namespace portackpt::python {

// Adds the rules for names and boxes that Python's writers share with the core's reader.
void bind_rules(pybind11::module_& module);

}  // namespace portackpt::python
