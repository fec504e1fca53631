// The core's reader, with paths and with errors that name the file.
#pragma once

#include <map>
#include <mutex>
#include <portackpt/reader.hpp>

#include "library/unfolded.hpp"

namespace portackpt::library {

class OpenFile {
 public:
  OpenFile(const std::string& name, const ReaderOptions& options);

  const std::string& name() const { return name_; }
  const checkpoint::Node& node(NodeId id) const;
  NodeId root() const { return core_->tree().root_id(); }
  std::string_view type(NodeId id) const { return resolve::type_of(node(id)); }

  std::uint64_t largest_size() const { return tree_->largest_size(); }

  std::optional<NodeId> find(std::string_view path) const;
  // Throws if there is nothing at `path`.
  NodeId at(std::string_view path) const;

  void read(const std::vector<resolve::Request>& requests) const;
  std::shared_ptr<const void> map(NodeId id) const;
  void verify() const;

  // Reports that the node at `path` is not what was `wanted`.
  [[noreturn]] void refuse(std::string_view path, NodeId id, const std::string& wanted) const;

 private:
  // Follows `path` as far as it leads, and removes that part from it.
  NodeId descend(std::string_view& path) const;
  void read(const std::vector<resolve::Request>& requests,
            const checkpoint::ReadOptions& options) const;
  std::string path_of(NodeId id) const;

  std::string name_;
  bool verifies_;
  std::unique_ptr<const resolve::Checkpoint> core_;
  std::unique_ptr<const UnfoldedTree> tree_;
  mutable std::mutex mapping_mutex_;
  mutable std::map<const resolve::Member*, io::Memory> mappings_;
};

}  // namespace portackpt::library
