#include "resolve/messages.hpp"

#include <portackpt/node.hpp>

#include "checkpoint/dtypes.hpp"

namespace portackpt {

// It is here and not with the public classes, since Python's extension links none of those.
std::string describe(DType dtype, const Shape& shape) {
  std::string text = std::string(checkpoint::info(dtype).name) + "[";
  for (std::size_t i = 0; i < shape.size(); ++i) {
    text.append(i == 0 ? "" : ", ").append(std::to_string(shape[i]));
  }
  return text + "]";
}

namespace resolve {

std::string listed(const std::vector<std::string>& first, std::size_t total) {
  std::string text;
  for (const std::string& name : first) text.append(text.empty() ? "" : ", ").append(name);
  if (total > first.size()) text += " and " + std::to_string(total - first.size()) + " more";
  return total == 0 ? "nothing" : text;
}

std::string the_shards(const std::set<std::string>& names) {
  std::vector<std::string> first;
  for (const std::string& name : names) {
    if (first.size() < kListed) first.push_back(name);
  }
  return (names.size() == 1 ? "the shard " : "the shards ") + listed(first, names.size());
}

std::string in_quotes(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown = "'";
  for (const char each : text) {
    const auto byte = static_cast<unsigned char>(each);
    if (byte < 0x20 || byte == 0x7F) {
      shown += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
    } else {
      shown += each;
    }
  }
  return shown + "'";
}

std::string describe(DType dtype, const hdf5::Shape& shape) {
  return portackpt::describe(dtype, Shape(shape.begin(), shape.end()));
}

void throw_invalid(std::string_view subject, const std::string& problem) {
  throw Error(ErrorCode::format, std::string(subject) + " breaks the format: " + problem,
              kReportIt);
}

}  // namespace resolve
}  // namespace portackpt
