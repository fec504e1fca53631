#pragma once

#include <memory>
#include <string>

#include "io/file.hpp"

namespace portackpt::io {

// A sink whose bytes appear at `path` all at once, on close(). Dropped before that, it leaves
// nothing behind, and what a killed process leaves is cleared by a later call. If sync() was
// called, close() makes the new name durable too. A pipe or a device cannot be replaced, so it is
// written directly. So is a file in a bucket that cannot rename, after a warning if it exists.
std::unique_ptr<Sink> replace_atomically(FileSystem& file_system, const std::string& path);

}  // namespace portackpt::io
