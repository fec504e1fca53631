// Loads and saves libtorch's modules and optimizers by path. It is all inline, so that the library
// itself needs no libtorch. docs/reference/cpp.md is its guide.
#pragma once

#include <portackpt/libtorch/module.hpp>
#include <portackpt/libtorch/optimizer.hpp>
#include <portackpt/libtorch/tensor.hpp>
#include <portackpt/portackpt.hpp>
