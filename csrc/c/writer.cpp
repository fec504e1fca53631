#include "c/boundary.hpp"

struct portackpt_writer {
  portackpt::Writer file;
};

namespace {

using portackpt::c::copied;
using portackpt::c::dtype_named;
using portackpt::c::given;
using portackpt::c::guarded;

portackpt::Attributes converted(const portackpt_attribute* attributes, std::size_t count) {
  portackpt::Attributes result;
  for (const portackpt_attribute& each : copied(attributes, count)) {
    if (each.kind == PORTACKPT_TEXT) {
      result.push_back({given(each.name), std::string(given(each.text))});
    } else if (each.kind == PORTACKPT_INTEGER) {
      result.push_back({given(each.name), *given(each.integers)});
    } else if (each.kind == PORTACKPT_INTEGERS) {
      result.push_back({given(each.name), copied(each.integers, each.count)});
    } else {
      throw std::invalid_argument("an attribute of an unknown kind");
    }
  }
  return result;
}

}  // namespace

portackpt_status portackpt_writer_open(const char* file, uint32_t flags,
                                       portackpt_writer** writer) {
  return guarded([&] {
    *given(writer) = nullptr;
    const bool compress = (flags & PORTACKPT_COMPRESS) != 0;
    const bool fsync = !portackpt::c::only_flag(flags & ~PORTACKPT_COMPRESS, PORTACKPT_NO_FSYNC);
    *writer = new portackpt_writer{portackpt::Writer(given(file), {fsync, compress})};
  });
}

portackpt_status portackpt_commit(portackpt_writer* writer) {
  return guarded([&] { given(writer)->file.commit(); });
}

void portackpt_writer_close(portackpt_writer* writer) { delete writer; }

portackpt_status portackpt_add_tensor(portackpt_writer* writer, const char* path, const char* dtype,
                                      size_t rank, const int64_t* shape, const void* data,
                                      const char* device) {
  return guarded([&] {
    given(writer)->file.add(given(path), dtype_named(dtype), copied(shape, rank), data,
                            device != nullptr ? device : "cpu");
  });
}

portackpt_status portackpt_add_group(portackpt_writer* writer, const char* path, const char* type,
                                     const portackpt_attribute* attributes,
                                     size_t attribute_count) {
  return guarded([&] {
    given(writer)->file.add_group(given(path), given(type), converted(attributes, attribute_count));
  });
}

portackpt_status portackpt_add_dataset(portackpt_writer* writer, const char* path,
                                       const char* dtype, size_t item_size, size_t rank,
                                       const int64_t* shape, const void* data,
                                       const portackpt_attribute* attributes,
                                       size_t attribute_count) {
  return guarded([&] {
    given(writer)->file.add_dataset(given(path), dtype_named(dtype), copied(shape, rank), data,
                                    converted(attributes, attribute_count), item_size);
  });
}

portackpt_status portackpt_link(portackpt_writer* writer, const char* path, const char* target) {
  return guarded([&] { given(writer)->file.link(given(path), given(target)); });
}

portackpt_status portackpt_set_none(portackpt_writer* writer, const char* path) {
  return guarded([&] { given(writer)->file.set(given(path), nullptr); });
}

portackpt_status portackpt_set_bool(portackpt_writer* writer, const char* path, int32_t value) {
  return guarded([&] { given(writer)->file.set(given(path), value != 0); });
}

portackpt_status portackpt_set_int(portackpt_writer* writer, const char* path, int64_t value) {
  return guarded([&] { given(writer)->file.set(given(path), value); });
}

portackpt_status portackpt_set_float(portackpt_writer* writer, const char* path, double value) {
  return guarded([&] { given(writer)->file.set(given(path), value); });
}

portackpt_status portackpt_set_string(portackpt_writer* writer, const char* path, const char* text,
                                      size_t size) {
  return guarded(
      [&] { given(writer)->file.set(given(path), std::string_view(given(text), size)); });
}
