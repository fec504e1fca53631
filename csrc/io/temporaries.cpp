#include "io/temporaries.hpp"

#include <array>
#include <atomic>

#include "io/crc32c.hpp"

namespace portackpt::io {
namespace {

constexpr std::string_view kPrefix = ".portackpt.";
constexpr std::string_view kSuffix = ".tmp";

// Empty if this is no name of ours.
std::string_view tag_in(std::string_view name) {
  if (name.substr(0, kPrefix.size()) != kPrefix) return {};
  name.remove_prefix(kPrefix.size());
  const std::size_t dot = name.find('.');
  if (dot == std::string_view::npos) return {};
  const std::size_t end = name.find_first_not_of("0123456789", dot + 1);
  if (end == std::string_view::npos || name.substr(end) != kSuffix) return {};
  return name.substr(0, dot);
}

// How many calls a folder has yet to sit out. It takes no lock, which a forked child could find
// held. A race, or two large folders in one slot, only moves a search.
class Rest {
 public:
  explicit Rest(const std::string& folder)
      : key_(crc32c(folder)), slot_(slots_[key_ % slots_.size()]) {}

  bool take_one() {
    const std::uint64_t state = slot_;
    if (state >> 32 != key_ || static_cast<std::uint32_t>(state) == 0) return false;
    slot_ = state - 1;
    return true;
  }
  void grant(std::uint64_t calls) {
    if (calls > 0) slot_ = key_ << 32 | static_cast<std::uint32_t>(calls);
  }

 private:
  static inline std::array<std::atomic<std::uint64_t>, 1021> slots_{};
  std::uint64_t key_;
  std::atomic<std::uint64_t>& slot_;
};

}  // namespace

std::string temporary_path(FileSystem& file_system, const std::string& folder) {
  static std::atomic<unsigned> serial{0};
  const std::string unique = file_system.process_tag() + "." + std::to_string(serial++);
  return std::string(folder).append(kPrefix).append(unique).append(kSuffix);
}

void clear_abandoned(FileSystem& file_system, const std::string& folder) {
  Rest rest(folder);
  if (rest.take_one()) return;
  std::uint64_t count = 0;
  std::vector<std::string> ours;
  file_system.list(folder, [&](std::string_view name) {
    ++count;
    if (!tag_in(name).empty()) ours.emplace_back(name);
  });
  rest.grant(count / kNamesPerCall);
  for (const std::string& name : ours) {
    try {
      file_system.remove_if_abandoned(folder + name, tag_in(name));
    } catch (const SystemError&) {
      // It is another user's, or another save was quicker.
    }
  }
}

}  // namespace portackpt::io
