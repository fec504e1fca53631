// A checkpoint that is being written by path. The core takes children before their parents, so
// datasets go to it at once and groups wait for the commit.
#pragma once

#include <deque>
#include <portackpt/writer.hpp>
#include <unordered_map>

#include "checkpoint/writer.hpp"

namespace portackpt::library {

// A std::invalid_argument leaves the draft as it was.
class Draft {
 public:
  Draft(const std::string& file, const WriterOptions& options);

  void add_group(std::string_view path, hdf5::Attributes attributes);
  void add_dataset(std::string_view path, checkpoint::Dataset dataset, hdf5::Attributes attributes,
                   const void* data);
  void link(std::string_view path, std::string_view target);
  void commit();

 private:
  struct Entry {
    std::optional<checkpoint::NodeId> id;  // once the core has it
    hdf5::Attributes attributes;
    std::vector<std::pair<std::string, Entry*>> children;
    std::unordered_map<std::string, Entry*> by_name;
    std::size_t item_count = 0;
  };
  // The last group on a path that exists, and the names that go on from there.
  struct Vacancy {
    Entry* group;
    std::vector<std::string> names;
  };

  Vacancy follow(std::string_view path);
  Vacancy vacancy(std::string_view path);
  void fill(const Vacancy& vacancy, Entry* entry);
  std::vector<checkpoint::Child> finish_children(const Entry& group, std::size_t depth);

  checkpoint::Writer core_;
  Entry root_;
  std::deque<Entry> entries_;
};

}  // namespace portackpt::library
