// Preloaded into a test's own process, this records the system calls that portackpt's core makes
// and lets shim.py spoil them. Calls from Python, torch or anything else pass through.
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64  // as in the core, since it renames most of these functions
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

// As in shim.py, which explains the fields.
struct rule {
  char call[32];
  long skip, times, error, works_anyway, at_most, delay_ms, signal, answer;
};

struct rule shim_rules[8];
char shim_log[1 << 22];
long shim_log_size;
long shim_running;
_Atomic long shim_delayed;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static int is_core(void* caller) {
  Dl_info info;
  return dladdr(caller, &info) && strstr(info.dli_fname, "portackpt/_core.") != NULL;
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static const char* suffix(int flags) {
  return flags & O_DIRECT ? "_direct" : flags & O_DIRECTORY ? "_folder" : "";
}
static const char* kind(int fd) { return suffix(REAL(fcntl)(fd, F_GETFL)); }

static struct rule enter(const char* name, const char* variety, size_t size) {
  char call[32];
  snprintf(call, sizeof call, "%s%s", name, variety);
  struct rule found = {0};
  pthread_mutex_lock(&mutex);
  for (struct rule* rule = shim_rules; rule < shim_rules + 8; ++rule) {
    if (strcmp(rule->call, call) != 0 || rule->skip-- > 0 || rule->times-- <= 0) continue;
    if (found.call[0] == '\0') found = *rule;
  }
  ++shim_running;
  if (shim_log_size < (long)sizeof shim_log - 100) {
    shim_log_size += sprintf(shim_log + shim_log_size, "%s %zu %ld %ld %ld\n", call, size,
                             shim_running, found.error, found.signal);
  }
  pthread_mutex_unlock(&mutex);
  if (found.signal) kill(getpid(), (int)found.signal);
  struct timespec rest = {found.delay_ms / 1000, found.delay_ms % 1000 * 1000000};
  if (found.delay_ms) {
    ++shim_delayed;
    while (nanosleep(&rest, &rest) < 0) continue;
    --shim_delayed;
  }
  return found;
}

static void leave(const struct rule* rule) {
  const int number = rule->error ? (int)rule->error : errno;
  pthread_mutex_lock(&mutex);
  --shim_running;
  pthread_mutex_unlock(&mutex);
  errno = number;
}

// The folder that plays a mounted bucket, by Mountpoint's rules. One file at a time is uploaded, to
// BUCKET.upload. It appears when it is synced or closed, and takes no write after that. A write out
// of order aborts it. BUCKET.mounts stands in for the mount table.
char shim_bucket[4096];
long shim_may_overwrite;
static struct {
  int fd, is_over;
  off_t end;
  char path[4200], hidden[4200];
} upload = {.fd = -1};

static int refuse(int number) {
  errno = number;
  return -1;
}

static int bucket_open(const char* path, int flags, mode_t mode) {
  if (shim_bucket[0] && strcmp(path, "/proc/self/mountinfo") == 0) {
    char table[4200];
    sprintf(table, "%s.mounts", shim_bucket);
    return REAL(open)(table, flags);
  }
  if (!shim_bucket[0] || strstr(path, shim_bucket) != path || !(flags & O_WRONLY)) {
    return REAL(open)(path, flags, mode);
  }
  if (access(path, F_OK) == 0 && !(flags & O_TRUNC && shim_may_overwrite)) return refuse(EPERM);
  strcpy(upload.path, path);
  sprintf(upload.hidden, "%s.upload", shim_bucket);
  upload.is_over = upload.end = 0;
  return upload.fd = REAL(open)(upload.hidden, O_WRONLY | O_CREAT | O_TRUNC, mode);
}

static ssize_t bucket_pwrite(int fd, const void* bytes, size_t size, off_t at) {
  if (fd != upload.fd) return REAL(pwrite)(fd, bytes, size, at);
  if (upload.is_over) return refuse(EIO);
  if ((upload.is_over = at != upload.end)) return refuse(EINVAL);
  upload.end += size;
  return REAL(pwrite)(fd, bytes, size, at);
}

static int bucket_finish(int fd, int is_closing) {
  if (fd == upload.fd) {
    if (!upload.is_over) REAL(rename)(upload.hidden, upload.path);
    upload.is_over = 1;
    if (is_closing) upload.fd = -1;
  }
  return is_closing ? REAL(close)(fd) : REAL(fsync)(fd);
}

// The body of a wrapper. `call` may use `rule`, and `failure` is what an error returns.
#define SPOIL(name, variety, size, failure, call)                           \
  struct rule rule = {0};                                                   \
  if (!is_core(__builtin_return_address(0))) return call;                   \
  rule = enter(#name, variety, size);                                       \
  __auto_type result = rule.error && !rule.works_anyway ? failure : (call); \
  leave(&rule);                                                             \
  return rule.error ? failure : result

#define PLAIN(name, parameters, ...) \
  int name parameters { SPOIL(name, "", 0, -1, REAL(name)(__VA_ARGS__)); }

#define SHORT(size) (rule.at_most && (size_t)rule.at_most < size ? (size_t)rule.at_most : size)

PLAIN(stat, (const char* path, struct stat* into), path, into)
PLAIN(lstat, (const char* path, struct stat* into), path, into)
PLAIN(fstat, (int fd, struct stat* into), fd, into)
PLAIN(faccessat, (int at, const char* path, int mode, int flags), at, path, mode, flags)
PLAIN(fchmod, (int fd, mode_t mode), fd, mode)
PLAIN(fchown, (int fd, uid_t owner, gid_t group), fd, owner, group)
PLAIN(fallocate, (int fd, int mode, off_t at, off_t size), fd, mode, at, size)
PLAIN(rename, (const char* from, const char* to), from, to)
PLAIN(unlink, (const char* path), path)
PLAIN(flock, (int fd, int operation), fd, operation)

#define LAST_ARGUMENT(type, after) \
  va_list rest;                    \
  va_start(rest, after);           \
  type last = va_arg(rest, type);  \
  va_end(rest)

int fcntl(int fd, int command, ...) {
  LAST_ARGUMENT(void*, command);
  SPOIL(fcntl, "", 0, -1, REAL(fcntl)(fd, command, last));
}
int open(const char* path, int flags, ...) {
  LAST_ARGUMENT(mode_t, flags);
  SPOIL(open, suffix(flags), 0, -1, bucket_open(path, flags, last));
}
// What a fortified build calls when it gives no mode.
int __open64_2(const char* path, int flags) {
  SPOIL(open, suffix(flags), 0, -1, bucket_open(path, flags, 0));
}
int close(int fd) { SPOIL(close, kind(fd), 0, -1, bucket_finish(fd, 1)); }
int fsync(int fd) { SPOIL(fsync, kind(fd), 0, -1, bucket_finish(fd, 0)); }
off_t lseek(int fd, off_t at, int from) { SPOIL(lseek, "", 0, -1, REAL(lseek)(fd, at, from)); }
DIR* opendir(const char* path) { SPOIL(opendir, "", 0, NULL, REAL(opendir)(path)); }
struct dirent* readdir(DIR* folder) {
  SPOIL(readdir, "", 0, NULL, REAL(readdir)(folder));
}

ssize_t readlink(const char* path, char* into, size_t size) {
  SPOIL(readlink, "", 0, -1, REAL(readlink)(path, into, size));
}
ssize_t read(int fd, void* into, size_t size) {
  SPOIL(read, "", size, -1, REAL(read)(fd, into, size));
}
ssize_t write(int fd, const void* bytes, size_t size) {
  SPOIL(write, "", size, -1, REAL(write)(fd, bytes, SHORT(size)));
}
ssize_t pread(int fd, void* into, size_t size, off_t at) {
  SPOIL(pread, kind(fd), size, -1, REAL(pread)(fd, into, SHORT(size), at));
}
ssize_t pwrite(int fd, const void* bytes, size_t size, off_t at) {
  SPOIL(pwrite, kind(fd), size, -1, bucket_pwrite(fd, bytes, SHORT(size), at));
}
ssize_t preadv2(int fd, const struct iovec* into, int count, off_t at, int flags) {
  SPOIL(preadv2, "", 0, -1, REAL(preadv2)(fd, into, count, at, flags));
}
void* mmap(void* at, size_t size, int access, int flags, int fd, off_t offset) {
  SPOIL(mmap, fd < 0 ? "_memory" : "", size, MAP_FAILED,
        REAL(mmap)(at, size, access, flags, fd, offset));
}
int mincore(void* at, size_t size, unsigned char* into) {
  SPOIL(mincore, "", 0, -1,
        rule.answer ? (*into = (unsigned char)rule.answer, 0) : REAL(mincore)(at, size, into));
}
int fstatfs(int fd, struct statfs* into) {
  SPOIL(fstatfs, "", 0, -1,
        rule.answer ? (into->f_type = rule.answer, 0) : REAL(fstatfs)(fd, into));
}
int statfs(const char* path, struct statfs* into) {
  SPOIL(statfs, "", 0, -1,
        rule.answer ? (into->f_type = rule.answer, 0) : REAL(statfs)(path, into));
}
