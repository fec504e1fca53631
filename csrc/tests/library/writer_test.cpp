#include <portackpt/portackpt.hpp>

#include "tests/check.hpp"
#include "tests/scratch.hpp"

namespace portackpt::tests {

using namespace std::string_literals;

TEST(keys_are_spelled_as_specified) {
  const std::vector<std::pair<std::string, std::string>> spellings{{"fc.weight", "fc.weight"},
                                                                   {"", "%"},
                                                                   {"a/b", "a%2Fb"},
                                                                   {".x@", "%2Ex@"},
                                                                   {"@1", "%401"},
                                                                   {"5%\n\x7F", "5%25%0A%7F"},
                                                                   {"한é", "한é"},
                                                                   {"\0"s, "%00"},
                                                                   {"\xED\xB2\x80!", "%ED%B2%80!"}};
  for (const auto& [key, name] : spellings) CHECK(escape(key) == name && unescape(name) == key);
  CHECK(unescape("%zz%4") == "%zz%4");
}

TEST(plain_values_are_stored_as_specified) {
  const Scratch scratch;
  Writer writer(scratch / "f");
  writer.set("none", nullptr);
  writer.set("flag", true);
  writer.set("small", std::int8_t{-2});
  writer.set("huge", ~std::uint64_t{0});
  writer.set("complex", std::complex<double>(1, 2));
  writer.set("empty", "");
  writer.set("nul", "a\0b"s);
  writer.set("long", std::string(5000, 'x'));
  writer.commit();
  const Reader reader(scratch / "f");
  CHECK(reader.info("none").type == "none" && reader.info("none").shape == Shape{0});
  CHECK(reader.get<bool>("flag") && reader.get<std::int64_t>("small") == -2);
  CHECK(std::string(static_cast<const char*>(reader.map("huge", DType::string).get()), 18) ==
        "0xffffffffffffffff");
  CHECK_FAILS("mismatch", "huge is of type int", reader.get<std::int64_t>("huge"));
  CHECK(reader.get<std::complex<double>>("complex") == std::complex<double>(1, 2));
  CHECK(reader.get<std::string>("empty").empty() && reader.info("empty").nbytes == 1);
  CHECK(reader.get<std::string>("nul") == "a\0b"s && reader.info("nul").dtype == DType::uint8);
  CHECK(reader.get<std::string>("long") == std::string(5000, 'x'));
}

TEST(a_lone_value_makes_a_root_of_type_value) {
  const Scratch scratch;
  Writer writer(scratch / "f");
  writer.set(".value", 1);
  writer.commit();
  CHECK(Reader(scratch / "f").info("").type == "value");
}

TEST(a_large_group_keeps_its_order_and_its_links) {
  const Scratch scratch;
  Writer writer(scratch / "f");
  std::vector<std::string> names;
  for (int i = 100; i > 0; --i) writer.set("a/" + names.emplace_back(std::to_string(i)), i);
  writer.link("b", "a");
  writer.commit();
  const Reader reader(scratch / "f");
  CHECK(reader.children("b") == names && reader.info("a").id == reader.info("b").id);
  CHECK(reader.get<std::int64_t>("b/42") == 42);
  CHECK_FAILS("mismatch", "94, 93 and 92 more", reader.info("a/0"));
}

TEST(a_mistake_adds_nothing_and_the_writer_goes_on) {
  const Scratch scratch;
  Writer writer(scratch / "f");
  writer.set("a/b", 1);
  writer.add_group("list", "list");
  CHECK_FAILS("argument", "/f: cannot write a/b: the path exists", writer.set("a/b", 2));
  CHECK_FAILS("argument", "through a dataset", writer.set("a/b/c", 2));
  CHECK_FAILS("argument", "escape()", writer.set("x//y", 2));
  CHECK_FAILS("argument", "escape()", writer.set("x/.order", 2));
  CHECK_FAILS("argument", "the root is a group", writer.set("", 2));
  CHECK_FAILS("argument", "in that order", writer.set("list/1", 2));
  CHECK_FAILS("argument", "not UTF-8", writer.set("x", "\xFF"));
  CHECK_FAILS("argument", "negative", writer.add("x", DType::int8, {-1}, ""));
  CHECK_FAILS("argument", "null", writer.add("x", DType::int8, {1}, nullptr));
  CHECK_FAILS("argument", "not UTF-8", writer.add("x/y", DType::int8, {1}, "", "\xFF"));
  CHECK_FAILS("argument", "own attributes",
              writer.add_dataset("x", DType::int8, {}, "", {{"shape", ""s}}));
  CHECK_FAILS("argument", "not UTF-8", writer.add_group("x", "\xFF"));
  CHECK_FAILS("argument", "not there", writer.link("x", "absent"));
  CHECK_FAILS("argument", "cycle", writer.link("a/x/y", "a"));
  writer.commit();
  const Reader reader(scratch / "f");
  CHECK(reader.children() == std::vector<std::string>{"a", "list"});
  CHECK(reader.children("a").size() == 1 && reader.get<std::int64_t>("a/b") == 1);
}

TEST(without_a_commit_the_old_file_stays) {
  const Scratch scratch;
  overwrite(scratch / "f", "old");
  Writer(scratch / "f").set("a", 1);
  Writer writer(scratch / "f");
  std::string deep = "a";
  for (int level = 1; level < 251; ++level) deep += "/a";
  writer.set(deep, 1);
  CHECK_FAILS("limit", "levels of nesting", writer.commit());
  CHECK_FAILS("argument", "closed", writer.commit());
  CHECK(contents_of(scratch / "f") == "old" && scratch.file_count() == 1);
}

}  // namespace portackpt::tests
