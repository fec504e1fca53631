// The options and the state of each optimizer, under the names that Python gives them.
#pragma once

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <portackpt/libtorch/tensor.hpp>

namespace portackpt::libtorch::detail {

// Nothing, if the state has no such tensor. Otherwise it is laid out like its parameter.
inline torch::Tensor load_moment(const Reader& reader, const std::string& path,
                                 const torch::Tensor& parameter, bool required) {
  if (!required && (!reader.contains(path) || reader.info(path).type == "none")) return {};
  fitting(reader, path, parameter);
  return torch::empty_like(parameter.detach()).copy_(load_tensor(reader, path));
}

// This and OptionSink let one list of options serve both directions.
class OptionSource {
 public:
  OptionSource(const Reader& reader, std::string group)
      : reader_(reader), group_(std::move(group)) {}

  template <typename T>
  void option(const char* name, T& value) const {
    value = reader_.get<T>(join(group_, name));
  }
  void option(const char* name, std::tuple<double, double>& pair) const {
    const std::string path = join(group_, name);
    pair = {reader_.get<double>(path + "/0"), reader_.get<double>(path + "/1")};
  }
  // An option of Python's that libtorch has in one setting only. It need not be in the file.
  void fixed(const char* name, bool value, bool matters = true) const {
    const std::string path = join(group_, name);
    if (!matters || !reader_.contains(path) || reader_.get<bool>(path) == value) return;
    refuse(reader_, path + " is " + (value ? "false" : "true") +
                        ", which this optimizer cannot follow; use the algorithm that was saved");
  }

 private:
  const Reader& reader_;
  std::string group_;
};

class OptionSink {
 public:
  OptionSink(Writer& writer, std::string group) : writer_(writer), group_(std::move(group)) {}

  template <typename T>
  void option(const char* name, T value) const {
    writer_.set(join(group_, name), value);
  }
  void option(const char* name, std::tuple<double, double> pair) const {
    const std::string path = join(group_, name);
    writer_.add_group(path, "tuple");
    writer_.set(path + "/0", std::get<0>(pair));
    writer_.set(path + "/1", std::get<1>(pair));
  }
  void fixed(const char* name, bool value, bool /*matters*/ = true) const { option(name, value); }

 private:
  Writer& writer_;
  std::string group_;
};

template <typename Optimizer>
struct Algorithm;

template <>
struct Algorithm<torch::optim::SGD> {
  using Options = torch::optim::SGDOptions;
  using State = torch::optim::SGDParamState;
  static constexpr std::string_view kClass = "torch.optim.SGD";

  static void exchange(const auto& file, Options& options) {
    file.option("lr", options.lr());
    file.option("momentum", options.momentum());
    file.option("dampening", options.dampening());
    file.option("weight_decay", options.weight_decay());
    file.option("nesterov", options.nesterov());
    file.fixed("maximize", false);
  }

  static std::unique_ptr<State> load(const Reader& reader, const std::string& path,
                                     const torch::Tensor& parameter, const Options& /*options*/) {
    auto state = std::make_unique<State>();
    state->momentum_buffer(load_moment(reader, path + "/momentum_buffer", parameter, false));
    return state->momentum_buffer().defined() ? std::move(state) : nullptr;
  }

  static void save(Writer& writer, const std::string& path, const State& state) {
    save_tensor(writer, path + "/momentum_buffer", state.momentum_buffer());
  }
};

template <typename OptionsType, typename StateType, bool kDecoupled>
struct AdamAlgorithm {
  using Options = OptionsType;
  using State = StateType;
  static constexpr std::string_view kClass = kDecoupled ? "torch.optim.AdamW" : "torch.optim.Adam";

  static void exchange(const auto& file, Options& options) {
    file.option("lr", options.lr());
    file.option("betas", options.betas());
    file.option("eps", options.eps());
    file.option("weight_decay", options.weight_decay());
    file.option("amsgrad", options.amsgrad());
    file.fixed("maximize", false);
    file.fixed("decoupled_weight_decay", kDecoupled, options.weight_decay() != 0);
  }

  static std::unique_ptr<State> load(const Reader& reader, const std::string& path,
                                     const torch::Tensor& parameter, const Options& options) {
    const auto step = reader.get<double>(path + "/step");
    if (!(step >= 0 && step < 1e18)) {
      refuse(reader, path + "/step is not a step count; use another checkpoint", ErrorCode::format);
    }
    auto state = std::make_unique<State>();
    state->step(static_cast<std::int64_t>(step));
    state->exp_avg(load_moment(reader, path + "/exp_avg", parameter, true));
    state->exp_avg_sq(load_moment(reader, path + "/exp_avg_sq", parameter, true));
    state->max_exp_avg_sq(
        load_moment(reader, path + "/max_exp_avg_sq", parameter, options.amsgrad()));
    return state;
  }

  static void save(Writer& writer, const std::string& path, const State& state) {
    // Python counts in a float32, which is exact up to 2^24.
    const auto type = state.step() <= (1 << 24) ? at::kFloat : at::kDouble;
    save_tensor(writer, path + "/step", torch::scalar_tensor(state.step(), type));
    save_tensor(writer, path + "/exp_avg", state.exp_avg());
    save_tensor(writer, path + "/exp_avg_sq", state.exp_avg_sq());
    if (state.max_exp_avg_sq().defined()) {
      save_tensor(writer, path + "/max_exp_avg_sq", state.max_exp_avg_sq());
    }
  }
};

template <>
struct Algorithm<torch::optim::Adam>
    : AdamAlgorithm<torch::optim::AdamOptions, torch::optim::AdamParamState, false> {};

template <>
struct Algorithm<torch::optim::AdamW>
    : AdamAlgorithm<torch::optim::AdamWOptions, torch::optim::AdamWParamState, true> {};

}  // namespace portackpt::libtorch::detail
