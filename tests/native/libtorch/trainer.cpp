// trainer ALGORITHM FROM TO STEPS [DEVICE] [lenient]: the counterpart of test_libtorch.py's Net,
// with its layers declared in the other order. If loading fails, TO holds the model as it was
// before and after.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include <iostream>
#include <portackpt/libtorch.hpp>

namespace {

namespace nn = torch::nn;
namespace libtorch = portackpt::libtorch;

struct Net : nn::Module {
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(4));
  nn::Linear b = register_module("b", nn::Linear(4, 4));
  nn::Linear a = register_module("a", nn::Linear(nn::LinearOptions(4, 4).bias(false)));
  torch::Tensor tied = register_parameter("tied", b->weight);

  torch::Tensor forward(const torch::Tensor& x) { return b(norm(a(x)).tanh()).matmul(tied); }
};

template <typename Optimizer, typename Options>
void run(const std::vector<std::string>& arguments) {
  Net net;
  std::vector<torch::optim::OptimizerParamGroup> groups;
  groups.emplace_back(std::vector{net.b->weight, net.a->weight});
  groups.emplace_back(std::vector{net.b->bias, net.norm->bias, net.norm->weight});
  Optimizer optimizer(groups, Options(123));
  const torch::Device device(arguments.size() > 4 ? arguments[4] : "cpu");

  const portackpt::Reader reader(arguments[1]);
  portackpt::Writer writer(arguments[2]);
  libtorch::save(writer, "before", net);
  try {
    libtorch::load(reader, "model", net, {.device = device, .strict = arguments.size() <= 5});
  } catch (const portackpt::Error&) {
    libtorch::save(writer, "after", net);
    writer.commit();
    throw;
  }
  libtorch::load(reader, "optimizer", optimizer, "model", net);
  const torch::Tensor x = libtorch::load_tensor(reader, "x", device);
  for (int step = 0; step < std::stoi(arguments[3]); ++step) {
    optimizer.zero_grad();
    (net.forward(x) - x).square().mean().backward();
    optimizer.step();
  }
  libtorch::save(writer, "model", net);
  libtorch::save(writer, "optimizer", optimizer, "model", net);
  writer.commit();
}

}  // namespace

int main(int argc, char** argv) try {
  using namespace torch::optim;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.at(0) == "SGD") {
    run<SGD, SGDOptions>(arguments);
  } else if (arguments.at(0) == "Adam") {
    run<Adam, AdamOptions>(arguments);
  } else {
    run<AdamW, AdamWOptions>(arguments);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
