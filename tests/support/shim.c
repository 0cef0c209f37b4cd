/* Preloaded into a process under test. It shifts the wall clock, stops the process at a chosen call, and can
   list the calls that make files durable. The test steers it through the file that SHIM names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct controls {
    long long clock_offset;
    int countdown, stopped_pid;
    char trap[240];
};

static struct controls *shared;
static int trace = -1;

#define NEXT(name) ({ static __typeof__(&name) next; next ? next : (next = dlsym(RTLD_NEXT, #name)); })

__attribute__((constructor)) static void attach(void) {
    int file = getenv("SHIM") ? syscall(SYS_openat, AT_FDCWD, getenv("SHIM"), O_RDWR) : -1;
    if (file < 0) return;
    shared = mmap(0, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (getenv("SHIM_TRACE")) trace = syscall(SYS_openat, AT_FDCWD, getenv("SHIM_TRACE"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
}

static void reach(const char *call, const char *path, const char *other) {
    char line[9000];
    if (!shared || (trace < 0 && shared->countdown <= 0)) return;
    int length = snprintf(line, sizeof line - 1, "%s\t%s\t%s", call, path, other);
    if (shared->countdown > 0 && !fnmatch(shared->trap, line, 0) && !__sync_sub_and_fetch(&shared->countdown, 1)) {
        shared->stopped_pid = getpid();
        raise(SIGSTOP);
    }
    line[length] = '\n';
    if (trace >= 0 && call[0] != 'o' && write(trace, line, length + 1) < 0) abort();
}

static void reach_descriptor(const char *call, int descriptor) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0) reach(call, path, "");
}

int rename(const char *from, const char *to) {
    reach("rename", to, from);
    int result = NEXT(rename)(from, to);
    reach("renamed", to, from);
    return result;
}

int unlink(const char *path) { reach("unlink", path, ""); return NEXT(unlink)(path); }
int fsync(int file) { reach_descriptor("sync", file); return NEXT(fsync)(file); }
int fdatasync(int file) { reach_descriptor("sync", file); return NEXT(fdatasync)(file); }

int open64(const char *path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    int mode = va_arg(more, int);
    va_end(more);
    reach("open", path, "");
    return NEXT(open64)(path, flags, mode);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = NEXT(clock_gettime)(clock, now);
    if (shared && clock == CLOCK_REALTIME) now->tv_sec += shared->clock_offset;
    return result;
}

time_t time(time_t *copy) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return copy ? (*copy = now.tv_sec) : now.tv_sec;
}
