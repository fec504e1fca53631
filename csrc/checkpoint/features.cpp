#include "checkpoint/features.hpp"

#include <algorithm>
#include <portackpt/error.hpp>

namespace portackpt::checkpoint {

Features features_of(const hdf5::Attributes& root) {
  Features features;
  for (const hdf5::Attribute& attribute : root) {
    if (attribute.name != kRequiredFeatures) continue;
    const auto* text = std::get_if<std::string>(&attribute.value);
    if (text == nullptr) throw hdf5::Malformed("required features that are not text");
    for (std::size_t at = 0, end = 0; at < text->size(); at = end + 1) {
      end = std::min(text->find(' ', at), text->size());
      if (end > at) features.insert(text->substr(at, end - at));
    }
  }
  return features;
}

void add_feature(hdf5::Attributes& root, const std::string& feature) {
  if (features_of(root).count(feature) != 0) return;
  for (hdf5::Attribute& attribute : root) {
    if (attribute.name != kRequiredFeatures) continue;
    std::get<std::string>(attribute.value) += " " + feature;
    return;
  }
  root.push_back({std::string(kRequiredFeatures), feature});
}

void check_features(const Features& needed, const Features& known) {
  std::string unknown;
  for (const std::string& feature : needed) {
    if (known.count(feature) != 0 || feature == kCompressionFeature) continue;
    unknown.append(" ").append(feature);
  }
  if (unknown.empty()) return;
  throw Error(ErrorCode::unsupported, "the file needs features that this library lacks:" + unknown,
              "upgrade portackpt");
}

}  // namespace portackpt::checkpoint
