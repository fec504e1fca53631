// The file interfaces on Windows. Errors are given errno's numbers, as on the other systems.
#ifdef _WIN32

#include <windows.h>

#include <algorithm>

#include "io/file.hpp"
#include "io/process.hpp"

namespace portackpt::io {
namespace {

constexpr std::size_t kLargestCall = 64 << 20;  // network drives refuse much larger ones

int last_errno() {
  switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND:
    case ERROR_INVALID_DRIVE:
    case ERROR_BAD_NETPATH:
      return ENOENT;
    case ERROR_FILE_EXISTS:
    case ERROR_ALREADY_EXISTS:
      return EEXIST;
    case ERROR_ACCESS_DENIED:
    case ERROR_WRITE_PROTECT:
      return EACCES;
    case ERROR_SHARING_VIOLATION:
    case ERROR_LOCK_VIOLATION:
    case ERROR_USER_MAPPED_FILE:
      return EBUSY;
    case ERROR_DISK_FULL:
    case ERROR_HANDLE_DISK_FULL:
      return ENOSPC;
    case ERROR_NOT_ENOUGH_MEMORY:
    case ERROR_COMMITMENT_LIMIT:
      return ENOMEM;
    case ERROR_FILENAME_EXCED_RANGE:
      return ENAMETOOLONG;
    case ERROR_INVALID_NAME:
    case ERROR_NO_UNICODE_TRANSLATION:
      return EINVAL;
    default:
      return EIO;
  }
}

void check(bool succeeded, const std::string& path) {
  if (succeeded) return;
  const int number = last_errno();
  throw SystemError(number, path);
}

std::wstring wide(const std::string& path) {
  std::wstring result(path.size() + 1, L'\0');
  const int size = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path.c_str(), -1,
                                       result.data(), static_cast<int>(result.size()));
  check(size > 0, path);
  result.resize(size - 1);
  std::replace(result.begin(), result.end(), L'/', L'\\');
  return result;
}

std::string narrow(std::wstring_view path) {
  std::string result(3 * path.size(), '\0');
  result.resize(WideCharToMultiByte(CP_UTF8, 0, path.data(), static_cast<int>(path.size()),
                                    result.data(), static_cast<int>(result.size()), nullptr,
                                    nullptr));
  std::replace(result.begin(), result.end(), '\\', '/');
  return result;
}

OVERLAPPED position(std::uint64_t offset) {
  OVERLAPPED at{};
  at.Offset = static_cast<DWORD>(offset);
  at.OffsetHigh = static_cast<DWORD>(offset >> 32);
  return at;
}

using Handle = std::unique_ptr<void, decltype(&CloseHandle)>;

Handle open_file(const std::string& path, DWORD access, DWORD disposition) {
  const std::wstring name = wide(path);
  const DWORD attributes = GetFileAttributesW(name.c_str());
  if (attributes != INVALID_FILE_ATTRIBUTES && (attributes & FILE_ATTRIBUTE_DIRECTORY) != 0) {
    throw SystemError(EISDIR, path);
  }
  HANDLE file = CreateFileW(name.c_str(), access, FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr,
                            disposition, FILE_ATTRIBUTE_NORMAL, nullptr);
  check(file != INVALID_HANDLE_VALUE, path);
  return {file, CloseHandle};
}

class WindowsSource : public Source {
 public:
  explicit WindowsSource(const std::string& path)
      : path_(path), file_(open_file(path, GENERIC_READ, OPEN_EXISTING)) {
    check(GetFileSizeEx(file_.get(), &size_), path);
  }

  std::uint64_t size() override { return static_cast<std::uint64_t>(size_.QuadPart); }

  std::size_t read_some(std::uint64_t offset, char* into, std::size_t size) override {
    OVERLAPPED at = position(offset);
    const auto wanted = static_cast<DWORD>(std::min(size, kLargestCall));
    DWORD got = 0;
    check(ReadFile(file_.get(), into, wanted, &got, &at) || GetLastError() == ERROR_HANDLE_EOF,
          path_);
    return got;
  }

  Memory map() override {
    const Handle mapping(CreateFileMappingW(file_.get(), nullptr, PAGE_WRITECOPY, 0, 0, nullptr),
                         CloseHandle);
    check(mapping != nullptr, path_);
    void* base = MapViewOfFile(mapping.get(), FILE_MAP_COPY, 0, 0, 0);
    check(base != nullptr, path_);
    return {static_cast<char*>(base), [](char* start) { UnmapViewOfFile(start); }};
  }

 private:
  std::string path_;
  Handle file_;
  LARGE_INTEGER size_{};
};

// Not concurrent: Windows lets one thread at a time use such a handle.
class WindowsSink : public Sink {
 public:
  WindowsSink(const std::string& path, DWORD disposition)
      : path_(path),
        file_(open_file(path, GENERIC_WRITE, disposition)),
        is_stream_(GetFileType(file_.get()) != FILE_TYPE_DISK) {}

