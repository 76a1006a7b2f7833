/* Hot stream calls and sliced waits, through function pointers that Python fills in. */

#include <stdint.h>
#include <string.h>
#include <time.h>

#include "driver_api.h"
#include "extension.h"

#define CONSTANT(name, value) name = value,
enum { CB_CONSTANTS(CONSTANT) };

#define POINTER(name, version, parameters) static CUresult(*name) parameters;
CB_FUNCTIONS(POINTER)

#define SYMBOL(name, version, parameters) {#name, version, (void **)&name},
static const cb_symbol symbols[] = {CB_FUNCTIONS(SYMBOL){NULL, 0, NULL}};

const cb_symbol *cb_symbols(void) { return symbols; }

/* Returns the result of `call`, made in `context`. The caller's context is left as it was. */
#define RETURN_IN_CONTEXT(context, call)                                  \
    CUcontext current = NULL;                                             \
    cuCtxGetCurrent(&current);                                            \
    int foreign = current != (CUcontext)(context);                        \
    CUresult result = foreign ? cuCtxPushCurrent((CUcontext)(context)) : 0; \
    if (result) return result;                                            \
    result = (call);                                                      \
    if (foreign) cuCtxPopCurrent(&current);                               \
    return result

/* In relaxed mode, allocating and polling cannot break a capture on this or another thread. */
int cb_enter(uintptr_t context, int *saved_mode) {
    CUresult result = cuCtxPushCurrent((CUcontext)context);
    if (result) return result;
    *saved_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(saved_mode);
    return 0;
}

void cb_leave(int saved_mode) {
    CUcontext popped;
    cuThreadExchangeStreamCaptureMode(&saved_mode);
    cuCtxPopCurrent(&popped);
}

int cb_record(uintptr_t context, uintptr_t stream, uintptr_t event) {
    RETURN_IN_CONTEXT(context, cuEventRecord((CUevent)event, (CUstream)stream));
}

int cb_wait(uintptr_t context, uintptr_t stream, uintptr_t event) {
    RETURN_IN_CONTEXT(context, cuStreamWaitEvent((CUstream)stream, (CUevent)event, 0));
}

int cb_copy(uintptr_t context, uintptr_t stream, uintptr_t dst, uintptr_t src, size_t nbytes) {
    RETURN_IN_CONTEXT(context, cuMemcpyAsync(dst, src, nbytes, (CUstream)stream));
}

static CUresult fill(CUstream stream, CUdeviceptr dst, const char *pattern, size_t width,
                     size_t count) {
    uint16_t half;
    uint32_t word;
    if (width == 1) return cuMemsetD8Async(dst, pattern[0], count, stream);
    if (width == 2) {
        memcpy(&half, pattern, 2);
        return cuMemsetD16Async(dst, half, count, stream);
    }
    /* The driver sets 32 bits at most, so a wider pattern is set as columns of words. */
    CUresult result = 0;
    for (size_t offset = 0; offset < width && !result; offset += 4) {
        memcpy(&word, pattern + offset, 4);
        result = width == 4 ? cuMemsetD32Async(dst, word, count, stream)
                            : cuMemsetD2D32Async(dst + offset, width, word, 1, count, stream);
    }
    return result;
}

int cb_fill(uintptr_t context, uintptr_t stream, uintptr_t dst, const char *pattern, size_t width,
            size_t count) {
    RETURN_IN_CONTEXT(context, fill((CUstream)stream, dst, pattern, width, count));
}

int cb_launch(uintptr_t context, uintptr_t stream, uintptr_t function, unsigned grid_x,
              unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
              unsigned block_z, unsigned shared_bytes, const char *arguments, size_t nbytes) {
    void *packed[] = {(void *)CU_LAUNCH_PARAM_BUFFER_POINTER, (void *)arguments,
                      (void *)CU_LAUNCH_PARAM_BUFFER_SIZE, &nbytes, NULL};
    RETURN_IN_CONTEXT(context, cuLaunchKernel((CUfunction)function, grid_x, grid_y, grid_z, block_x,
                                              block_y, block_z, shared_bytes, (CUstream)stream,
                                              NULL, nbytes ? packed : NULL));
}

int cb_replay(uintptr_t context, uintptr_t stream, uintptr_t graph) {
    RETURN_IN_CONTEXT(context, cuGraphLaunch((CUgraphExec)graph, (CUstream)stream));
}

/* Spinning gives short waits their latency; after SPIN_SECONDS a nap no longer shows. */
#define SPIN_SECONDS 2e-3
/* Queries take a driver lock that other threads' launches need, so spinning leaves gaps. */
#define GAP_SECONDS 1e-6
static const struct timespec NAP = {0, 50000};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static CUresult query(CUstream stream, CUevent event) {
    return event ? cuEventQuery(event) : cuStreamQuery(stream);
}

static CUresult poll(CUstream stream, CUevent event, double seconds, int spin) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = query(stream, event);
    if (result == CUDA_ERROR_NOT_READY && seconds > 0) {
        double start = now(), time;
        while (result == CUDA_ERROR_NOT_READY && (time = now()) - start < seconds) {
            if (spin && time - start < SPIN_SECONDS) {
                while (now() - time < GAP_SECONDS) {}
            } else {
                nanosleep(&NAP, NULL);
            }
            result = query(stream, event);
        }
    }
    cuThreadExchangeStreamCaptureMode(&mode);
    return result;
}

int cb_poll_stream(uintptr_t context, uintptr_t stream, double seconds) {
    RETURN_IN_CONTEXT(context, poll((CUstream)stream, NULL, seconds, 1));
}

int cb_poll_event(uintptr_t context, uintptr_t event, double seconds, int spin) {
    RETURN_IN_CONTEXT(context, poll(NULL, (CUevent)event, seconds, spin));
}
