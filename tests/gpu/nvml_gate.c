/* Wraps nvml_stub.c in a pod, and shows the pod only the GPUs that its container has. */

#include "driver_client.h"
#include <dlfcn.h>

enum { INVALID_ARGUMENT = 2, LIBRARY_NOT_FOUND = 12, START_ERROR = 128 };

static uint64_t visible; /* One bit for each of the node's GPUs. */

static void *behind(const char *name) { return dlsym(dlopen(NVML_STUB, RTLD_NOW), name); }

int nvmlInitWithFlags(unsigned flags) {
    if (!visible) {
        connect_to_driver();
        struct answer answer = ask(stderr, "visible", "");
        close(driver);
        if (answer.status == START_ERROR) _exit(START_ERROR);
        if (answer.status) return LIBRARY_NOT_FOUND;
        visible = answer.first;
    }
    return ((int (*)(unsigned))behind(__func__))(flags);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = __builtin_popcountll(visible);
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) {
    for (unsigned on_node = 0; on_node < 64; on_node++)
        if (visible >> on_node & 1 && index-- == 0)
            return ((int (*)(unsigned, uintptr_t *))behind(__func__))(on_node, handle);
    return INVALID_ARGUMENT;
}
