// Words that the errors of bases and shards share.
#pragma once

#include <portackpt/error.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tree.hpp"

namespace portackpt::resolve {

constexpr std::size_t kListed = 8;  // names in one message

constexpr const char* kReportIt = "report this as a bug in the program that wrote the file";
constexpr const char* kFindTheBase =
    "put the base back next to this file, or say where an undamaged copy is with `base` (--base in "
    "the command)";
constexpr const char* kCopyTheDirectory = "copy the directory again, or use another checkpoint";

// As in "a, b and 7 more", given the first few of `total` names.
std::string listed(const std::vector<std::string>& first, std::size_t total);

// As in "the shard a" and "the shards a, b".
std::string the_shards(const std::set<std::string>& names);

// In quotes, and with escapes for control characters.
std::string in_quotes(std::string_view text);

std::string describe(DType dtype, const hdf5::Shape& shape);

// `subject` is a path, or "the file".
[[noreturn]] void throw_invalid(std::string_view subject, const std::string& problem);

}  // namespace portackpt::resolve
