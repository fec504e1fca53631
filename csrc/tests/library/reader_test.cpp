#include <algorithm>
#include <atomic>
#include <numeric>
#include <portackpt/portackpt.hpp>
#include <thread>

#include "tests/check.hpp"
#include "tests/scratch.hpp"

namespace portackpt::tests {
namespace {

using Names = std::vector<std::string>;

std::vector<float> counting(std::size_t count) {
  std::vector<float> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0.0F);
  return numbers;
}

std::string sample(const Scratch& scratch) {
  const std::string file = scratch / "прогон.h5";
  const std::vector<std::int64_t> packed{5, 6, 7};
  Writer writer(file);
  writer.add("net/w", DType::float32, {2, 3}, counting(6).data(), "cuda:1");
  writer.add("net/large", DType::float32, {200'000}, counting(200'000).data());
  writer.add("net/empty", DType::float32, {0, 2}, nullptr);
  writer.add("flat/fc", DType::int64, {}, packed.data());
  writer.add("flat/fc.0.bias", DType::boolean, {1}, "\2");
  writer.set("step", 3);
  writer.add_group("betas", "tuple");
  writer.set("betas/0", 0.5);
  writer.set("betas/1", 1);
  writer.add_dataset("packed", DType::int64, {3}, packed.data(), {{"type", std::string("list")}});
  writer.set(".metadata/note", "hello");
  writer.commit();
  return file;
}

}  // namespace

TEST(the_tree_can_be_walked) {
  const Scratch scratch;
  const Reader reader(sample(scratch));
  CHECK(reader.children() == Names{"net", "flat", "step", "betas", "packed"});
  CHECK(reader.children("", true).back() == ".metadata" && reader.children("step").empty());
  CHECK(reader.tensors("net") == Names{"net/w", "net/large", "net/empty"});
  CHECK(reader.tensors().size() == 5);
  const Info info = reader.info("/net/w");
  CHECK(info.type == "tensor" && info.dtype == DType::float32 && info.shape == Shape{2, 3});
  CHECK(info.device == "cuda:1" && info.nbytes == 24 && !info.is_group);
  CHECK(reader.info("net").is_group && reader.info("betas").type == "tuple");
  CHECK(*reader.info("").attribute<std::string>("format") == "portackpt");
}

TEST(dots_and_slashes_stand_for_each_other) {
  const Scratch scratch;
  const Reader reader(sample(scratch));
  CHECK(reader.info("flat/fc/0/bias").id == reader.info("flat/fc.0.bias").id);
  CHECK(reader.info("net.w").id == reader.info("net/w").id);
  CHECK(!reader.contains("flat/fc/0") && !reader.contains("net/w/x") && !reader.contains("ne"));
}

TEST(a_view_is_typed_and_outlives_its_reader) {
  const Scratch scratch;
  const View<float> weight = Reader(sample(scratch)).view<float>("net/w");
  CHECK(std::vector<float>(weight.begin(), weight.end()) == counting(6));
  CHECK(weight.shape() == Shape{2, 3} && weight.at(1, 0) == 3 && weight[5] == 5);
  CHECK_FAILS("logic", "float32[2, 3]", weight.at(0, 3));
  CHECK_FAILS("logic", "float32[2, 3]", weight.at(1));
}

TEST(views_lie_in_one_mapping_of_the_file) {
  const Scratch scratch;
  const Reader reader(sample(scratch));
  const auto address = [&](const char* path) {
    return reinterpret_cast<std::uintptr_t>(reader.view<float>(path).data());
  };
  CHECK(address("net/large") % 4096 == 0 && address("net/large") - address("net/w") == 4096 - 64);
  CHECK(reader.view<float>("net/empty").size() == 0 && reader.view<std::int64_t>("packed")[2] == 7);
}

TEST(plain_values_read_the_same_packed_or_not) {
  const Scratch scratch;
  const Reader reader(sample(scratch));
  CHECK(reader.get<std::int64_t>("step") == 3 && reader.get<double>("flat/fc") == 5);
  CHECK(reader.get<std::string>(".metadata/note") == "hello");
  CHECK(reader.list<double>("betas") == std::vector<double>{0.5, 1});
  CHECK(reader.list<std::int64_t>("packed") == std::vector<std::int64_t>{5, 6, 7});
  CHECK(reader.get<double>("betas/0") == 0.5 && reader.get<std::int64_t>("packed/2") == 7);
  CHECK_FAILS("mismatch", "no packed/3", reader.get<std::int64_t>("packed/3"));
}

TEST(one_reader_serves_many_threads) {
  const Scratch scratch;
  const Reader reader(sample(scratch));
  const std::vector<float> expected = counting(200'000);
  std::atomic<int> right{0};
  std::vector<std::thread> threads;
  for (std::uint64_t i = 0; i < 8; ++i) {
    threads.emplace_back([&, i] {
      std::vector<float> copy(expected.size());
      reader.read("net/large", copy.data(), copy.size());
      float one = 0;
      reader.read({{"net/large", &one, sizeof one, 4 * 20'000 * i}});
      const auto view = reader.view<float>("net/large");
      const bool same = copy == expected && std::equal(view.begin(), view.end(), copy.begin());
      if (same && one == expected[20'000 * i]) ++right;
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(right == 8);
}

TEST(a_wrong_type_or_path_is_named) {
  const Scratch scratch;
  const Reader reader(sample(scratch));
  float room[8];
  CHECK_FAILS("mismatch",
              "прогон.h5: net/w is of type tensor, float32[2, 3], but was read as float64",
              reader.view<double>("net/w"));
  CHECK_FAILS("mismatch", "there is no net/x; net holds w, large, empty", reader.info("net/x"));
  CHECK_FAILS("mismatch", "net is of type dict", reader.view<float>("net"));
  CHECK_FAILS("mismatch", "32 bytes of float32", reader.read("net/w", room, 8));
  CHECK_FAILS("mismatch", "4 bytes from byte 21", reader.read({{"net/w", room, 4, 21}}));
  CHECK_FAILS("mismatch", "betas/0 is of type float, but was read as one int64",
              reader.list<std::int64_t>("betas"));
  CHECK_FAILS("mismatch", "as one string", reader.get<std::string>("step"));
  CHECK_FAILS("mismatch", "as one float", reader.get<double>("net/w"));
  CHECK_FAILS("mismatch", "as a list", reader.list<double>("net"));
  CHECK_FAILS("format", "neither 0 nor 1", reader.view<bool>("flat/fc.0.bias"));
  CHECK_FAILS("argument", "NUL", Reader(reader.file() + '\0'));
}

TEST(damage_is_named_and_the_rest_stays_readable) {
  const Scratch scratch;
  const std::string file = sample(scratch);
  std::string bytes = contents_of(file);
  bytes[5000] ^= 1;
  overwrite(file, bytes);
  {
    const Reader reader(file);
    CHECK_FAILS("corrupt", "прогон.h5: the data of net/large fails",
                reader.view<float>("net/large"));
    CHECK(reader.view<float>("net/w")[1] == 1);
    const Reader trusting(file, {false});
    CHECK(trusting.view<float>("net/large")[1] == 1);
    CHECK_FAILS("corrupt", "net/large", trusting.verify());
  }
  overwrite(file, bytes.substr(0, 9000));
  CHECK_FAILS("corrupt", "прогон.h5: the file is cut short", Reader{file});
}

}  // namespace portackpt::tests
