// parts FROM TO ROW COLUMN ROWS COLUMNS: saves the layer `model`, and a box of its weight.
#include <torch/nn/modules/linear.h>

#include <iostream>
#include <portackpt/libtorch.hpp>

int main(int argc, char** argv) try {
  namespace libtorch = portackpt::libtorch;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const auto number = [&](std::size_t index) { return std::stoll(arguments.at(index)); };
  const portackpt::Box box{{number(2), number(3)}, {number(4), number(5)}};
  const portackpt::Reader reader(arguments[0]);
  torch::nn::Linear model(40, 50);
  libtorch::load(reader, "model", *model);
  portackpt::Writer writer(arguments[1]);
  libtorch::save(writer, "model", *model);
  libtorch::save_tensor(writer, "box", libtorch::load_box(reader, "model/weight", box));
  writer.commit();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
