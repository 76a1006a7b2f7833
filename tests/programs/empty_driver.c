/* A libcuda that describes three GPUs, of which the first two are peers. Any other call does nothing, and
   returns $OTHER_CODE. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, MOST_SHARED = 97, POOLS = 115 };

static int init(unsigned flags) { return atoi(getenv("INIT_CODE")); }
static int version(int *out) { return *out = atoi(getenv("DRIVER_VERSION")), 0; }
static int count(int *out) { return *out = 3, 0; }
static int get(int *out, int index) { return *out = index, 0; }
static int name(char *out, int size, int gpu) { return snprintf(out, size, "Card %c", 'A' + gpu), 0; }
static int memory(size_t *out, int gpu) { return *out = (size_t)(gpu + 1) << 34, 0; }
static int peers(int *out, int gpu, int peer) { return *out = gpu + peer == 1, 0; }
static int error_text(int code, const char **out) { return *out = "refused", 0; }
static int granularity(size_t *out) { return *out = 2 << 20, 0; }
static int one(int *out) { return *out = 1, 0; }
static int zero(int *out) { return *out = 0, 0; }
static int no_parameter(void) { return 1; }
static int functions(void **out) { return *out = out, 0; }
static int function_name(const char **out) { return *out = "kernel", 0; }
static int other(void) { return atoi(getenv("OTHER_CODE")); }

static int attribute(int *out, int which, int gpu) {
    if (which == MOST_SHARED) return *out = 99 << 10, 0;
    return *out = which == MAJOR ? 8 : which == MINOR ? 6 : which == MULTIPROCESSORS ? 84 : which == POOLS, 0;
}

int cuGetProcAddress_v2(const char *symbol, void **out, int since, unsigned long long flags, int *status) {
    const struct { const char *symbol; void *address; } known[] = {
        {"cuInit", init}, {"cuDriverGetVersion", version}, {"cuDeviceGetCount", count}, {"cuDeviceGet", get},
        {"cuDeviceGetName", name}, {"cuDeviceTotalMem", memory}, {"cuDeviceGetAttribute", attribute},
        {"cuDeviceCanAccessPeer", peers}, {"cuGetErrorName", error_text}, {"cuGetErrorString", error_text},
        {"cuModuleGetFunctionCount", one}, {"cuModuleEnumerateFunctions", functions}, {"cuFuncGetAttribute", zero},
        {"cuFuncGetName", function_name}, {"cuFuncGetParamInfo", no_parameter},
        {"cuMemGetAllocationGranularity", granularity}, {"cuGetProcAddress", cuGetProcAddress_v2},
    };
    *out = other;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (!strcmp(symbol, known[i].symbol)) *out = known[i].address;
    if (status) *status = 0;
    return 0;
}
