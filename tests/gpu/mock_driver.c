/* A stand-in for libcuda.so.1 that prints what NVIDIA's Python bindings pass to it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SAY(...) (printf(__VA_ARGS__), fflush(stdout), 0)

static int init(unsigned flags) { return 0; }
static int version(int *number) { return *number = 13000, 0; }
static int describe(int status, const char **text) { return *text = "mock error", 0; }
static int device(int *handle, int number) { return *handle = number, 0; }
static int attribute(int *value, int which, int handle) { return *value = which == 75 ? 8 : 6, 0; }
static int retain(long *context, int handle) { return *context = 1000 + handle, 0; }
static int push(long context) { return SAY("push %ld\n", context); }
static int pop(long *context) { return SAY("pop\n"); }
static int load(long *module, const char *ptx) { return *module = 5, SAY("load %.5s\n", strstr(ptx, "sm_")); }
static int find(long *kernel, long module, const char *name) {
    return *kernel = 6, SAY("find %s in %ld\n", name, module);
}

static int launch(long kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                  unsigned shared, long stream, long **parameters, long extra) {
    SAY("launch %ld: %ux%ux%u of %ux%ux%u, shared %u, stream %ld, size %ld, input %ld, extra %ld\n", kernel, gx,
        gy, gz, bx, by, bz, shared, stream, parameters[0][5], parameters[0][9], extra);
    return getenv("MOCK_STATUS") ? atoi(getenv("MOCK_STATUS")) : 0;
}

int cuGetProcAddress_v2(const char *name, void **address, int since, unsigned long flags, int *found) {
    static const struct { const char *name; void *address; } table[] = {
        {"cuInit", init}, {"cuDriverGetVersion", version}, {"cuGetErrorString", describe},
        {"cuDeviceGet", device}, {"cuDeviceGetAttribute", attribute}, {"cuDevicePrimaryCtxRetain", retain},
        {"cuCtxPushCurrent", push}, {"cuCtxPopCurrent", pop}, {"cuModuleLoadData", load},
        {"cuModuleGetFunction", find}, {"cuLaunchKernel", launch}, {"cuGetProcAddress", cuGetProcAddress_v2},
    };
    *address = NULL;
    for (size_t k = 0; k < sizeof table / sizeof *table; k++)
        if (!strcmp(name, table[k].name)) *address = table[k].address;
    return 0;
}
