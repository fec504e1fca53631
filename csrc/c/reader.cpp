#include <mutex>
#include <unordered_map>

#include "c/boundary.hpp"

namespace {

using portackpt::c::copied;
using portackpt::c::dtype_named;
using portackpt::c::given;
using portackpt::c::guarded;

// A portackpt_node and all that it points to.
struct Description {
  Description(portackpt::Info described, std::vector<std::string> children)
      : info(std::move(described)), names(std::move(children)) {
    for (const std::string& name : names) name_pointers.push_back(name.c_str());
    for (const auto& [name, value] : info.attributes) {
      if (const auto* text = std::get_if<std::string>(&value)) {
        attributes.push_back({name.c_str(), PORTACKPT_TEXT, text->c_str(), nullptr, 0});
      } else if (const auto* number = std::get_if<std::int64_t>(&value)) {
        attributes.push_back({name.c_str(), PORTACKPT_INTEGER, nullptr, number, 1});
      } else {
        const auto& list = std::get<std::vector<std::int64_t>>(value);
        attributes.push_back({name.c_str(), PORTACKPT_INTEGERS, nullptr, list.data(), list.size()});
      }
    }
    // A dtype's name is a literal, so it ends in a NUL.
    node = {info.type.c_str(),
            info.device.c_str(),
            info.is_group ? nullptr : name_of(info.dtype).data(),
            info.id,
            info.nbytes,
            info.item_size,
            info.shape.size(),
            info.shape.data(),
            names.size(),
            name_pointers.data(),
            attributes.size(),
            attributes.data()};
  }
  Description(const Description&) = delete;
  Description& operator=(const Description&) = delete;

  portackpt::Info info;
  std::vector<std::string> names;
  std::vector<const char*> name_pointers;
  std::vector<portackpt_attribute> attributes;
  portackpt_node node{};
};

// Keeps what was handed out for each path, at one address, until the reader is closed.
template <typename Kept>
class Keeper {
 public:
  template <typename... Arguments>
  const Kept& keep(const char* path, Arguments&&... arguments) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return kept_.try_emplace(path, std::forward<Arguments>(arguments)...).first->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, Kept> kept_;
};

}  // namespace

struct portackpt_reader {
  portackpt_reader(const char* name, const portackpt::ReaderOptions& options)
      : file(name, options) {}

  portackpt::Reader file;
  Keeper<Description> descriptions;
  Keeper<std::shared_ptr<const void>> views;
  Keeper<std::string> strings;
};

portackpt_status portackpt_reader_open(const char* file, uint32_t flags,
                                       portackpt_reader** reader) {
  return portackpt_reader_open_with_base(file, nullptr, flags, reader);
}

portackpt_status portackpt_reader_open_with_base(const char* file, const char* base, uint32_t flags,
                                                 portackpt_reader** reader) {
  return guarded([&] {
    *given(reader) = nullptr;
    const bool verify = !portackpt::c::only_flag(flags, PORTACKPT_NO_VERIFY);
    *reader = new portackpt_reader(given(file), {verify, base != nullptr ? base : ""});
  });
}

void portackpt_reader_close(portackpt_reader* reader) { delete reader; }

portackpt_status portackpt_info(portackpt_reader* reader, const char* path,
                                const portackpt_node** node) {
  return guarded([&] {
    portackpt::Info info = given(reader)->file.info(given(path));
    *given(node) =
        &reader->descriptions.keep(path, std::move(info), reader->file.children(path, true)).node;
  });
}

portackpt_status portackpt_verify(portackpt_reader* reader) {
  return guarded([&] { given(reader)->file.verify(); });
}

portackpt_status portackpt_view(portackpt_reader* reader, const char* path, const char* dtype,
                                const void** data) {
  return guarded([&] {
    auto view = given(reader)->file.map(given(path), dtype_named(dtype));
    *given(data) = reader->views.keep(path, std::move(view)).get();
  });
}

portackpt_status portackpt_read(portackpt_reader* reader, const char* path, const char* dtype,
                                void* into, uint64_t nbytes) {
  return guarded([&] { given(reader)->file.read(given(path), dtype_named(dtype), into, nbytes); });
}

portackpt_status portackpt_read_box(portackpt_reader* reader, const char* path, const char* dtype,
                                    size_t rank, const int64_t* start, const int64_t* size,
                                    void* into, uint64_t nbytes) {
  return guarded([&] {
    given(reader)->file.read_box(given(path), {copied(start, rank), copied(size, rank)},
                                 dtype_named(dtype), into, nbytes);
  });
}

portackpt_status portackpt_read_bytes(portackpt_reader* reader, const char* path, uint64_t offset,
                                      void* into, uint64_t nbytes) {
  return guarded([&] {
    given(reader)->file.read({{given(path), nbytes > 0 ? given(into) : into, nbytes, offset}});
  });
}

portackpt_status portackpt_get_bool(portackpt_reader* reader, const char* path, int32_t* value) {
  return guarded([&] { *given(value) = given(reader)->file.get<bool>(given(path)) ? 1 : 0; });
}

portackpt_status portackpt_get_int(portackpt_reader* reader, const char* path, int64_t* value) {
  return guarded([&] { *given(value) = given(reader)->file.get<std::int64_t>(given(path)); });
}

portackpt_status portackpt_get_float(portackpt_reader* reader, const char* path, double* value) {
  return guarded([&] { *given(value) = given(reader)->file.get<double>(given(path)); });
}

portackpt_status portackpt_get_string(portackpt_reader* reader, const char* path, const char** text,
                                      size_t* size) {
  return guarded([&] {
    auto value = given(reader)->file.get<std::string>(given(path));
    const std::string& kept = reader->strings.keep(path, std::move(value));
    *given(text) = kept.c_str();
    if (size != nullptr) *size = kept.size();
  });
}
