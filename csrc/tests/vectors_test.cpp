// The public reader on spec/vectors/, whose README describes the listings and the verdicts.
#include <algorithm>
#include <map>
#include <portackpt/portackpt.hpp>
#include <sstream>

#include "tests/check.hpp"
#include "tests/scratch.hpp"

namespace portackpt::tests {
namespace {

std::string shown(const std::string& text) { return '"' + text + '"'; }
std::string shown(std::int64_t number) { return std::to_string(number); }
std::string shown(const Shape& numbers) {
  std::string text;
  for (const std::int64_t number : numbers) text += (text.empty() ? "" : ", ") + shown(number);
  return "[" + text + "]";
}

std::string shown(Attributes attributes) {
  std::sort(attributes.begin(), attributes.end(),
            [](const Attribute& a, const Attribute& b) { return a.name < b.name; });
  std::string text;
  for (const Attribute& each : attributes) {
    text += (text.empty() ? "" : " ") + each.name + "=";
    text += std::visit([](const auto& value) { return shown(value); }, each.value);
  }
  return text;
}

std::string hex_of(const Reader& reader, const std::string& path, const Info& info) {
  std::vector<unsigned char> bytes(info.nbytes);
  reader.read({{path, bytes.data(), bytes.size()}});
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const unsigned char byte : bytes) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

std::string listing(const Reader& reader, const std::string& path,
                    std::map<std::uint64_t, std::string>& seen) {
  const Info info = reader.info(path);
  const auto [first, is_new] = seen.emplace(info.id, path);
  if (!is_new) return "/" + path + "\t= /" + first->second + "\n";
  std::string text =
      "/" + path + "\t" + (info.is_group ? "group" : describe(info.dtype, info.shape));
  text += "\t" + shown(info.attributes) + "\t" + (info.is_group ? "" : hex_of(reader, path, info));
  text.erase(text.find_last_not_of('\t') + 1) += "\n";
  std::vector<std::string> names = reader.children(path, true);
  const auto is_item = [](const std::string& name) { return name[0] != '.'; };
  std::sort(std::stable_partition(names.begin(), names.end(), is_item), names.end());
  for (const std::string& name : names) text += listing(reader, join(path, name), seen);
  return text;
}

}  // namespace

TEST(every_valid_vector_holds_what_its_listing_says) {
  std::istringstream sums(contents_of(VECTORS "/SHA256SUMS"));
  int count = 0;
  for (std::string digest, expected; sums >> digest >> expected;) {
    const std::size_t suffix = expected.find(".txt");
    if (suffix == std::string::npos) continue;
    const std::string file = expected.substr(0, suffix) + ".h5";
    ++count;
    std::map<std::uint64_t, std::string> seen;
    const std::string found = listing(Reader(VECTORS "/" + file), "", seen);
    check(found == contents_of(VECTORS "/" + expected), file.c_str(), __FILE__, __LINE__);
  }
  CHECK(count > 0);
}

TEST(a_later_dtype_is_neither_read_as_another_nor_copied) {
  const Reader reader(VECTORS "/valid/later-additions.h5");
  std::uint8_t byte = 0;
  CHECK_FAILS("mismatch", "dtype x-unknown", reader.view<std::uint8_t>("new_dtype"));
  CHECK_FAILS("mismatch", "dtype x-unknown", reader.read("new_dtype", &byte, 1));
  CHECK_FAILS("mismatch", "dtype x-unknown", reader.get<std::int64_t>("new_dtype"));
  CHECK(reader.tensors() == std::vector<std::string>{"known/w"});
  const Scratch scratch;
  Writer writer(scratch / "copy.h5");
  writer.add_dataset("x", DType::uint8, {}, &byte, reader.info("new_dtype").attributes);
  CHECK_FAILS("unsupported", "dtype x-unknown", writer.commit());
}

TEST(an_incremental_file_is_refused_with_the_names_of_its_feature_and_its_base) {
  CHECK_FAILS("unsupported", "`base`, as some of its tensors lie in base.h5",
              Reader(VECTORS "/incremental/valid.h5"));
  Reader(VECTORS "/incremental/base.h5").verify();
}

TEST(every_invalid_vector_gets_its_verdict) {
  const std::map<std::string, std::string> kinds{
      {"other", "format"},    {"unsealed", "format"}, {"invalid", "format"},
      {"damaged", "corrupt"}, {"limit", "limit"},     {"unsupported", "unsupported"}};
  std::istringstream rows(contents_of(VECTORS "/invalid/verdicts.txt"));
  int count = 0;
  for (std::string name, verdict, words; std::getline(rows >> name >> verdict >> std::ws, words);
       ++count) {
    CHECK_FAILS(kinds.at(verdict), words, Reader(VECTORS "/invalid/" + name + ".h5").verify());
  }
  CHECK(count > 0);
}

}  // namespace portackpt::tests
