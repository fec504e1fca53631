// The core's reader, with paths and with errors that name the file.
#pragma once

#include <mutex>
#include <portackpt/reader.hpp>
#include <unordered_map>

#include "checkpoint/reader.hpp"

namespace portackpt::library {

using checkpoint::NodeId;

class OpenFile {
 public:
  OpenFile(const std::string& name, const ReaderOptions& options);

  const std::string& name() const { return name_; }
  const checkpoint::Node& node(NodeId id) const { return core_.tree()[id]; }
  NodeId root() const { return static_cast<NodeId>(core_.tree().size() - 1); }
  std::string_view type(NodeId id) const;

  std::optional<NodeId> find(std::string_view path) const;
  // Throws if there is nothing at `path`.
  NodeId at(std::string_view path) const;

  void read(const std::vector<checkpoint::ReadRequest>& requests) const;
  std::shared_ptr<const void> map(NodeId id) const;
  void verify() const;

  // Reports that the node at `path` is not what was `wanted`.
  [[noreturn]] void refuse(std::string_view path, NodeId id, const std::string& wanted) const;

 private:
  std::optional<NodeId> child(NodeId group, std::string_view name) const;
  // Follows `path` as far as it leads, and removes that part from it.
  NodeId descend(std::string_view& path) const;
  void read(const std::vector<checkpoint::ReadRequest>& requests,
            const checkpoint::ReadOptions& options) const;
  std::string path_of(NodeId id) const;

  std::string name_;
  bool verifies_;
  checkpoint::Reader core_;
  std::unordered_map<NodeId, std::unordered_map<std::string_view, NodeId>> large_groups_;
  mutable std::mutex mapping_mutex_;
  mutable io::Memory mapping_;
};

}  // namespace portackpt::library
