// The limits and the orders are those of spec/format.md.
#include "checkpoint/dtypes.hpp"
#include "tests/checkpoint/blobs.hpp"

namespace portackpt::tests {
namespace {

using checkpoint::make_dataset;
using checkpoint::NodeId;

std::optional<std::string> order_of(const std::vector<std::string>& names) {
  std::vector<checkpoint::Child> children;
  for (const std::string& name : names) children.push_back({name, 0});
  return checkpoint::explicit_order(children);
}

// Saves and opens `levels` groups below the root, each linked to the next under all of `names`.
void save_chain(int levels, const std::vector<std::string>& names,
                const hdf5::Attributes& attributes = {}) {
  FakeDisk disk;
  checkpoint::Writer writer = writer_on(disk);
  std::vector<checkpoint::Child> children;
  for (int level = 0; level < levels; ++level) {
    const NodeId id = writer.add_group(std::exchange(children, {}), attributes);
    for (const std::string& name : names) children.push_back({name, id});
  }
  writer.set_root(children, {});
  writer.commit();
  CHECK(checkpoint::Reader(disk.open(kPath)).tree().root().children[0].name == names[0]);
}

}  // namespace

TEST(only_an_order_other_than_the_default_is_stored) {
  CHECK(!order_of({"B", "a", "é"}));
  CHECK(!order_of({".keys", "a", ".attributes"}));
  CHECK(!order_of({"0", "1", "2", "3", "4", "5", "6", "7", "8", "9", "10"}));
  CHECK(!order_of({"10", "9"}));
  CHECK(order_of({"9", "10"}) == "9/10");
  CHECK(order_of({"1", "0"}) == "1/0");
  CHECK(order_of({"weight", ".plain", "bias"}) == "weight/bias");
}

TEST(every_dtype_and_rank_keeps_its_description) {
  for (const checkpoint::DTypeInfo& row : checkpoint::dtypes()) {
    for (const std::size_t rank : {0, 2, 32, 33, 64}) {
      hdf5::Shape shape(rank, 1);
      if (rank > 0) shape.back() = 3;
      const checkpoint::Dataset dataset = make_dataset(row.dtype, shape, 5);
      FakeDisk disk;
      checkpoint::Writer writer = writer_on(disk);
      writer.set_root({{"x", writer.add_inline(dataset, {}, noise(dataset.size))}}, {});
      writer.commit();
      const checkpoint::Reader reader(disk.open(kPath));
      CHECK(reader.dataset(0).dtype == row.dtype && reader.dataset(0).shape == shape);
      CHECK(reader.inline_bytes(reader.dataset(0)) == noise(dataset.size));
      CHECK(reader.tree()[0].attributes.empty());
    }
  }
}

TEST(each_limit_can_be_reached_but_not_passed) {
  save_chain(250, {"a"});
  CHECK_FAILS("limit", "levels of nesting", save_chain(251, {"a"}));
  save_chain(1, {std::string(4096, 'a')});
  CHECK_FAILS("limit", "bytes in a name", save_chain(1, {std::string(4097, 'a')}));
  save_chain(16, {std::string(4095, '.')});
  CHECK_FAILS("limit", "bytes in one path", save_chain(16, {std::string(4096, '.')}));
  save_chain(1, {"a"}, {{"a", std::string(63'999, 'a')}});
  CHECK_FAILS("limit", "one attribute", save_chain(1, {"a"}, {{"a", std::string(64'000, 'a')}}));
  hdf5::Attributes many;
  for (std::int64_t i = 0; i < 64; ++i) many.push_back({std::to_string(i), i});
  save_chain(1, {"a"}, many);
  many.push_back({"more", std::int64_t{0}});
  CHECK_FAILS("limit", "attributes", save_chain(1, {"a"}, many));
  CHECK_FAILS("limit", "dimensions", make_dataset(DType::int8, hdf5::Shape(65, 1)));
  CHECK(make_dataset(DType::int8, {1ULL << 28, 1ULL << 28}).size == 1ULL << 56);
  CHECK_FAILS("limit", "elements", make_dataset(DType::int16, {1ULL << 28, 1ULL << 28}));
  CHECK_FAILS("limit", "elements", make_dataset(DType::int8, {0, 1ULL << 40, 1ULL << 40}));
}

TEST(sharing_cannot_stand_for_exponentially_many_paths) {
  save_chain(18, {"a", "b"});
  CHECK_FAILS("limit", "paths", save_chain(19, {"a", "b"}));
}

TEST(long_names_cannot_be_repeated_in_a_great_many_paths) {
  const std::vector<std::string> names{std::string(4096, 'a'), std::string(4096, 'b')};
  save_chain(9, names);
  CHECK_FAILS("limit", "bytes in all paths", save_chain(10, names));
}

TEST(a_dataset_with_too_many_checksums_is_refused_before_they_are_allocated) {
  FakeDisk disk;
  checkpoint::Writer writer = writer_on(disk);
  CHECK_FAILS("limit", "checksums",
              writer.add_dataset(make_dataset(DType::int8, {1ULL << 56}), {}));
}

TEST(names_that_hdf5_cannot_hold_are_refused) {
  using namespace std::string_literals;
  for (const std::string& name : {""s, "."s, "a/b"s, "a\0b"s, "\xFF"s, "\xC0\x80"s, "\xE2\x82"s,
                                  "\xED\xA0\x80"s, "\xF4\x90\x80\x80"s}) {
    CHECK_FAILS("argument", "name that is not valid", save_chain(1, {name}));
  }
  CHECK_FAILS("argument", "two links", save_chain(1, {"a", "a"}));
  save_chain(1, {"\xF4\x8F\xBF\xBF"});
}

}  // namespace portackpt::tests
