// The features `base` and `deltas`: spec/incremental.md.
#pragma once

#include <map>
#include <optional>
#include <portackpt/error.hpp>
#include <set>

#include "resolve/delta.hpp"
#include "resolve/lazy.hpp"
#include "resolve/member.hpp"
#include "resolve/resolved_tree.hpp"
#include "resolve/storage.hpp"

namespace portackpt::resolve {

// To one dataset. Otherwise a small file could stand for any amount of data.
constexpr std::size_t kMostReferences = 16;

// Which file a base is.
struct Pin {
  std::string name;
  std::string digest;
};

bool is_bare_name(std::string_view name);

Pin pin_of(const checkpoint::Node& root);

// Throws unless this is the file with the pin's digest, and can be a base.
void check_base(const Pin& pin, const Member& base);

// Opens the file that has the pin's digest. If there is none, the error's code is `corrupt`.
Member find_base(const Pin& pin, Storage& storage);

// The tensors that a file leaves in its base. The base is looked for once, when it is first needed.
class Base {
 public:
  using Find = std::function<Member(const Pin&)>;

  // Turns each `in_base` and `delta` of the file's tree into the dataset that it stands for.
  Base(const Member& file, ResolvedTree& tree, Find find);

  const Pin& pin() const { return pin_; }
  // The path in the base of each tensor that lies there, by its id.
  const std::map<NodeId, std::string>& paths() const { return paths_; }

  // The error's code is `corrupt` if no sound base was found, and another if it does not fit.
  void require() const;
  // Nothing for a node that the file holds itself.
  std::optional<Stored> find(NodeId node) const;
  // The dataset of the base that a node stands for, or that it changes.
  Stored original(NodeId node) const;
  // Null for any other node.
  const Delta* delta(NodeId node) const;

  // Each request is for a delta. Returns the damaged ones, and adds the files that are at fault.
  std::vector<NodeId> read_deltas(const std::vector<checkpoint::ReadRequest>& requests,
                                  const checkpoint::ReadOptions& options,
                                  std::set<const Member*>& culprits) const;

 private:
  struct Opened {
    std::optional<Error> failure;
    Member member{};
    std::map<NodeId, NodeId> datasets;  // of the base, by the ids of those that stand for them
  };
  const Opened& opened() const;
  std::map<NodeId, NodeId> datasets_in(const Member& base) const;

  const Member& file_;
  const ResolvedTree& tree_;
  Find find_;
  Pin pin_;
  std::map<NodeId, std::string> paths_;
  std::map<NodeId, Delta> deltas_;
  Lazy<Opened> opened_;
};

}  // namespace portackpt::resolve
