// The public reader on spec/vectors/, whose README describes the listings and the verdicts.
#include <algorithm>
#include <map>
#include <numeric>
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

void check_verdicts(const std::string& table, const std::function<void(const std::string&)>& read) {
  const std::map<std::string, std::string> kinds{
      {"other", "format"},    {"unsealed", "format"}, {"invalid", "format"},
      {"damaged", "corrupt"}, {"limit", "limit"},     {"unsupported", "unsupported"}};
  std::istringstream rows(contents_of(VECTORS + table));
  int count = 0;
  for (std::string name, verdict, words; std::getline(rows >> name >> verdict >> std::ws, words);
       ++count) {
    CHECK_FAILS(kinds.at(verdict), words, read(name));
  }
  CHECK(count > 0);
}

// A view and a read have to agree on them.
std::vector<float> floats_of(const Reader& reader, const std::string& path) {
  const View<float> view = reader.view<float>(path);
  std::vector<float> values(view.size());
  reader.read(path, values.data(), values.size());
  CHECK(std::equal(values.begin(), values.end(), view.begin()));
  return values;
}

std::vector<float> counting(std::size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  return values;
}

std::vector<float> negated(std::vector<float> values, const std::vector<std::size_t>& places) {
  for (const std::size_t place : places) values.at(place) *= -1;
  return values;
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

TEST(every_invalid_vector_gets_its_verdict) {
  check_verdicts("/invalid/verdicts.txt", [](const std::string& name) {
    Reader(VECTORS "/invalid/" + name + ".h5").verify();
  });
}

TEST(an_incremental_vector_reads_as_one_file) {
  const Reader reader(VECTORS "/incremental/valid.h5");
  reader.verify();
  CHECK(reader.tensors() == std::vector<std::string>{"equal", "own", "tied", "w"});
  CHECK(floats_of(reader, "w") == counting(20) && floats_of(reader, "equal") == counting(20));
  CHECK(floats_of(reader, "array") == std::vector<float>{5, 6});
  CHECK(reader.get<double>("own") == 7 && reader.get<std::int64_t>("step") == 3);
  CHECK(reader.info("w").id == reader.info("tied").id);
  CHECK(shown(reader.info("w").attributes) == "parameter=1 requires_grad=1");
  CHECK(shown(reader.info("array").attributes) == "type=\"ndarray\"");
  CHECK(shown(reader.info("").attributes) == "format=\"portackpt\" format_version=1");
  CHECK(floats_of(Reader(VECTORS "/incremental/spaced-features.h5"), "w") == counting(20));
}

TEST(every_refused_incremental_vector_gets_its_verdict) {
  const Scratch scratch;
  check_verdicts("/incremental/verdicts.tsv", [&](const std::string& name) {
    std::string file = VECTORS "/incremental/" + name + ".h5";
    if (name == "base-missing") {  // beside base.h5, it only has a wrong hint
      CHECK(floats_of(Reader(file), "w") == counting(20));
      overwrite(scratch / "alone.h5", contents_of(file));
      file = scratch / "alone.h5";
    }
    Reader(file).verify();
  });
}

TEST(a_vector_with_deltas_reads_as_one_file) {
  const Reader reader(VECTORS "/incremental/deltas.h5");
  reader.verify();
  CHECK(floats_of(reader, "added") == negated(counting(18), {4, 12, 13, 14, 15, 16, 17}));
  CHECK(floats_of(reader, "removed") == negated(counting(9), {8}));
  CHECK(floats_of(reader, "same") == counting(600));
  CHECK(floats_of(reader, "shortened") == counting(310));
  CHECK(floats_of(reader, "tokens") ==
        negated(counting(600), {1, 2, 256, 513, 524, 525, 526, 527, 528, 529, 599}));
  CHECK(reader.info("added").shape == Shape{6, 3});
  CHECK(shown(reader.info("tokens").attributes) == "parameter=1");
  CHECK(shown(reader.info("removed").attributes) == "type=\"ndarray\"");

  std::vector<std::uint8_t> expected(200'000), found(expected.size(), 9);
  expected[65'535] = 1, expected[131'072] = 2, expected[131'082] = 3, expected[199'999] = 4;
  Reader(VECTORS "/incremental/deltas-in-segments.h5").read("w", found.data(), found.size());
  CHECK(found == expected);
}

TEST(every_refused_vector_with_deltas_gets_its_verdict) {
  check_verdicts("/incremental/deltas-verdicts.tsv", [](const std::string& name) {
    Reader(VECTORS "/incremental/" + name + ".h5").verify();
  });
}

TEST(the_rows_of_columns_have_paths) {
  const Reader reader(VECTORS "/columns/valid.h5");
  std::map<std::uint64_t, std::string> seen, seen_in_rows;
  CHECK(listing(reader, "", seen) == listing(Reader(VECTORS "/columns/rows.h5"), "", seen_in_rows));
  CHECK(reader.get<std::int64_t>("log/2/step") == 12);
  CHECK(reader.get<std::string>("log/0/name") == "a");
  CHECK(reader.list<std::int64_t>("mixed/0") == std::vector<std::int64_t>{1, 2});
  CHECK(floats_of(reader, "replay/1/0") == std::vector<float>{2, 3});
  CHECK(reader.info("replay/0/1").id == reader.info("replay/1/0").id);
  CHECK(reader.tensors("replay").size() == 6 && !reader.contains("log/3"));
  float element = 0;
  reader.read_box("replay/2/0", {{1}, {1}}, &element, 1);
  CHECK(element == 5);
}

TEST(every_refused_vector_with_columns_gets_its_verdict) {
  check_verdicts("/columns/verdicts.tsv", [](const std::string& name) {
    const Reader reader(VECTORS "/columns/" + name + ".h5");
    reader.verify();
    reader.tensors();
  });
}

TEST(a_sharded_vector_reads_as_one_file) {
  CHECK(floats_of(Reader(VECTORS "/sharded"), "w") == counting(4));
  const Reader reader(VECTORS "/directories/valid");
  reader.verify();
  CHECK(reader.children("", true) == std::vector<std::string>{"empty", "model", "scalar", "step"});
  CHECK(reader.tensors().size() == 5 && reader.get<std::int64_t>("step") == 3);
  for (const std::string& path : reader.tensors()) {
    CHECK(floats_of(reader, path) == counting(reader.info(path).nbytes / sizeof(float)));
  }
  const Info info = reader.info("model.pinwheel");
  CHECK(info.shape == Shape{6, 7} && info.device == "cpu" && info.attributes.empty());
  CHECK_FAILS("unsupported", "open its directory", Reader(VECTORS "/sharded/index.h5"));
}

TEST(every_refused_sharded_vector_gets_its_verdict) {
  for (const char* table : {"/directories/verdicts.tsv", "/directories/compressed-verdicts.tsv"}) {
    check_verdicts(
        table, [](const std::string& name) { Reader(VECTORS "/directories/" + name).verify(); });
  }
}

TEST(a_vector_with_a_compressed_shard_and_one_of_deltas_reads_as_one_file) {
  const Reader reader(VECTORS "/directories/compressed");
  reader.verify();
  CHECK(floats_of(reader, "same") == counting(20) && floats_of(reader, "w") == counting(12));
}

TEST(a_collective_vector_reads_as_the_file_that_is_merged_from_it) {
  std::map<std::uint64_t, std::string> seen;
  const Reader reader(VECTORS "/directories/ranks");
  reader.verify();
  CHECK(listing(reader, "", seen) == contents_of(VECTORS "/valid/ranks.txt"));
  CHECK(reader.tensors("model") ==
        std::vector<std::string>{"model/bottom", "model/rows", "model/tied", "model/top"});
  CHECK(reader.tensors().size() == 8 && reader.info("own").device == "cuda");
  CHECK(floats_of(reader, "own") == counting(20) && floats_of(reader, "array") == counting(20));
  CHECK(floats_of(reader, ".ranks/.1/own").front() == 100);
  CHECK(reader.get<std::int64_t>(".ranks/.1/position") == 11);
  std::vector<float> box(4);
  reader.read_box("model/tied", {{1, 1}, {2, 2}}, box.data(), box.size());
  CHECK(box == std::vector<float>{4, 5, 7, 8});
}

TEST(every_refused_collective_vector_gets_its_verdict) {
  check_verdicts("/directories/ranks-verdicts.tsv",
                 [](const std::string& name) { Reader(VECTORS "/directories/" + name).verify(); });
  CHECK_FAILS("unsupported", "open its directory", Reader(VECTORS "/directories/ranks/index.h5"));
  CHECK_FAILS("format", "ranks without shards",
              Reader(VECTORS "/directories/ranks-alone/index.h5"));
}

}  // namespace portackpt::tests
