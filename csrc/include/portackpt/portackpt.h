/* The C ABI, in the shared library portackpt_c. It wraps the C++ library, whose headers say more.
 *
 * Strings are UTF-8 and end in a NUL. A dtype is its name in spec/format.md, such as "float32".
 * Functions, codes and fields are only ever added, and each addition raises the ABI version. */
#ifndef PORTACKPT_PORTACKPT_H_
#define PORTACKPT_PORTACKPT_H_

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(PORTACKPT_BUILDING_C)
#define PORTACKPT_API __declspec(dllexport)
#elif defined(_WIN32)
#define PORTACKPT_API __declspec(dllimport)
#else
#define PORTACKPT_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define PORTACKPT_ABI_VERSION 3

typedef int32_t portackpt_status;
enum {
  PORTACKPT_OK = 0,
  PORTACKPT_FORMAT = 1,      /* not a checkpoint, or not laid out as the format requires */
  PORTACKPT_CORRUPT = 2,     /* damaged or cut short */
  PORTACKPT_UNSUPPORTED = 3, /* needs a version or a feature that this library lacks */
  PORTACKPT_LIMIT = 4,       /* past one of the format's limits */
  PORTACKPT_MISMATCH = 5,    /* a path is not there, or does not hold what was asked for */
  PORTACKPT_SYSTEM = 6,      /* the operating system refused */
  PORTACKPT_ARGUMENT = 7,    /* a mistake in the call */
  PORTACKPT_MEMORY = 8,      /* out of memory */
  PORTACKPT_INTERNAL = 9     /* a fault of this library */
};

/* Flags for opening a reader and a writer. */
enum { PORTACKPT_NO_VERIFY = 1, PORTACKPT_NO_FSYNC = 2, PORTACKPT_COMPRESS = 4 };

enum { PORTACKPT_TEXT = 0, PORTACKPT_INTEGER = 1, PORTACKPT_INTEGERS = 2 };
typedef struct portackpt_attribute {
  const char* name;
  int32_t kind;
  const char* text;        /* for PORTACKPT_TEXT */
  const int64_t* integers; /* for the others */
  size_t count;            /* of the integers */
} portackpt_attribute;

/* Only the library makes these, so fields can be added at the end. */
typedef struct portackpt_node {
  const char* type;   /* "tensor", "dict", "int" and so on */
  const char* device; /* empty unless it is a tensor */
  const char* dtype;  /* NULL for a group */
  uint64_t id;        /* equal for paths that lead to the same node */
  uint64_t nbytes;
  size_t item_size;
  size_t rank;
  const int64_t* shape;
  size_t child_count;
  const char* const* children; /* in order; reserved names, which start with '.', are among them */
  size_t attribute_count;
  const portackpt_attribute* attributes;
} portackpt_node;

PORTACKPT_API uint32_t portackpt_abi_version(void);
PORTACKPT_API const char* portackpt_version(void);

/* The message of this thread's latest failure, valid until its next one; and, if that was
 * PORTACKPT_SYSTEM, its errno. */
PORTACKPT_API const char* portackpt_last_error(void);
PORTACKPT_API int32_t portackpt_last_errno(void);

/* Many threads may use one reader. Every pointer that it hands out is valid until it is closed. */
typedef struct portackpt_reader portackpt_reader;

/* `file` may be the directory of a sharded checkpoint. */
PORTACKPT_API portackpt_status portackpt_reader_open(const char* file, uint32_t flags,
                                                     portackpt_reader** reader);
/* `base` is an incremental file's base, or its folder. With NULL it is looked for beside `file`. */
PORTACKPT_API portackpt_status portackpt_reader_open_with_base(const char* file, const char* base,
                                                               uint32_t flags,
                                                               portackpt_reader** reader);
PORTACKPT_API void portackpt_reader_close(portackpt_reader* reader);
PORTACKPT_API portackpt_status portackpt_info(portackpt_reader* reader, const char* path,
                                              const portackpt_node** node);
