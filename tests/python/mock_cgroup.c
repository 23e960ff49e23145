/* Preloaded, this has a process find its control group in files of the current folder, and say
 * when it starts a thread. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int open64(const char *path, int flags, int mode) {
    int (*real)(const char *, int, int) = dlsym(RTLD_NEXT, "open64");
    int mocked = !strcmp(path, "/proc/self/cgroup") || !strcmp(path, "/proc/self/mountinfo");
    return real(mocked ? strrchr(path, '/') + 1 : path, flags, mode);
}

int pthread_create(void *thread, void *attributes, void *start, void *argument) {
    int (*real)(void *, void *, void *, void *) = dlsym(RTLD_NEXT, "pthread_create");
    fputs("a thread starts\n", stderr);
    return real(thread, attributes, start, argument);
}
