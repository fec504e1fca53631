// The names of files that are being written, and the removal of those whose writer died.
#pragma once

#include <string>

#include "io/file.hpp"

namespace portackpt::io {

// Another one each time. Here a folder's path ends in a slash.
std::string temporary_path(FileSystem& file_system, const std::string& folder);

// Never fails. A large folder is searched by a process's first call and then only now and then, so
// that on average a call lists at most kNamesPerCall names.
void clear_abandoned(FileSystem& file_system, const std::string& folder);

constexpr std::uint64_t kNamesPerCall = 256;

}  // namespace portackpt::io