PORTACKPT_API portackpt_status portackpt_verify(portackpt_reader* reader);

/* A whole dataset, which must have this dtype; a view copies only what cannot be mapped. */
PORTACKPT_API portackpt_status portackpt_view(portackpt_reader* reader, const char* path,
                                              const char* dtype, const void** data);
PORTACKPT_API portackpt_status portackpt_read(portackpt_reader* reader, const char* path,
                                              const char* dtype, void* into, uint64_t nbytes);
/* A box of a dataset, in C order. `start` and `size` each have `rank` numbers of elements. Only the
 * shards and the blocks that it spans are read and verified. */
PORTACKPT_API portackpt_status portackpt_read_box(portackpt_reader* reader, const char* path,
                                                  const char* dtype, size_t rank,
                                                  const int64_t* start, const int64_t* size,
                                                  void* into, uint64_t nbytes);
/* Some bytes of a dataset. Only the blocks that they touch are read and verified. */
PORTACKPT_API portackpt_status portackpt_read_bytes(portackpt_reader* reader, const char* path,
                                                    uint64_t offset, void* into, uint64_t nbytes);

PORTACKPT_API portackpt_status portackpt_get_bool(portackpt_reader* reader, const char* path,
                                                  int32_t* value);
PORTACKPT_API portackpt_status portackpt_get_int(portackpt_reader* reader, const char* path,
                                                 int64_t* value);
PORTACKPT_API portackpt_status portackpt_get_float(portackpt_reader* reader, const char* path,
                                                   double* value);
/* A string may hold NULs, so `size` gives its length; it may be NULL. */
PORTACKPT_API portackpt_status portackpt_get_string(portackpt_reader* reader, const char* path,
                                                    const char** text, size_t* size);

/* For one thread at a time. Closing it without a commit leaves the destination as it was. */
typedef struct portackpt_writer portackpt_writer;

PORTACKPT_API portackpt_status portackpt_writer_open(const char* file, uint32_t flags,
                                                     portackpt_writer** writer);
PORTACKPT_API portackpt_status portackpt_commit(portackpt_writer* writer);
PORTACKPT_API void portackpt_writer_close(portackpt_writer* writer);

/* A NULL device is "cpu". */
PORTACKPT_API portackpt_status portackpt_add_tensor(portackpt_writer* writer, const char* path,
                                                    const char* dtype, size_t rank,
                                                    const int64_t* shape, const void* data,
                                                    const char* device);
PORTACKPT_API portackpt_status portackpt_add_group(portackpt_writer* writer, const char* path,
                                                   const char* type,
                                                   const portackpt_attribute* attributes,
                                                   size_t attribute_count);
/* Any dataset of the format. `item_size` matters for the dtype "string" alone. */
PORTACKPT_API portackpt_status portackpt_add_dataset(portackpt_writer* writer, const char* path,
                                                     const char* dtype, size_t item_size,
                                                     size_t rank, const int64_t* shape,
                                                     const void* data,
                                                     const portackpt_attribute* attributes,
                                                     size_t attribute_count);
PORTACKPT_API portackpt_status portackpt_link(portackpt_writer* writer, const char* path,
                                              const char* target);

PORTACKPT_API portackpt_status portackpt_set_none(portackpt_writer* writer, const char* path);
PORTACKPT_API portackpt_status portackpt_set_bool(portackpt_writer* writer, const char* path,
                                                  int32_t value);
PORTACKPT_API portackpt_status portackpt_set_int(portackpt_writer* writer, const char* path,
                                                 int64_t value);
PORTACKPT_API portackpt_status portackpt_set_float(portackpt_writer* writer, const char* path,
                                                   double value);
PORTACKPT_API portackpt_status portackpt_set_string(portackpt_writer* writer, const char* path,
                                                    const char* text, size_t size);

#ifdef __cplusplus
}
#endif

#endif
