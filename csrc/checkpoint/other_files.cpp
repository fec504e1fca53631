#include "checkpoint/other_files.hpp"

#include <algorithm>

#include "hdf5/superblock.hpp"

namespace portackpt::checkpoint {
namespace {

// HDF5 lets any bytes come first, if they fill a power of two from 512 on.
bool has_user_block(io::Source& source) {
  std::string found(hdf5::kSignature.size(), '\0');
  for (std::uint64_t at = 512; at != 0 && at + found.size() <= source.size(); at *= 2) {
    if (io::read_exactly(source, at, found.data(), found.size()) && found == hdf5::kSignature) {
      return true;
    }
  }
  return false;
}

constexpr std::string_view kWhiteSpace = " \t\r\n";

bool is_printable(char byte) {
  return (byte >= ' ' && byte <= '~') || kWhiteSpace.find(byte) != std::string_view::npos;
}

std::string found_instead(const std::string& found, const char* remedy) {
  return "expected a portackpt checkpoint but found " + found + "; " + remedy;
}

[[noreturn]] void refuse(const std::string& found, const char* remedy) {
  throw Error(ErrorCode::format, found_instead(found, remedy));
}

[[noreturn]] void refuse_format(const std::string& found) {
  throw Convertible(false, found_instead(found, "turn it into one with `portackpt convert`"));
}

}  // namespace

void throw_unsealed(const std::string& why) {
  throw Convertible(
      true,
      why + "; read it with foreign=True, or copy it into a checkpoint with `portackpt convert`");
}

void explain_other_file(io::Source& source, std::string_view head) {
  const auto starts = [&](std::string_view prefix) { return head.rfind(prefix, 0) == 0; };
  if (head.empty()) refuse("an empty file", "save or download it again");
  if (starts(hdf5::kSignature)) {
    throw_unsealed("this HDF5 file has no portackpt seal, so another program wrote or repacked it");
  }
  // Before the next two, since the length that it starts with can look like either.
  if (head.size() > 8 && head[7] == '\0' && head[8] == '{') refuse_format("a safetensors file");
  if (starts("PK\3\4") || starts("PK\5\6")) {
    refuse_format("a zip archive, such as a .pt or .npz file");
  }
  if (starts("\x80")) refuse_format("a pickle, such as an old .pt file");
  if (has_user_block(source)) {
    throw_unsealed("this HDF5 file starts with a user block, so another program wrote it");
  }
  if (head.find_first_not_of('\0') == std::string_view::npos) {
    refuse("only zeros at its start, as in a half-finished download", "download it again");
  }
  if (starts("version https://git-lfs")) refuse("a Git LFS pointer", "run `git lfs pull`");

  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (starts(kByteOrderMark)) head.remove_prefix(kByteOrderMark.size());
  head.remove_prefix(std::min(head.find_first_not_of(kWhiteSpace), head.size()));
  if (starts("<")) refuse("a web page, perhaps a download's error page", "download it again");
  if (std::all_of(head.begin(), head.end(), is_printable)) {
    refuse("text, perhaps a download's error message, which is not HDF5",
           "look at it, and check the path or download it again");
  }
  refuse("a file that is not HDF5", "check the path");
}

}  // namespace portackpt::checkpoint
