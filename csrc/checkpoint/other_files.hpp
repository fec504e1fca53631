// Says what a file is that is not a sealed checkpoint, and what to do about it.
#pragma once

#include <string>
#include <string_view>

#include "io/file.hpp"

namespace portackpt::checkpoint {

[[noreturn]] void throw_unsealed(const std::string& why);

// `head` is the file's first bytes.
[[noreturn]] void explain_other_file(io::Source& source, std::string_view head);

}  // namespace portackpt::checkpoint
