#pragma once

#include <algorithm>
#include <map>
#include <portackpt/libtorch/algorithms.hpp>
#include <portackpt/libtorch/module.hpp>

namespace portackpt::libtorch {
namespace detail {

// Every path of each of a model's tensors, the smallest first.
class ParameterPaths {
 public:
  ParameterPaths(const std::string& file, const std::string& model_path,
                 const torch::nn::Module& model)
      : file_(file) {
    for (const Member& member : members_of(model, model_path)) {
      if (member.tensor.defined())
        paths_[member.tensor.unsafeGetTensorImpl()].push_back(member.path);
    }
    for (auto& [tensor, paths] : paths_) std::sort(paths.begin(), paths.end());
  }

  const std::vector<std::string>& of(const torch::Tensor& parameter) const {
    const auto found = paths_.find(parameter.unsafeGetTensorImpl());
    if (found != paths_.end()) return found->second;
    throw Error(ErrorCode::mismatch,
                c10::str(file_, ": the optimizer has a parameter of shape ", parameter.sizes(),
                         " that is not in the model, so it has no path; register it there"));
  }

 private:
  std::string file_;
  std::unordered_map<const void*, std::vector<std::string>> paths_;
};

inline void check_is_optimizer(const Reader& reader, const std::string& path,
                               std::string_view wanted_class) {
  const Info info = reader.info(path);
  const auto* keyed_by = info.attribute<std::string>("keyed_by");
  if (info.type != "optimizer" || (keyed_by != nullptr && *keyed_by != "name")) {
    refuse(reader, path + " is of type " + info.type +
                       " and has no state by path; save the optimizer itself, beside its model, "
                       "rather than its state_dict()");
  }
  // Several of torch's own algorithms have the same options and state. A subclass cannot be judged.
  const auto* saved = info.attribute<std::string>("class");
  if (saved != nullptr && saved->starts_with("torch.optim.") && *saved != wanted_class) {
    refuse(reader, c10::str(path, " is a ", *saved, " in the file but a ", wanted_class,
                            " in the target; use the algorithm that was saved"));
  }
}

// The member that each parameter's state is stored under. `prefix` makes a path of a member.
inline std::vector<std::string> match_group(const Reader& reader, const std::string& group,
                                            const std::vector<torch::Tensor>& parameters,
                                            const ParameterPaths& paths,
                                            const std::string& prefix) {
  std::map<std::string, std::string> unmatched;
  for (const std::string& member : reader.list<std::string>(group + "/params")) {
    unmatched.emplace(canonical(join(prefix, member)), member);
  }
  const auto differs = [&](const std::string& path, const char* where) {
    refuse(reader, c10::str(path, " is a member of ", group, " only in the ", where,
                            "; give the optimizer the groups that it was saved with"));
  };
  std::vector<std::string> members;
  for (const torch::Tensor& parameter : parameters) {
    auto found = unmatched.end();
    for (const std::string& path : paths.of(parameter)) {
      if (found == unmatched.end()) found = unmatched.find(canonical(path));
    }
    // The member may name the same tensor by a path outside the model.
    for (const std::string& path : paths.of(parameter)) {
      if (found != unmatched.end() || !reader.contains(path)) continue;
      found = std::find_if(unmatched.begin(), unmatched.end(), [&](const auto& member) {
        const std::string other = join(prefix, member.second);
        return reader.contains(other) && reader.info(other).id == reader.info(path).id;
      });
    }
    if (found == unmatched.end()) differs(paths.of(parameter).front(), "target");
    members.push_back(found->second);
    unmatched.erase(found);
  }
  if (!unmatched.empty()) differs(unmatched.begin()->second, "file");
  return members;
}

}  // namespace detail

// Replaces the options and the state of an SGD, Adam or AdamW by those at `path`. State follows
// its parameter's path in `model`, which was saved at `model_path`, and takes the parameter's
// device and dtype; so load the model first. After an error the optimizer is as it was.
template <typename Optimizer>
void load(const Reader& reader, const std::string& path, Optimizer& optimizer,
          const std::string& model_path, const torch::nn::Module& model) {
  using Algorithm = detail::Algorithm<Optimizer>;
  using Options = typename Algorithm::Options;
  detail::check_is_optimizer(reader, path, Algorithm::kClass);
  auto& groups = optimizer.param_groups();
  const std::string home = join(path, "param_groups");
  if (const std::size_t count = reader.children(home).size(); count != groups.size()) {
    detail::refuse(
        reader, c10::str(home, " has ", count, " groups in the file but ", groups.size(),
                         " in the target; give the optimizer the groups that it was saved with"));
  }
  const bool by_name = reader.info(path).attribute<std::string>("keyed_by") != nullptr;
  const detail::ParameterPaths paths(reader.file(), model_path, model);

  std::vector<Options> options;
  std::remove_reference_t<decltype(optimizer.state())> states;
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const std::string group = join(home, std::to_string(i));
    options.push_back(static_cast<const Options&>(groups[i].options()));
    Algorithm::exchange(detail::OptionSource(reader, group), options.back());
    const auto& parameters = groups[i].params();
    const auto members =
        detail::match_group(reader, group, parameters, paths, by_name ? model_path : "");
    for (std::size_t k = 0; k < members.size(); ++k) {
      const std::string source = join(path, "state/" + members[k]);
      if (!reader.contains(source) || reader.children(source).empty()) continue;
      auto state = Algorithm::load(reader, source, parameters[k], options.back());
      if (state) states[parameters[k].unsafeGetTensorImpl()] = std::move(state);
    }
  }
  for (std::size_t i = 0; i < groups.size(); ++i) {
    static_cast<Options&>(groups[i].options()) = options[i];
  }
  optimizer.state() = std::move(states);
}

// Stores the state under the paths that `model` has when it is saved at `model_path`.
template <typename Optimizer>
void save(Writer& writer, const std::string& path, const Optimizer& optimizer,
          const std::string& model_path, const torch::nn::Module& model) {
  using Algorithm = detail::Algorithm<Optimizer>;
  const detail::ParameterPaths paths(writer.file(), model_path, model);
  writer.add_group(path, "optimizer");
  writer.add_group(join(path, "state"), "dict");
  writer.add_group(join(path, "param_groups"), "list");
  const auto& groups = optimizer.param_groups();
  for (std::size_t i = 0; i < groups.size(); ++i) {
    const std::string group = join(path, "param_groups/" + std::to_string(i));
    auto options = static_cast<const typename Algorithm::Options&>(groups[i].options());
    Algorithm::exchange(detail::OptionSink(writer, group), options);
    writer.add_group(group + "/params", "list");
    std::size_t count = 0;
    for (const torch::Tensor& parameter : groups[i].params()) {
      const std::string& member = paths.of(parameter).front();
      writer.set(group + "/params/" + std::to_string(count++), member);
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (state == optimizer.state().end()) continue;
      Algorithm::save(writer, join(path, "state/" + member),
                      static_cast<const typename Algorithm::State&>(*state->second));
    }
  }
}

}  // namespace portackpt::libtorch
