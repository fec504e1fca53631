#include "resolve/transfer.hpp"

#include <algorithm>
#include <cstring>

namespace portackpt::resolve {
namespace {

using checkpoint::NodeId;

// A box may have millions of rows, and each request takes memory until it is read.
constexpr std::size_t kMostRuns = 1 << 16;

char* advanced(char* memory, std::uint64_t bytes) {
  return memory != nullptr ? memory + bytes : nullptr;
}

// The bytes of the source from the first that is copied to the last.
std::uint64_t span(const Axis* outer, const Axis* last) {
  std::uint64_t size = 1;
  for (; outer <= last; ++outer) size += (outer->length - 1) * outer->source_step;
  return size;
}

void copy_box(const char* source, char* target, const Axis* outer, const Axis* last) {
  const auto [length, source_step, target_step] = *outer;
  for (std::uint64_t i = 0; i < length; ++i) {
    if (outer + 1 == last) {
      std::memcpy(target + i * target_step, source + i * source_step, last->length);
    } else {
      copy_box(source + i * source_step, target + i * target_step, outer + 1, last);
    }
  }
}

}  // namespace

void Transfer::add(NodeId dataset, const Overlap& copy, char* memory) {
  add_box(dataset, copy.source_start, advanced(memory, copy.target_start), &copy.axes.front(),
          &copy.axes.back());
}

void Transfer::add_box(NodeId dataset, std::uint64_t start, char* target, const Axis* outer,
                       const Axis* last) {
  if (outer == last) return add_run(dataset, start, last->length, target);
  // A shorter gap cannot hold a whole block, so reading across it adds none.
  const std::uint64_t inner_span = span(outer + 1, last);
  const bool is_sparse = outer->source_step - inner_span >= std::max(block_size_, io::kPage);
  const std::uint64_t most =
      is_sparse ? 1 : std::max<std::uint64_t>(1, buffer_size_ / outer->source_step);
  for (std::uint64_t first = 0; first < outer->length; first += most) {
    const std::uint64_t count = std::min(most, outer->length - first);
    const std::uint64_t from = start + first * outer->source_step;
    char* to = advanced(target, first * outer->target_step);
    const std::uint64_t size = (count - 1) * outer->source_step + inner_span;
    if (count == 1) {
      add_box(dataset, from, to, outer + 1, last);
    } else if (to == nullptr) {
      add_run(dataset, from, size, nullptr);
    } else {
      if (buffer_used_ + size > buffer_size_) flush();
      staged_.push_back({requests_.size(), to, {outer, last + 1}});
      staged_.back().axes.front().length = count;
      requests_.push_back({dataset, from, size, nullptr});
      buffer_used_ += size;
    }
  }
}

// Runs that follow each other are joined, or the block between them would be verified twice.
void Transfer::add_run(NodeId dataset, std::uint64_t start, std::uint64_t size, char* target) {
  const bool follows_staged = !staged_.empty() && staged_.back().request + 1 == requests_.size();
  if (!requests_.empty() && !follows_staged) {
    checkpoint::ReadRequest& before = requests_.back();
    if (before.node == dataset && before.start + before.size == start &&
        advanced(before.memory, before.size) == target) {
      before.size += size;
      return;
    }
  }
  if (requests_.size() >= kMostRuns) flush();
  requests_.push_back({dataset, start, size, target});
}

void Transfer::flush() {
  // Calls differ a little in size, which is not worth a new buffer each time.
  const std::uint64_t room = buffer_used_ > buffer_size_ / 8 ? buffer_size_ : buffer_used_;
  char* next = staged_.empty() ? nullptr : buffer_.get(0, room);
  for (const Staged& each : staged_) {
    requests_[each.request].memory = next;
    next += requests_[each.request].size;
  }
  const std::vector<NodeId> failed = read_(requests_);
  failed_.insert(failed_.end(), failed.begin(), failed.end());
  for (const Staged& each : staged_) {
    copy_box(requests_[each.request].memory, each.target, &each.axes.front(), &each.axes.back());
  }
  requests_.clear();
  staged_.clear();
  buffer_used_ = 0;
}

std::vector<NodeId> Transfer::finish() {
  flush();
  return std::move(failed_);
}

}  // namespace portackpt::resolve
