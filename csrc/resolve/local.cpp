#include "resolve/local.hpp"

#include <algorithm>

namespace portackpt::resolve {
namespace {

#ifdef _WIN32
constexpr const char* kSeparators = "/\\";
#else
constexpr const char* kSeparators = "/";
#endif

// It ends in a separator.
std::string folder_of(const std::string& path) {
  const std::size_t separator = path.find_last_of(kSeparators);
  return separator == std::string::npos ? "./" : path.substr(0, separator + 1);
}

// To open a file ends the locks that the process holds on it, as SQLite's, so a search tries few.
bool may_be_checkpoint(std::string_view name) {
  if (name.rfind(".portackpt.", 0) == 0) return false;  // a mark, or a file that is being written
  const auto has = [&](const char* ending) { return name.find(ending) != std::string_view::npos; };
  return has(".h5") || has(".hdf5") || has(".ckpt") || has(".pt");
}

// Null for a folder.
std::unique_ptr<io::Source> open_unless_folder(io::FileSystem& file_system,
                                               const std::string& path) {
  try {
    return file_system.open(path);
  } catch (const io::SystemError& error) {
    if (error.code().value() != EISDIR) throw;
    return nullptr;
  }
}

class LocalStorage : public Storage {
 public:
  // The folders are made absolute, since the working directory may change before a file is needed.
  // The file at `excluded` is never offered.
  LocalStorage(io::FileSystem& file_system, const std::vector<std::string>& folders,
               std::string excluded = {})
      : file_system_(file_system), excluded_(std::move(excluded)) {
    for (const std::string& given : folders) {
      std::string folder = file_system.resolve(given);
      if (folder.back() != '/') folder += '/';
      if (folders_.empty() || folders_.back() != folder) folders_.push_back(std::move(folder));
    }
  }

  std::vector<std::string> locate(const std::string& name) override {
    std::vector<std::string> paths;
    for (const std::string& folder : folders_) {
      if (folder + name != excluded_) paths.push_back(folder + name);
    }
    return paths;
  }

  std::vector<std::string> search(const std::string& /*digest*/) override {
    std::vector<std::string> paths;
    for (const std::string& folder : folders_) {
      for (const std::string& name : names_in(folder)) {
        if (may_be_checkpoint(name) && may_read(folder + name)) paths.push_back(folder + name);
      }
    }
    return paths;
  }

  // To open a named pipe would be to wait for ever.
  std::unique_ptr<io::Source> open(const std::string& location) override {
    return file_system_.file_size(location) ? file_system_.open(location) : nullptr;
  }

  std::map<std::string, std::uint64_t> sizes() override {
    std::map<std::string, std::uint64_t> found;
    for (const std::string& name : names_in(folders_.at(0))) {
      if (!is_shard_name(name) && name != ".metadata") continue;
      if (const auto size = file_system_.file_size(folders_[0] + name)) found[name] = *size;
    }
    return found;
  }

 private:
  std::vector<std::string> names_in(const std::string& folder) {
    std::vector<std::string> names;
    file_system_.list(folder, [&](std::string_view name) {
      if (name != "." && name != "..") names.emplace_back(name);
    });
    std::sort(names.begin(), names.end());
    return names;
  }

  // Somebody else's file, or one that Windows has locked for a writer, is no reason to give up.
  bool may_read(const std::string& path) {
    try {
      return open(path) != nullptr;
    } catch (const io::SystemError& error) {
      for (const int closed : {ENOENT, EACCES, EPERM, EBUSY}) {
        if (error.code().value() == closed) return false;
      }
      throw;
    }
  }

  io::FileSystem& file_system_;
  std::vector<std::string> folders_;
  std::string excluded_;
};

// The one file that the caller has named as the base, whatever the pin calls it.
class GivenFile : public Storage {
 public:
  GivenFile(io::FileSystem& file_system, std::string path)
      : file_system_(file_system), path_(std::move(path)) {}

  std::vector<std::string> locate(const std::string& /*name*/) override { return {path_}; }
  std::unique_ptr<io::Source> open(const std::string& location) override {
    return file_system_.open(location);
  }

 private:
  io::FileSystem& file_system_;
  std::string path_;
};

std::unique_ptr<Storage> storage_of_base(io::FileSystem& file_system, const std::string& path,
                                         const std::string& base) {
  if (base.empty()) {
    std::string target = path;
    try {
      target = file_system.resolve(path);  // a symbolic link has two folders
    } catch (const io::SystemError& error) {
      if (error.code().value() != ENOENT) throw;  // as /dev/fd/3 does for a file without a name
    }
    return std::make_unique<LocalStorage>(file_system,
                                          std::vector{folder_of(target), folder_of(path)}, target);
  }
  try {
    if (!open_unless_folder(file_system, base)) {
      return std::make_unique<LocalStorage>(file_system, std::vector{base});
    }
  } catch (const io::SystemError& error) {
    if (error.code().value() != ENOENT) throw;  // that is reported as a missing base
  }
  return std::make_unique<GivenFile>(file_system, base);
}

}  // namespace

std::unique_ptr<Checkpoint> open_local(io::FileSystem& file_system, const std::string& path,
                                       const std::string& base) {
  if (std::unique_ptr<io::Source> source = open_unless_folder(file_system, path)) {
    const std::shared_ptr<checkpoint::Reader> file = open_sealed(std::move(source));
    const bool has_base = file->features().count(kBaseFeature) != 0;
    return std::make_unique<Checkpoint>(
        file, has_base ? storage_of_base(file_system, path, base) : nullptr);
  }
  auto opened =
      Checkpoint::in_directory(std::make_unique<LocalStorage>(file_system, std::vector{path}));
  if (!opened) {
    throw io::SystemError(EISDIR, path,
                          "this is a folder, with no sharded checkpoint in it; pass a file in it");
  }
  return opened;
}

}  // namespace portackpt::resolve
