// One of the files that a checkpoint's bytes lie in.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "checkpoint/reader.hpp"

namespace portackpt::resolve {

using checkpoint::NodeId;

constexpr const char* kBaseFeature = "base";
constexpr const char* kDeltasFeature = "deltas";
constexpr const char* kShardsFeature = "shards";
constexpr const char* kRanksFeature = "ranks";

// Opens a file that may need any of the features that this folder implements.
std::shared_ptr<checkpoint::Reader> open_sealed(std::unique_ptr<io::Source> source);

struct Member {
  // `named` is the file that the caller has named, so errors need not say which it is.
  enum class Role { named, base, index, shard };

  // Runs `work`, and makes its errors name this file and a remedy that suits its role.
  void blame(const std::function<void()>& work) const;

  bool needs(std::string_view feature) const { return reader->features().count(feature) != 0; }

  Role role;
  std::string name;
  std::shared_ptr<checkpoint::Reader> reader;
};

class Base;

// A dataset as it is stored, or a delta with the base that it changes.
struct Stored {
  const Member* member;
  NodeId node;
  const Base* base = nullptr;
};

}  // namespace portackpt::resolve
