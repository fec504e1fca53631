/* The C ABI, used from C99. It works in the current folder. */
#include <errno.h>
#include <portackpt/portackpt.h>
#include <stdio.h>
#include <string.h>

static int passed, failed;

static void check(int holds, int line) {
  if (!holds) printf("FAILED at line %d; the last error is: %s\n", line, portackpt_last_error());
  ++*(holds ? &passed : &failed);
}

#define CHECK(holds) check(holds, __LINE__)
#define OK(call) CHECK((call) == PORTACKPT_OK)
#define FAILS(status, words, call) \
  CHECK((call) == (status) && strstr(portackpt_last_error(), words))

static const char* const kFile = "c_tests.h5";
static const int64_t kShape[] = {2, 3};
static const float kWeight[] = {1, 2, 3, 4, 5, 6};

static void write_file(void) {
  const portackpt_attribute attributes[] = {{"note", PORTACKPT_TEXT, "hello", NULL, 0},
                                            {"version", PORTACKPT_INTEGER, NULL, kShape, 1},
                                            {"sizes", PORTACKPT_INTEGERS, NULL, kShape, 2}};
  portackpt_writer* writer = NULL;
  OK(portackpt_writer_open(kFile, 0, &writer));
  OK(portackpt_add_group(writer, "net", "module", attributes, 3));
  OK(portackpt_add_tensor(writer, "net/w", "float32", 2, kShape, kWeight, "cuda:1"));
  OK(portackpt_link(writer, "net/tied", "net/w"));
  OK(portackpt_add_dataset(writer, "plain", "float32", 0, 0, NULL, kWeight, NULL, 0));
  OK(portackpt_set_none(writer, "none"));
  OK(portackpt_set_bool(writer, "flag", 7));
  OK(portackpt_set_int(writer, "step", -3));
  OK(portackpt_set_float(writer, "lr", 0.5));
  OK(portackpt_set_string(writer, "name", "a\0b", 3));
  FAILS(PORTACKPT_ARGUMENT, "cannot write step: the path exists",
        portackpt_set_int(writer, "step", 4));
  FAILS(PORTACKPT_ARGUMENT, "float33",
        portackpt_add_tensor(writer, "x", "float33", 0, NULL, kWeight, NULL));
  FAILS(PORTACKPT_ARGUMENT, "NULL",
        portackpt_add_tensor(writer, "x", "int8", 2, NULL, kWeight, NULL));
  OK(portackpt_commit(writer));
  FAILS(PORTACKPT_ARGUMENT, "closed", portackpt_commit(writer));
  portackpt_writer_close(writer);
}

static void walk_tree(portackpt_reader* reader) {
  const portackpt_node *net = NULL, *weight = NULL, *tied = NULL;
  OK(portackpt_info(reader, "net", &net));
  OK(portackpt_info(reader, "net/w", &weight));
  OK(portackpt_info(reader, "net/tied", &tied));
  CHECK(!strcmp(net->type, "module") && !net->dtype && net->child_count == 2);
  CHECK(!strcmp(net->children[0], "w") && !strcmp(net->children[1], "tied"));
  CHECK(net->attribute_count == 4 && !strcmp(net->attributes[1].text, "hello"));
  CHECK(net->attributes[2].kind == PORTACKPT_INTEGER && net->attributes[2].integers[0] == 2);
  CHECK(net->attributes[3].count == 2 && net->attributes[3].integers[1] == 3);
  CHECK(!strcmp(weight->dtype, "float32") && !strcmp(weight->device, "cuda:1"));
  CHECK(weight->rank == 2 && weight->shape[1] == 3 && weight->nbytes == 24);
  CHECK(weight->id == tied->id);
}

