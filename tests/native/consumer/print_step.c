#include <portackpt/portackpt.h>
#include <stdio.h>

int main(int argc, char** argv) {
  portackpt_reader* reader = NULL;
  int64_t step = 0;
  if (argc != 2 || portackpt_reader_open(argv[1], 0, &reader) != PORTACKPT_OK ||
      portackpt_get_int(reader, "step", &step) != PORTACKPT_OK) {
    fprintf(stderr, "%s\n", portackpt_last_error());
    return 1;
  }
  printf("%lld\n", (long long)step);
  portackpt_reader_close(reader);
  return 0;
}
