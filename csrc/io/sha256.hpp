// SHA-256, of FIPS 180-4.
#pragma once

#include <string>
#include <string_view>

namespace portackpt::io {

// As 64 hexadecimal digits in lower case.
std::string sha256(std::string_view bytes);

}  // namespace portackpt::io