static void read_file(void) {
  portackpt_reader* reader = NULL;
  const void* view = NULL;
  const char* text = NULL;
  float copy[6];
  int32_t flag = 0;
  int64_t step = 0;
  double rate = 0;
  size_t size = 0;
  OK(portackpt_reader_open(kFile, 0, &reader));
  walk_tree(reader);
  OK(portackpt_verify(reader));
  OK(portackpt_view(reader, "net/w", "float32", &view));
  OK(portackpt_read(reader, "net/w", "float32", copy, sizeof copy));
  CHECK(!memcmp(view, kWeight, 24) && !memcmp(copy, kWeight, 24));
  OK(portackpt_read_bytes(reader, "net/w", 20, copy, 4));
  OK(portackpt_get_bool(reader, "flag", &flag));
  OK(portackpt_get_int(reader, "step", &step));
  OK(portackpt_get_float(reader, "lr", &rate));
  OK(portackpt_get_string(reader, "name", &text, &size));
  CHECK(copy[0] == 6 && flag == 1 && step == -3 && rate == 0.5);
  CHECK(size == 3 && !memcmp(text, "a\0b", 4));

  FAILS(PORTACKPT_MISMATCH,
        "c_tests.h5: net/w is of type tensor, float32[2, 3], but was read as int8",
        portackpt_view(reader, "net/w", "int8", &view));
  FAILS(PORTACKPT_MISMATCH, "there is no net/b; net holds w, tied",
        portackpt_get_int(reader, "net/b", &step));
  FAILS(PORTACKPT_MISMATCH, "20 bytes", portackpt_read(reader, "net/w", "float32", copy, 20));
  FAILS(PORTACKPT_ARGUMENT, "NULL", portackpt_get_int(reader, NULL, &step));
  FAILS(PORTACKPT_ARGUMENT, "NULL", portackpt_verify(NULL));
  portackpt_reader_close(reader);
}

static void overwrite_byte(long offset) {
  FILE* file = fopen(kFile, "r+b");
  CHECK(file && fseek(file, offset, SEEK_SET) == 0 && fputc('!', file) == '!' && fclose(file) == 0);
}

static void read_damaged_file(void) {
  portackpt_reader* reader = NULL;
  float copy[6];
  overwrite_byte(64); /* the first byte of data */
  OK(portackpt_reader_open(kFile, 0, &reader));
  FAILS(PORTACKPT_CORRUPT, "net/w fails its checksum",
        portackpt_read(reader, "net/w", "float32", copy, 24));
  portackpt_reader_close(reader);
  OK(portackpt_reader_open(kFile, PORTACKPT_NO_VERIFY, &reader));
  OK(portackpt_read(reader, "net/w", "float32", copy, 24));
  portackpt_reader_close(reader);
  overwrite_byte(400);
  FAILS(PORTACKPT_CORRUPT, "c_tests.h5: the metadata", portackpt_reader_open(kFile, 0, &reader));
  CHECK(reader == NULL && remove(kFile) == 0);
  FAILS(PORTACKPT_SYSTEM, kFile, portackpt_reader_open(kFile, 0, &reader));
  CHECK(portackpt_last_errno() == ENOENT);
  FAILS(PORTACKPT_ARGUMENT, "flag", portackpt_reader_open(kFile, 64, &reader));
  portackpt_reader_close(NULL);
}

static long file_size(void) {
  FILE* file = fopen(kFile, "rb");
  const long size = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
  CHECK(file && fclose(file) == 0);
  return size;
}

static void write_and_read_a_compressed_file(void) {
  static int32_t values[400 * 300], copy[400 * 300];
  const int64_t shape[] = {400, 300}, start[] = {199, 7}; /* a chunk has 200 rows */
  portackpt_writer* writer = NULL;
  portackpt_reader* reader = NULL;
  const void* view = NULL;
  for (int i = 0; i < 400 * 300; ++i) values[i] = i % 251;
  OK(portackpt_writer_open(kFile, PORTACKPT_COMPRESS | PORTACKPT_NO_FSYNC, &writer));
  OK(portackpt_add_tensor(writer, "w", "int32", 2, shape, values, NULL));
  OK(portackpt_commit(writer));
  portackpt_writer_close(writer);
  CHECK(file_size() < (long)sizeof values / 3);
  OK(portackpt_reader_open(kFile, 0, &reader));
  OK(portackpt_view(reader, "w", "int32", &view));
  OK(portackpt_read(reader, "w", "int32", copy, sizeof copy));
  CHECK(view && !memcmp(view, values, sizeof values) && !memcmp(copy, values, sizeof values));
  OK(portackpt_read_box(reader, "w", "int32", 2, start, kShape, copy, 24));
  CHECK(!memcmp(copy, values + 199 * 300 + 7, 12) && !memcmp(copy + 3, values + 200 * 300 + 7, 12));
  portackpt_reader_close(reader);
  overwrite_byte(64);
  OK(portackpt_reader_open(kFile, PORTACKPT_NO_VERIFY, &reader));
  FAILS(PORTACKPT_CORRUPT, "w fails its checksum", portackpt_view(reader, "w", "int32", &view));
  portackpt_reader_close(reader);
  CHECK(remove(kFile) == 0);
  FAILS(PORTACKPT_ARGUMENT, "flag", portackpt_writer_open(kFile, PORTACKPT_COMPRESS | 8, &writer));
}

