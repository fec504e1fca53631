// Hands memory to torch as a DLPack capsule, so that the extension needs no libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include "checkpoint/tree.hpp"
#include "io/memory.hpp"

namespace portackpt::python {

// DLPack cannot name every dtype; the rest travel as signed integers of the same size.
bool travels_as_integer(DType dtype);

pybind11::object make_capsule(io::Memory memory, const checkpoint::Dataset& dataset);

}  // namespace portackpt::python
