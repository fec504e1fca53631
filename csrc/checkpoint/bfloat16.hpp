// The one conversion that is common enough to be done while the bytes are in the processor's cache.
#pragma once

#include <string_view>

namespace portackpt::checkpoint {

// Rounds float32 to bfloat16 as torch does: to the nearest, ties to even, and a NaN to a quiet one.
// `into` gets half as many bytes. Neither side has to be aligned. Returns whether a finite value
// has become infinite.
bool round_to_bfloat16(std::string_view floats, char* into);

}  // namespace portackpt::checkpoint
