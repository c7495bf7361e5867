/* The entry points of Android's linker and of libvndksupport, with the folder VENDOR as the sphal namespace. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct dlextinfo {
    uint64_t flags;
    void *reserved_addr;
    size_t reserved_size;
    int relro_fd, library_fd;
    int64_t library_fd_offset;
    void *library_namespace;
};
static char sphal;

void *android_load_sphal_library(const char *name, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", VENDOR, name);
    return dlopen(name[0] == '/' ? name : path, flags);
}

void *__loader_android_get_exported_namespace(const char *name) { return strcmp(name, "sphal") ? NULL : &sphal; }

void *android_dlopen_ext(const char *name, int flags, const struct dlextinfo *info) {
    return info->flags == 0x200 && info->library_namespace == &sphal ? android_load_sphal_library(name, flags) : NULL;
}

/* What a driver needs from a vendor's folder is found only once the path has been changed. */
void __loader_android_update_LD_LIBRARY_PATH(const char *path) {
    if (getenv("ON_VENDOR_PATH")) dlopen(getenv("ON_VENDOR_PATH"), RTLD_NOW);
    printf("path %s\n", path), fflush(stdout);
}
