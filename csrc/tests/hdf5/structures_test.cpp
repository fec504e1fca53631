// The expected bytes are those of spec/hdf5-subset.md.
#include "hdf5/datatype.hpp"
#include "hdf5/lookup3.hpp"
#include "hdf5/object.hpp"
#include "hdf5/superblock.hpp"
#include "tests/check.hpp"

namespace portackpt::tests {
namespace {

const std::string kUndefined(8, '\xFF');

std::string checksummed(std::string bytes) {
  hdf5::put<std::uint32_t>(bytes, hdf5::lookup3(bytes));
  return bytes;
}

std::string header_of(const std::string& messages) {
  std::string header = "OHDR\2\2";
  hdf5::put<std::uint32_t>(header, messages.size());
  return checksummed(header + messages);
}

hdf5::Object parse(const std::string& bytes) {
  hdf5::Cursor cursor(bytes);
  return hdf5::read_object(cursor, [](const char*, const hdf5::Object&) {});
}

const std::string kGroupMessages =
    from_hex("02 1200 00 0000") + kUndefined + kUndefined + from_hex("0A 0600 00 0001 FFFF 0600");

}  // namespace

// From the self-test in Bob Jenkins' lookup3.c.
TEST(lookup3_gives_the_published_values) {
  CHECK(hdf5::lookup3("") == 0xDEADBEEF);
  CHECK(hdf5::lookup3("Four score and seven years ago") == 0x17770551);
}

TEST(the_superblock_is_as_specified_and_no_bit_of_it_may_change) {
  std::string bytes;
  hdf5::write_superblock(bytes, {0x1234, 0x56});
  CHECK(bytes == checksummed(from_hex("894844460D0A1A0A 02 08 08 00 0000000000000000") +
                             kUndefined + from_hex("3412000000000000 5600000000000000")));
  CHECK(hdf5::read_superblock(bytes)->end_of_file == 0x1234);
  CHECK(hdf5::read_superblock(bytes)->root == 0x56);
  for (std::size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    std::string flipped = bytes;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << bit % 8));
    CHECK(!hdf5::read_superblock(flipped));
  }
}

TEST(datatypes_are_as_specified) {
  CHECK(hdf5::integer_type(4, true) == from_hex("10080000 04000000 0000 2000"));
  CHECK(hdf5::integer_type(2, false) == from_hex("10000000 02000000 0000 1000"));
  CHECK(hdf5::float_type(4, 8) == from_hex("11201F00 04000000 0000 2000 17 08 00 17 7F000000"));
  CHECK(hdf5::float_type(2, 8) == from_hex("11200F00 02000000 0000 1000 07 08 00 07 7F000000"));
  CHECK(hdf5::string_type(5) == from_hex("13110000 05000000"));
  CHECK(hdf5::string_size(hdf5::string_type(5)) == 5U);
  CHECK(!hdf5::string_size(hdf5::string_type(0)) && !hdf5::string_size(hdf5::boolean_type()));
}

TEST(a_group_is_as_specified) {
  hdf5::Object group;
  group.links = {{"ab", 0x40}};
  group.references = 2;
  std::string bytes;
  hdf5::write_object(bytes, group);
  CHECK(bytes == header_of(kGroupMessages + from_hex("06 0F00 00 011101 0200 6162 4000000000000000"
                                                     "16 0500 00 00 02000000")));
  const hdf5::Object back = parse(bytes);
  CHECK(back.links.size() == 1 && back.links[0].name == "ab" && back.links[0].address == 0x40);
  CHECK(back.references == 2 && back.datatype.empty());
}

TEST(a_dataset_keeps_every_kind_of_attribute_and_no_part_of_it_parses) {
  const std::string datatype = hdf5::complex_type(4, 8);
  hdf5::Object dataset;
  dataset.datatype = datatype;
  dataset.shape = {2, 3};
  dataset.data_address = 64;
  dataset.data_size = 48;
  dataset.attributes = {{"text", std::string("größe")},
                        {"empty", std::string()},
                        {"number", std::int64_t{-1}},
                        {"list", std::vector<std::int64_t>{1, -2}},
                        {"none", std::vector<std::int64_t>{}}};
  std::string bytes;
  hdf5::write_object(bytes, dataset);
  const hdf5::Object back = parse(bytes);
  CHECK(back.datatype == datatype && back.shape == dataset.shape);
  CHECK(back.data_address == 64 && back.data_size == 48 && back.attributes == dataset.attributes);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    CHECK_FAILS("other", "past its end", parse(bytes.substr(0, size)));
  }
}

TEST(hdf5_outside_the_subset_is_refused) {
  const auto with = [](const char* hex) { parse(header_of(kGroupMessages + from_hex(hex))); };
  CHECK_FAILS("other", "type 16", with("10 0000 00"));  // a continuation
  CHECK_FAILS("other", "type 255", with("FF 0000 00"));
  CHECK_FAILS("other", "hard link", with("06 0800 00 0108 01 0161 0100 62"));  // a soft link
  CHECK_FAILS("other", "flags", with("16 0500 02 00 02000000"));
  CHECK_FAILS("other", "repeated", with("0A 0600 00 0001 FFFF 0600"));
  CHECK_FAILS("other", "group info", with("0A 0600 00 0001 0800 0600"));
  CHECK_FAILS("other", "to spare", with("16 0600 00 00 02000000 00"));
  CHECK_FAILS("other", "has an address", with("08 1200 00 0301 4000000000000000 0000000000000000"));
  CHECK_FAILS("other", "attribute info",
              with("0C 1800 00 0300 0200 0800 0400 01 6100 1311000001000000 02000000 62"));
  CHECK_FAILS("other", "neither", with("05 0200 00 030A"));
  CHECK_FAILS("other", "contiguous", with("08 0200 00 0302"));
  CHECK_FAILS("other", "fixed shape", with("01 0400 00 02 21 00 01"));
}

}  // namespace portackpt::tests