  std::size_t write_some(std::uint64_t offset, std::string_view bytes) override {
    if (is_stream_ && offset != position_) throw SystemError(ESPIPE, path_);
    OVERLAPPED at = position(offset);
    const auto size = static_cast<DWORD>(std::min(bytes.size(), kLargestCall));
    DWORD written = 0;
    check(WriteFile(file_.get(), bytes.data(), size, &written, is_stream_ ? nullptr : &at), path_);
    position_ = offset + written;
    return written;
  }
  void sync() override { check(is_stream_ || FlushFileBuffers(file_.get()), path_); }
  void close() override { check(CloseHandle(file_.release()), path_); }

 private:
  std::string path_;
  Handle file_;
  bool is_stream_;
  std::uint64_t position_ = 0;
};

class WindowsFileSystem : public FileSystem {
 public:
  std::unique_ptr<Source> open(const std::string& path) override {
    return std::make_unique<WindowsSource>(path);
  }
  // A new file takes its permissions from its folder.
  std::unique_ptr<Sink> create(const std::string& path, const std::optional<Status>&) override {
    return std::make_unique<WindowsSink>(path, CREATE_NEW);
  }
  std::unique_ptr<Sink> open_stream(const std::string& path) override {
    return std::make_unique<WindowsSink>(path, OPEN_EXISTING);
  }

  std::optional<Status> status(const std::string& path) override {
    const std::wstring name = wide(path);
    if (name.rfind(LR"(\\.\pipe\)", 0) == 0) return Status{false};
    const DWORD attributes = GetFileAttributesW(name.c_str());
    if (attributes == INVALID_FILE_ATTRIBUTES && last_errno() == ENOENT) return std::nullopt;
    check(attributes != INVALID_FILE_ATTRIBUTES, path);
    if ((attributes & FILE_ATTRIBUTE_DIRECTORY) != 0) throw SystemError(EISDIR, path);
    if ((attributes & FILE_ATTRIBUTE_READONLY) != 0) throw SystemError(EACCES, path);
    return Status{true};
  }

  // Names such as CON are devices in every folder, which only an open handle tells.
  std::optional<std::uint64_t> file_size(const std::string& path) override {
    HANDLE opened = CreateFileW(wide(path).c_str(), 0, 0, nullptr, OPEN_EXISTING,
                                FILE_FLAG_BACKUP_SEMANTICS, nullptr);
    if (opened == INVALID_HANDLE_VALUE) {
      const DWORD code = GetLastError();  // these two come from the console
      if (code == ERROR_INVALID_PARAMETER || code == ERROR_INVALID_HANDLE) return std::nullopt;
      const int number = last_errno();
      if (number == ENOENT || number == EINVAL || number == ENAMETOOLONG) return std::nullopt;
      throw SystemError(number, path);
    }
    const Handle file(opened, CloseHandle);
    if (GetFileType(opened) != FILE_TYPE_DISK) return std::nullopt;
    BY_HANDLE_FILE_INFORMATION found{};
    check(GetFileInformationByHandle(opened, &found), path);
    if ((found.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0) return std::nullopt;
    return std::uint64_t{found.nFileSizeHigh} << 32 | found.nFileSizeLow;
  }

  // A link is followed only if its target exists.
  std::string resolve(const std::string& path) override {
    const std::wstring name = wide(path);
    std::wstring full(32768, L'\0');  // the longest path that Windows has
    const auto room = static_cast<DWORD>(full.size());
    DWORD size = 0;
    HANDLE file = CreateFileW(name.c_str(), 0, 0, nullptr, OPEN_EXISTING, 0, nullptr);
    if (file != INVALID_HANDLE_VALUE) {
      size = GetFinalPathNameByHandleW(file, full.data(), room, 0);
      CloseHandle(file);
    }
    if (size == 0) size = GetFullPathNameW(name.c_str(), room, full.data(), nullptr);
    check(size > 0 && size < room, path);
    return narrow({full.data(), size});
  }

  void rename(const std::string& from, const std::string& to) override {
    const std::wstring source = wide(from);
    const std::wstring target = wide(to);
    constexpr DWORD kFlags = MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH;
    if (MoveFileExW(source.c_str(), target.c_str(), kFlags)) return;
    const int number = last_errno();
    if (number != EACCES && number != EBUSY) throw SystemError(number, to);
    throw SystemError(EBUSY, to,
                      "Windows will not replace a file that is open or protected, so the old one "
                      "is kept; close its readers and views, or save under another name");
  }
  void remove(const std::string& path) override { check(DeleteFileW(wide(path).c_str()), path); }

  // The rename was written through, and a folder cannot be flushed.
  void sync_directory(const std::string&) override {}

  void list(const std::string& folder, const Visit& visit) override {
    WIN32_FIND_DATAW entry{};
    HANDLE first = FindFirstFileW(wide(folder + "*").c_str(), &entry);
    if (first == INVALID_HANDLE_VALUE) return;
    const std::unique_ptr<void, decltype(&FindClose)> search(first, FindClose);
    do {
      visit(narrow(entry.cFileName));
    } while (FindNextFileW(first, &entry));
  }

  std::string process_tag() override { return tag_of(this_process()); }

  void remove_if_abandoned(const std::string& path, std::string_view tag) override {
    const auto writer = process_tagged(tag);
    if (writer && has_ended(*writer, 0)) remove(path);
  }
};

}  // namespace

FileSystem& native_file_system() {
  static WindowsFileSystem file_system;
  return file_system;
}

}  // namespace portackpt::io

#endif
