// classify FILE: runs the network that train.py saved on its points, without libtorch, and prints
// the scores of each.
#include <algorithm>
#include <iostream>
#include <numeric>
#include <portackpt/portackpt.hpp>

namespace {

struct Linear {
  portackpt::View<float> weight;
  portackpt::View<float> bias;

  std::vector<float> operator()(const std::vector<float>& input) const {
    if (weight.size() != bias.size() * input.size()) {
      throw std::runtime_error("the layers do not fit each other");
    }
    std::vector<float> output(bias.size());
    for (std::size_t i = 0; i < output.size(); ++i) {
      const float* row = weight.data() + i * input.size();
      output[i] = std::inner_product(input.begin(), input.end(), row, bias[i]);
    }
    return output;
  }
};

std::vector<Linear> layers_of(const portackpt::Reader& reader) {
  std::vector<Linear> layers;
  // The path is model/0/weight if the module was saved, or model/0.weight if its state dict was.
  constexpr std::string_view kWeight = "weight";
  for (const std::string& path : reader.tensors("model")) {
    const std::size_t start = path.rfind(kWeight);
    if (start == std::string::npos || start + kWeight.size() != path.size()) continue;
    layers.push_back(
        {reader.view<float>(path), reader.view<float>(path.substr(0, start) + "bias")});
  }
  return layers;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: classify FILE");
  const portackpt::Reader reader(argv[1]);
  const std::vector<Linear> layers = layers_of(reader);
  const auto points = reader.view<float>("points");
  std::cout.precision(9);
  for (std::int64_t i = 0; i < points.shape().at(0); ++i) {
    std::vector<float> values{points.at(i, 0), points.at(i, 1)};
    for (const Linear& layer : layers) {
      values = layer(values);
      if (&layer == &layers.back()) break;
      for (float& value : values) value = std::max(value, 0.0F);
    }
    for (const float score : values) std::cout << score << ' ';
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
