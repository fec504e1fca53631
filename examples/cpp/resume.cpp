// resume FROM TO STEPS [DEVICE]: goes on training what train.py saved, in libtorch.
#include <torch/torch.h>

#include <iostream>
#include <portackpt/libtorch.hpp>

namespace nn = torch::nn;
namespace libtorch = portackpt::libtorch;

int main(int argc, char** argv) try {
  if (argc < 4) throw std::invalid_argument("usage: resume FROM TO STEPS [DEVICE]");
  const int steps = std::stoi(argv[3]);
  const torch::Device device(argc > 4 ? argv[4] : "cpu");

  nn::Sequential model(nn::Linear(2, 32), nn::ReLU(), nn::Linear(32, 32), nn::ReLU(),
                       nn::Linear(32, 3));
  torch::optim::Adam optimizer(model->parameters());
  const portackpt::Reader reader(argv[1]);
  libtorch::load(reader, "model", *model, {.device = device});
  libtorch::load(reader, "optimizer", optimizer, "model", *model);
  const torch::Tensor points = libtorch::load_tensor(reader, "points", device);
  const torch::Tensor labels = libtorch::load_tensor(reader, "labels", device);

  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    nn::functional::cross_entropy(model->forward(points), labels).backward();
    optimizer.step();
  }

  portackpt::Writer writer(argv[2]);
  libtorch::save(writer, "model", *model);
  libtorch::save(writer, "optimizer", optimizer, "model", *model);
  writer.set("step", reader.get<std::int64_t>("step") + steps);
  libtorch::save_tensor(writer, "points", points);
  libtorch::save_tensor(writer, "labels", labels);
  writer.commit();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
