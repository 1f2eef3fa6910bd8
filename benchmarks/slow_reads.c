/* Preloaded, this makes every pread wait `read_delay` microseconds, as network storage would. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

int read_delay, delayed_reads;

ssize_t pread64(int file, void *into, size_t size, off64_t offset) {
    static ssize_t (*real)(int, void *, size_t, off64_t);
    if (!real) real = dlsym(RTLD_NEXT, "pread64");
    if (read_delay) {
        __atomic_add_fetch(&delayed_reads, 1, __ATOMIC_RELAXED);
        usleep(read_delay);
    }
    return real(file, into, size, offset);
}
