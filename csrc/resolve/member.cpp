#include "resolve/member.hpp"

#include "resolve/messages.hpp"

namespace portackpt::resolve {

std::shared_ptr<checkpoint::Reader> open_sealed(std::unique_ptr<io::Source> source) {
  return std::make_shared<checkpoint::Reader>(
      std::move(source),
      checkpoint::Features{kBaseFeature, kDeltasFeature, kShardsFeature, kRanksFeature});
}

void Member::blame(const std::function<void()>& work) const {
  if (role == Role::named) return work();
  const bool is_base = role == Role::base;
  const auto subject = [&] {
    return (is_base ? "the base " : role == Role::index ? "the index " : "the shard ") + name;
  };
  try {
    work();
  } catch (const Error& error) {
    if (!is_base && error.code() != ErrorCode::format && error.code() != ErrorCode::corrupt) {
      throw Error(error.code(), subject() + ": " + error.problem(), error.remedy());
    }
    // The remedies for a file of its own, such as `foreign`, do not apply.
    throw Error(ErrorCode::corrupt, subject() + " is damaged: " + error.problem(),
                is_base ? kFindTheBase : kCopyTheDirectory);
  } catch (const io::SystemError& error) {
    if (error.code().value() != ENOENT) throw;
    if (is_base) throw Error(ErrorCode::corrupt, subject() + " is missing", kFindTheBase);
    throw Error(ErrorCode::corrupt, "the directory lacks " + subject(), kCopyTheDirectory);
  }
}

}  // namespace portackpt::resolve
