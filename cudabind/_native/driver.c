/* Hot stream calls and sliced waits, through function pointers that Python fills in. */

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#include "driver_api.h"
#include "backend.h"
#include "extension.h"
#include "pool.h"

#define CONSTANT(name, value) name = value,
enum { CB_CONSTANTS(CONSTANT) };

#define POINTER(name, version, parameters) static CUresult(*name) parameters;
CB_FUNCTIONS(POINTER)

#define SYMBOL(name, version, parameters) {#name, version, (void **)&name},
static const cb_symbol symbols[] = {CB_FUNCTIONS(SYMBOL){NULL, 0, NULL}};

const cb_symbol *cb_symbols(void) { return symbols; }

/* In a forked child the driver lets some calls through, onto queues that it shares with the parent. */
static CUresult refuse(void) { return CUDA_ERROR_NOT_INITIALIZED; }

static void disconnect(void) {
    for (const cb_symbol *symbol = symbols; symbol->name; symbol++) *symbol->address = (void *)refuse;
}

__attribute__((constructor)) static void survive_forks(void) { pthread_atfork(NULL, NULL, disconnect); }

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

/* Only the default streams have no context of their own. */
#define RETURN_ON_STREAM(context, stream, call)                 \
    if ((stream) > CU_STREAM_PER_THREAD && !(call)) return 0; \
    RETURN_IN_CONTEXT(context, call)

static int record(uintptr_t context, uintptr_t stream, uintptr_t event) {
    RETURN_ON_STREAM(context, stream, cuEventRecord((CUevent)event, (CUstream)stream));
}

static int wait_for(uintptr_t context, uintptr_t stream, uintptr_t event) {
    RETURN_ON_STREAM(context, stream, cuStreamWaitEvent((CUstream)stream, (CUevent)event, 0));
}

static int copy(uintptr_t context, uintptr_t stream, uintptr_t dst, uintptr_t src, size_t nbytes) {
    RETURN_IN_CONTEXT(context, cuMemcpyAsync(dst, src, nbytes, (CUstream)stream));
}

/* The driver prepares a whole batch before it starts any of it, so the link would wait for a long one. */
#define FIRST_BATCH 32

static CUresult copy_batch(CUstream stream, CUdeviceptr *dsts, size_t count, int at_once) {
    CUdeviceptr *srcs = dsts + count;
    size_t *sizes = (size_t *)(srcs + count), first = 0;
    CUmemcpyAttributes in_order = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    CUresult result = 0;
    for (size_t i = 0, some = 1; i < count && !result; i += some) {
        if (at_once) {
            some = i + FIRST_BATCH < count - i ? i + FIRST_BATCH : count - i;
            result = cuMemcpyBatchAsync(dsts + i, srcs + i, sizes + i, some, &in_order, &first, 1, stream);
        } else {
            result = cuMemcpyAsync(dsts[i], srcs[i], sizes[i], stream);
        }
    }
    return result;
}

int cb_copy_batch(uintptr_t context, uintptr_t stream, int64_t *table, size_t count, int at_once) {
    RETURN_IN_CONTEXT(context, copy_batch((CUstream)stream, (CUdeviceptr *)table, count, at_once));
}

