// The C++17 library. docs/reference/cpp.md is its guide.
#pragma once

#include <portackpt/dtype.hpp>
#include <portackpt/error.hpp>
#include <portackpt/node.hpp>
#include <portackpt/reader.hpp>
#include <portackpt/version.hpp>
#include <portackpt/view.hpp>
#include <portackpt/writer.hpp>
