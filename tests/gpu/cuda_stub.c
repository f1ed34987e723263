/* A stand-in for libcuda.so.1. The process that STAND_IN_ENGINE_PID names acts as an engine. */
#include "driver_client.h"

#include <dlfcn.h>
#include <endian.h>
#include <string.h>

static struct answer call(const char *verb, uint64_t number) {
    char argument[24];
    snprintf(argument, sizeof argument, "%llu", (unsigned long long)number);
    return ask(stderr, verb, argument);
}

int cuGetErrorName(int code, const char **name) {
    switch (code) {
    case 1: *name = "CUDA_ERROR_INVALID_VALUE"; return 0;
    case 2: *name = "CUDA_ERROR_OUT_OF_MEMORY"; return 0;
    case 3: *name = "CUDA_ERROR_NOT_INITIALIZED"; return 0;
    case 46: *name = "CUDA_ERROR_DEVICE_UNAVAILABLE"; return 0;
    case 100: *name = "CUDA_ERROR_NO_DEVICE"; return 0;
    case 201: *name = "CUDA_ERROR_INVALID_CONTEXT"; return 0;
    case 600: *name = "CUDA_ERROR_NOT_READY"; return 0;
    case 700: *name = "CUDA_ERROR_ILLEGAL_ADDRESS"; return 0;
    case 710: *name = "CUDA_ERROR_ASSERT"; return 0;
    case 719: *name = "CUDA_ERROR_LAUNCH_FAILED"; return 0;
    case 800: *name = "CUDA_ERROR_NOT_PERMITTED"; return 0;
    case 802: *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0;
    case 805: *name = "CUDA_ERROR_MPS_CONNECTION_FAILED"; return 0;
    case 807: *name = "CUDA_ERROR_MPS_SERVER_NOT_READY"; return 0;
    case 810: *name = "CUDA_ERROR_MPS_CLIENT_TERMINATED"; return 0;
    default: *name = NULL; return 1;
    }
}

__attribute__((constructor)) static void load(void) {
    connect_to_driver();
    if (call("wants_hami", 0).first)
        dlopen(DRIVER_FOLDER "/vgpu/libvgpu.so", RTLD_NOW);
    const char *engine_pid = getenv("STAND_IN_ENGINE_PID"), *name;
    if (!engine_pid || atoi(engine_pid) != getpid())
        return;
    int code = call("start_engine", 0).status;
    if (code) {
        cuGetErrorName(code, &name);
        fprintf(stderr, "The engine failed with %s (%d)\n", name, code);
        _exit(1);
    }
}

static int fetch_int(int *value, const char *verb, int number) {
    struct answer answer = call(verb, number);
    *value = answer.first;
    return answer.status;
}

int cuInit(unsigned flags) { return call("init", flags).status; }

int cuDeviceGet(int *device, int ordinal) { return fetch_int(device, "device", ordinal); }

int cuDeviceGetCount(int *count) { return fetch_int(count, "device_count", 0); }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    return fetch_int(value, "attribute", attribute);
}

static int fetch_uuid(char *octets, int of_instance) {
    struct answer answer = call("uuid", of_instance);
    uint64_t halves[] = {htobe64(answer.first), htobe64(answer.second)};
    memcpy(octets, halves, sizeof halves);
    return answer.status;
}

int cuDeviceGetUuid(char *octets, int device) { return fetch_uuid(octets, 0); }

int cuDeviceGetUuid_v2(char *octets, int device) { return fetch_uuid(octets, 1); }

int cuDeviceTotalMem_v2(size_t *total, int device) {
    struct answer answer = call("total_memory", 0);
    *total = answer.first;
    return answer.status;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &driver;
    return call("create_context", 0).status;
}

int cuCtxSetCurrent(void *context) { return context == &driver ? 0 : 201; }

int cuDevicePrimaryCtxRelease_v2(int device) { return call("destroy_context", 0).status; }

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    struct answer answer = call("memory_info", 0);
    *free_bytes = answer.first;
    *total_bytes = answer.second;
    return answer.status;
}

int cuMemAlloc_v2(uint64_t *address, size_t bytes) {
    struct answer answer = call("allocate", bytes);
    *address = answer.first;
    return answer.status;
}

int cuMemFree_v2(uint64_t address) { return call("free", address).status; }

/* Each kernel's name, and the size in bytes of each of its parameters. */
static const char *const kernels[][2] = {
    {"mix", "8444"}, {"sweep", "88"}, {"write_to", "8"}, {"trap_if", "4"}, {"fail_assert_if", "4"},
    {"compute", "84"}, {"tensor", "84"}, {"stream", "84884"},
};

int cuModuleLoadData(char **module, const char *ptx) { return (*module = strdup(ptx)) ? 0 : 2; }

int cuModuleGetFunction(uintptr_t *function, const char *module, const char *name) {
    char entry[64];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    for (*function = 0; *function < sizeof kernels / sizeof *kernels; ++*function)
        if (!strcmp(kernels[*function][0], name) && strstr(module, entry))
            return 0;
    return 500;
}

int cuLaunchKernel(uintptr_t function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void *stream, void **parameters, void **extra) {
    unsigned long long values[5] = {0};
    for (const char *size = kernels[function][1]; *size; size++) {
        size_t index = size - kernels[function][1];
        memcpy(&values[index], parameters[index], *size - '0');
    }
    char words[160];
    snprintf(words, sizeof words, "%d %u %llu %llu %llu %llu %llu", (int)function, blocks * threads,
             values[0], values[1], values[2], values[3], values[4]);
    return ask(stderr, "launch", words).status;
}

int cuStreamQuery(void *stream) {
    struct answer answer = call("busy_us", 0);
    return answer.status ? answer.status : answer.first ? 600 : 0;
}

int cuCtxSynchronize(void) {
    struct answer answer;
    while (!(answer = call("busy_us", 0)).status && answer.first)
        usleep(answer.first < 50000 ? answer.first : 50000);
    return answer.status;
}

int cuMemsetD32_v2(uint64_t address, unsigned value, size_t count) {
    return call("set_word", address).status;
}

static int copy(uint64_t device_address, size_t bytes) {
    char words[48];
    snprintf(words, sizeof words, "%llu %zu", (unsigned long long)device_address, bytes);
    return ask(stderr, "copy", words).status;
}

int cuMemcpyDtoH_v2(int *word, uint64_t address, size_t bytes) {
    if (bytes > sizeof *word)
        return copy(address, bytes);
    struct answer answer = call("get_word", address);
    *word = answer.first;
    return answer.status;
}

int cuMemAllocHost_v2(void **address, size_t bytes) { return (*address = malloc(bytes)) ? 0 : 2; }

int cuMemcpyHtoD_v2(uint64_t target, const void *source, size_t bytes) { return copy(target, bytes); }

int cuMemcpyDtoD_v2(uint64_t target, uint64_t source, size_t bytes) { return copy(target, bytes); }
