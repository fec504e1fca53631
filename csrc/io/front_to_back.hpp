#pragma once

#include <memory>

#include "io/file.hpp"

namespace portackpt::io {

// Gives `target` its bytes in order, from one thread. A file that does not begin with reserve() may
// come in any order, so it is gathered in the system's folder for temporary files first.
std::unique_ptr<Sink> front_to_back(FileSystem& file_system, std::unique_ptr<Sink> target);

}  // namespace portackpt::io
