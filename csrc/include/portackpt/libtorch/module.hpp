#pragma once

#include <torch/nn/module.h>
#include <torch/utils.h>

#include <algorithm>
#include <optional>
#include <portackpt/libtorch/tensor.hpp>
#include <unordered_map>
#include <unordered_set>

namespace portackpt::libtorch {
namespace detail {

// A parameter, a buffer, or with no tensor a module.
struct Member {
  std::string path;
  torch::Tensor tensor;
  bool is_parameter = false;
};

// In the order of Python's state_dict(), with each module before what it holds.
inline void list_members(const torch::nn::Module& module, const std::string& path,
                         std::vector<Member>& members) {
  members.push_back({path, {}});
  for (const auto& each : module.named_parameters(false)) {
    members.push_back({join(path, escape(each.key())), each.value(), true});
  }
  for (const auto& each : module.named_buffers(false)) {
    members.push_back({join(path, escape(each.key())), each.value()});
  }
  for (const auto& each : module.named_children()) {
    list_members(*each.value(), join(path, escape(each.key())), members);
  }
}

inline std::vector<Member> members_of(const torch::nn::Module& module, const std::string& path) {
  std::vector<Member> members;
  list_members(module, path, members);
  return members;
}

// The same for every way to write a path.
inline std::string canonical(std::string path) {
  std::replace(path.begin(), path.end(), '.', '/');
  return path.erase(0, path.find_first_not_of('/'));
}

// Refuses a tensor of the saved state dict that is not among `wanted`.
inline void refuse_unexpected(const Reader& reader, const std::string& path,
                              const std::unordered_set<std::string>& wanted) {
  const Info info = reader.info(path);
  if (!info.device.empty() && !wanted.contains(canonical(path))) {
    refuse(reader, path +
                       " is in the file but not in the target; build the model that was saved, or "
                       "pass strict = false");
  }
  if (!info.is_group) return;
  const std::string listing = join(path, ".plain");
  const auto plain =
      reader.contains(listing) ? reader.list<std::string>(listing) : std::vector<std::string>();
  for (const std::string& name : reader.children(path)) {
    if (std::find(plain.begin(), plain.end(), name) != plain.end()) continue;
    refuse_unexpected(reader, join(path, name), wanted);
  }
}

// The members that the file has, each tensor once. Nothing in `members` changes.
inline std::vector<Member> match(const Reader& reader, const std::string& path,
                                 const std::vector<Member>& members, bool strict) {
  std::vector<Member> matched;
  std::unordered_set<std::string> wanted;
  std::unordered_map<const void*, std::string> first_paths;
  for (const Member& member : members) {
    if (!member.tensor.defined() || (!strict && !reader.contains(member.path))) continue;
    const Info info = fitting(reader, member.path, member.tensor);
    wanted.insert(canonical(member.path));
    const auto [first, is_new] =
        first_paths.emplace(member.tensor.unsafeGetTensorImpl(), member.path);
    if (is_new) {
      matched.push_back(member);
    } else if (reader.info(first->second).id != info.id &&
               !load_tensor(reader, first->second).equal(load_tensor(reader, member.path))) {
      refuse(reader, first->second + " and " + member.path +
                         " are tied in the target but differ in the file; untie them");
    }
  }
  if (strict) refuse_unexpected(reader, path, wanted);
  if (!strict && matched.empty()) {
    refuse(reader, "nothing under \"" + path + "\" matches the target; check the path");
  }
  return matched;
}

}  // namespace detail

struct LoadOptions {
  std::optional<torch::Device> device = std::nullopt;  // by default, tensors stay where they are
  bool strict = true;  // without it, a tensor that only one side has is left alone
};

// Fills `module` from the module or state dict at `path`, in place and keeping its dtypes. Every
// name, shape and checksum is checked before anything changes.
inline void load(const Reader& reader, const std::string& path, torch::nn::Module& module,
                 const LoadOptions& options = {}) {
  const auto matched =
      detail::match(reader, path, detail::members_of(module, path), options.strict);
  std::vector<Request> checks;
  for (const detail::Member& member : matched) {
    checks.push_back({member.path, nullptr, reader.info(member.path).nbytes});
  }
  reader.read(checks);

  const torch::NoGradGuard no_grad;
  if (options.device) module.to(*options.device);
  std::vector<Request> in_place;
  for (const auto& [source, tensor, is_parameter] : matched) {
    const Info info = reader.info(source);
    if (tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
        tensor.scalar_type() == detail::scalar_type(reader, source, info)) {
      in_place.push_back({source, tensor.data_ptr(), info.nbytes});
      // As copy_ would, so that autograd notices if a graph still needs the old values.
      if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    } else {
      tensor.copy_(load_tensor(reader, source));
    }
  }
  reader.read(in_place);
}

// Tied tensors are stored once. Python's `restore` takes the result, and its `load` gives a state
// dict.
inline void save(Writer& writer, const std::string& path, const torch::nn::Module& module) {
  std::unordered_map<const void*, std::string> first_paths;
  for (const auto& [home, tensor, is_parameter] : detail::members_of(module, path)) {
    if (!tensor.defined()) {
      writer.add_group(home, "module");
    } else if (const auto [first, is_new] = first_paths.emplace(tensor.unsafeGetTensorImpl(), home);
               !is_new) {
      writer.link(home, first->second);
    } else {
      save_tensor(writer, home, tensor,
                  is_parameter ? Attributes{{"parameter", std::int64_t{1}}} : Attributes{});
    }
  }
}

}  // namespace portackpt::libtorch