static void read_a_delta(void) {
  const int64_t start[] = {3, 0};
  const float expected[] = {9, 10, 11, -12, -13, -14};
  portackpt_reader* reader = NULL;
  const void* view = NULL;
  float box[6];
  OK(portackpt_reader_open(VECTORS "/incremental/deltas.h5", 0, &reader));
  OK(portackpt_view(reader, "added", "float32", &view));
  CHECK(view && !memcmp((const float*)view + 9, expected, sizeof expected));
  OK(portackpt_read_box(reader, "added", "float32", 2, start, kShape, box, sizeof box));
  CHECK(!memcmp(box, expected, sizeof box));
  portackpt_reader_close(reader);
}

static void read_with_a_base(void) {
  const char* const file = VECTORS "/incremental/valid.h5";
  portackpt_reader* reader = NULL;
  const void* view = NULL;
  OK(portackpt_reader_open(file, 0, &reader));
  OK(portackpt_view(reader, "w", "float32", &view));
  CHECK(view && ((const float*)view)[19] == 19);
  portackpt_reader_close(reader);
  FAILS(PORTACKPT_CORRUPT, "is not the base",
        portackpt_reader_open_with_base(file, file, 0, &reader));
  OK(portackpt_reader_open_with_base(file, VECTORS "/incremental/base.h5", 0, &reader));
  portackpt_reader_close(reader);
}

static void read_a_box_of_shards(void) {
  const int64_t start[] = {1, 4};
  const float expected[] = {11, 12, 13, 18, 19, 20};
  portackpt_reader* reader = NULL;
  float box[6];
  OK(portackpt_reader_open(VECTORS "/directories/valid", 0, &reader));
  OK(portackpt_read_box(reader, "model/pinwheel", "float32", 2, start, kShape, box, sizeof box));
  CHECK(!memcmp(box, expected, sizeof box));
  FAILS(PORTACKPT_MISMATCH,
        "float32[4, 3], but was read as a box float32[2, 3] at [1, 4] of 24 bytes, which is out of "
        "bounds",
        portackpt_read_box(reader, "model/rows", "float32", 2, start, kShape, box, sizeof box));
  FAILS(PORTACKPT_ARGUMENT, "NULL",
        portackpt_read_box(reader, "model/rows", "float32", 2, NULL, kShape, box, sizeof box));
  portackpt_reader_close(reader);
}

static void read_what_ranks_saved_together(void) {
  const int64_t start[] = {1, 0};
  const float expected[] = {3, 4, 5, 6, 7, 8};
  portackpt_reader* reader = NULL;
  const void* data = NULL;
  float box[6];
  OK(portackpt_reader_open(VECTORS "/directories/ranks", 0, &reader));
  OK(portackpt_read_box(reader, "model/tied", "float32", 2, start, kShape, box, sizeof box));
  CHECK(!memcmp(box, expected, sizeof box));
  OK(portackpt_view(reader, "optimizer/state/model/rows/momentum_buffer", "float32", &data));
  CHECK(data && !memcmp((const float*)data + 3, expected, sizeof expected));
  OK(portackpt_view(reader, ".ranks/.1/own", "float32", &data));
  CHECK(data && *(const float*)data == 100);
  portackpt_reader_close(reader);
  FAILS(PORTACKPT_FORMAT, "has no key",
        portackpt_reader_open(VECTORS "/directories/ranks-key-missing", 0, &reader));
}

int main(void) {
  CHECK(portackpt_abi_version() == PORTACKPT_ABI_VERSION && strlen(portackpt_version()) >= 5);
  write_file();
  read_file();
  read_damaged_file();
  write_and_read_a_compressed_file();
  read_with_a_base();
  read_a_delta();
  read_a_box_of_shards();
  read_what_ranks_saved_together();
  printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
