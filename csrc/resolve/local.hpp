// The storage that is used unless another is handed in: folders of a file system.
#pragma once

#include "resolve/checkpoint.hpp"

namespace portackpt::resolve {

// `path` is a file, or a directory of shards. A base is looked for beside the file, unless `base`
// names it or its folder.
std::unique_ptr<Checkpoint> open_local(io::FileSystem& file_system, const std::string& path,
                                       const std::string& base = {});

}  // namespace portackpt::resolve
