// The root's `required_features`: spec/format.md, "Stability".
#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "hdf5/attribute.hpp"

namespace portackpt::checkpoint {

constexpr std::string_view kRequiredFeatures = "required_features";
// This folder implements it, so every reader knows it.
constexpr const char* kCompressionFeature = "compression";

using Features = std::set<std::string, std::less<>>;

Features features_of(const hdf5::Attributes& root);

void add_feature(hdf5::Attributes& root, const std::string& feature);

// Throws unless each of the `needed` ones is `known`, naming those that are not.
void check_features(const Features& needed, const Features& known);

}  // namespace portackpt::checkpoint
