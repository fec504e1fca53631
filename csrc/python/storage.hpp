// A Python object as the place where a base or shards lie.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "resolve/storage.hpp"

namespace portackpt::python {

// `storage` is as `_BaseStorage` or `_ShardStorage` in portackpt/_core.pyi.
std::unique_ptr<resolve::Storage> open_storage(const pybind11::object& storage);

// UTF-8, with an escape for each surrogate, as a name that is no UTF-8 has them.
std::string encoded(pybind11::handle text);

}  // namespace portackpt::python