static CUresult set_memory(CUstream stream, CUdeviceptr dst, const char *pattern, size_t width, size_t count) {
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

static int fill(uintptr_t context, uintptr_t stream, uintptr_t dst, const char *pattern, size_t width,
                size_t count) {
    RETURN_IN_CONTEXT(context, set_memory((CUstream)stream, dst, pattern, width, count));
}

static CUresult launch_on(CUstream stream, const cb_launch *it) {
    size_t nbytes = it->nbytes;
    void *packed[] = {(void *)CU_LAUNCH_PARAM_BUFFER_POINTER, (void *)it->arguments,
                      (void *)CU_LAUNCH_PARAM_BUFFER_SIZE, &nbytes, NULL};
    void *pointers[it->offsets + 1];
    for (uint32_t i = 0, offset; i < it->offsets; i++) {
        memcpy(&offset, it->arguments + i * sizeof offset, sizeof offset);
        pointers[i] = (void *)(it->arguments + offset);
    }
    void **each = it->offsets ? pointers : NULL, **extra = nbytes && !each ? packed : NULL;
    if (!it->cooperative && !it->cluster[0])
        return cuLaunchKernel((CUfunction)it->function, it->grid[0], it->grid[1], it->grid[2], it->block[0],
                              it->block[1], it->block[2], it->shared_bytes, stream, each, extra);
    CUlaunchAttribute attributes[] = {
        {CU_LAUNCH_ATTRIBUTE_COOPERATIVE, {.cooperative = it->cooperative}},
        {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, {.clusterDim = {it->cluster[0], it->cluster[1], it->cluster[2]}}},
    };
    CUlaunchConfig config = {it->grid[0], it->grid[1], it->grid[2], it->block[0], it->block[1], it->block[2],
                             it->shared_bytes, stream, attributes, it->cluster[0] ? 2 : 1};
    return cuLaunchKernelEx(&config, (CUfunction)it->function, each, extra);
}

static int launch(uintptr_t context, uintptr_t stream, const cb_launch *it) {
    RETURN_IN_CONTEXT(context, launch_on((CUstream)stream, it));
}

static int capture_status(CUstream stream) {
    CUstreamCaptureStatus status;
    CUresult result = cuStreamIsCapturing(stream, &status);
    return result ? (int)result : status ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : 0;
}

static int capturing(uintptr_t context, uintptr_t stream) {
    RETURN_ON_STREAM(context, stream, capture_status((CUstream)stream));
}

static int gpu_of(uintptr_t address) {
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    int type = 0, gpu = CB_NO_GPU;
    CUresult result = cuPointerGetAttributes(2, wanted, (void *[]){&type, &gpu}, address);
    return result || type != CU_MEMORYTYPE_DEVICE ? CB_NO_GPU : gpu;
}

static int replay(uintptr_t context, uintptr_t stream, uintptr_t graph) {
    RETURN_IN_CONTEXT(context, cuGraphLaunch((CUgraphExec)graph, (CUstream)stream));
}

/* Queries take a driver lock that other threads' launches need, so spinning leaves gaps. They grow with
   the wait, so that they do not show in a short one. */
#define LONGEST_GAP_SECONDS 2e-6
#define GAP_FRACTION 0.02
#define YIELD_SECONDS 1e-3 /* after which a thread that needs this core gets it */
#define CONFINED_SECONDS 5e-6 /* the same for a thread that has only one core, as others then may */
static const struct timespec NAP = {0, 50000};

static CUresult query(CUstream stream, CUevent event) {
    return event ? cuEventQuery(event) : cuStreamQuery(stream);
}

static int is_confined(void) {
    cpu_set_t allowed;
    return !sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) == 1;
}

static CUresult poll(CUstream stream, CUevent event, double seconds, int spin) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = query(stream, event);
    if (result == CUDA_ERROR_NOT_READY && seconds > 0) {
        double start = cb_now(), time, patience = 0;
        while (result == CUDA_ERROR_NOT_READY && (time = cb_now()) - start < seconds) {
            if (spin) {
                double gap = (time - start) * GAP_FRACTION;
                while (cb_now() - time < (gap < LONGEST_GAP_SECONDS ? gap : LONGEST_GAP_SECONDS)) {}
                if (!patience && time - start > CONFINED_SECONDS)
                    patience = is_confined() ? CONFINED_SECONDS : YIELD_SECONDS;
                if (patience && time - start > patience) sched_yield();
            } else {
                nanosleep(&NAP, NULL);
            }
            result = query(stream, event);
        }
    }
    cuThreadExchangeStreamCaptureMode(&mode);
    return result;
}

static int poll_stream(uintptr_t context, uintptr_t stream, double seconds, int spin) {
    RETURN_IN_CONTEXT(context, poll((CUstream)stream, NULL, seconds, spin));
}

static int poll_event(uintptr_t context, uintptr_t event, double seconds, int spin) {
    if (seconds <= 0) { /* an event knows its context */
        CUresult code = poll(NULL, (CUevent)event, 0, 0);
        if (!code || code == CUDA_ERROR_NOT_READY) return code;
    }
    RETURN_IN_CONTEXT(context, poll(NULL, (CUevent)event, seconds, spin));
}

const cb_backend *cb_driver_table(void) {
    static const cb_backend table = {
        .record = record, .wait = wait_for, .poll_stream = poll_stream, .poll_event = poll_event,
        .capturing = capturing, .copy = copy, .fill = fill, .launch = launch, .replay = replay,
        .gpu_of = gpu_of, .enter = cb_enter, .leave = cb_leave,
    };
    return &table;
}
