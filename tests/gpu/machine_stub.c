/* What machine.py adds to the stand-in's libraries, so that a pod needs no variable for them. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef HOST_STATE
/* The driver answers in its caller's PID namespace. */
__attribute__((constructor)) static void choose_state(void) {
    struct stat own;
    int on_host = !stat("/proc/self/ns/pid", &own) && own.st_ino == HOST_NAMESPACE;
    setenv("NVML_STUB_STATE", on_host ? HOST_STATE : NODE_STATE, 1);
}
#else
/* llama.cpp's CUDA builds and vLLM's kernels are linked against these functions. */
#define UNSUPPORTED(name) __attribute__((weak)) int name(void) { return 801; }
UNSUPPORTED(cuGetErrorString)
UNSUPPORTED(cuMemAddressFree)
UNSUPPORTED(cuMemAddressReserve)
UNSUPPORTED(cuMemCreate)
UNSUPPORTED(cuMemGetAllocationGranularity)
UNSUPPORTED(cuMemMap)
UNSUPPORTED(cuMemRelease)
UNSUPPORTED(cuMemSetAccess)
UNSUPPORTED(cuMemUnmap)
UNSUPPORTED(cuCtxGetCurrent)
UNSUPPORTED(cuGetProcAddress_v2)
UNSUPPORTED(cuPointerGetAttribute)
UNSUPPORTED(cuTensorMapEncodeTiled)

/* The stand-in computes nothing. So the real server holds a GPU, but serves from one CPU core. */
__attribute__((constructor(101))) static void serve_from_the_cpu(int count, char **words) {
    if (strcmp(program_invocation_short_name, "llama-server") || getenv("STAND_IN_CUDA_FAILS"))
        return;
    for (int index = 1; index < count; index++)
        if (!strcmp(words[index], "CUDA0"))
            words[index] = "none";
    setenv("LLAMA_ARG_THREADS", "1", 1);
    if (count > 1 && strcmp(words[1], "--version")) {
        char pid[16];
        snprintf(pid, sizeof pid, "%d", getpid());
        setenv("STAND_IN_ENGINE_PID", pid, 1);
    }
}
#endif
