/* Puts calls on their streams through a non-blocking NCCL communicator. It is one call from Python, so
   Ctrl-C cannot leave a group open. */

#define _GNU_SOURCE
#include <sched.h>
#include <stddef.h>
#include <stdint.h>

#include "backend.h"
#include "extension.h"
#include "nccl_api.h"
#include "nccl_batch.h"
#include "pool.h"

#define POLL_SECONDS 1e-3 /* a launch that takes longer is connecting to a peer, and Python waits for it */
#define NCCL(name) ((__typeof__(&name))nccl->name)

static int failed(int result) { return result != ncclSuccess && result != ncclInProgress; }

static int call(const cb_nccl_functions *nccl, const cb_nccl_step *it, ncclRedOp_t op) {
    void *src = it->src, *dst = it->dst, *comm = *it->comm, *stream = it->stream.handle;
    if (!comm) return ncclInvalidUsage;
    switch (it->kind) {
        case ALL_REDUCE: return NCCL(ncclAllReduce)(src, dst, it->count, it->dtype, op, comm, stream);
        case REDUCE: return NCCL(ncclReduce)(src, dst, it->count, it->dtype, op, it->rank, comm, stream);
        case BROADCAST: return NCCL(ncclBroadcast)(src, dst, it->count, it->dtype, it->rank, comm, stream);
        case ALL_GATHER: return NCCL(ncclAllGather)(src, dst, it->count, it->dtype, comm, stream);
        case REDUCE_SCATTER: return NCCL(ncclReduceScatter)(src, dst, it->count, it->dtype, op, comm, stream);
        case SEND: return NCCL(ncclSend)(src, it->count, it->dtype, it->rank, comm, stream);
        case RECEIVE: return NCCL(ncclRecv)(dst, it->count, it->dtype, it->rank, comm, stream);
    }
    return ncclInternalError;
}

static int call_scaled(const cb_nccl_functions *nccl, const cb_nccl_step *it) {
    ncclRedOp_t op;
    void *comm = *it->comm;
    if (!comm) return ncclInvalidUsage;
    void *scale = it->scale ? it->scale : (void *)it->factor;
    int result = NCCL(ncclRedOpCreatePreMulSum)(&op, scale, it->dtype,
                                                it->scale ? ncclScalarDevice : ncclScalarHostImmediate, comm);
    if (failed(result)) return result;
    result = call(nccl, it, op);
    if (*it->comm) NCCL(ncclRedOpDestroy)(op, comm);
    return result;
}

static int call_in_context(const cb_nccl_functions *nccl, const cb_nccl_step *it, const void *current) {
    int mode, foreign = it->stream.context != current;
    if (foreign && cb_enter((uintptr_t)it->stream.context, &mode)) return ncclUnhandledCudaError;
    int result = it->scaled ? call_scaled(nccl, it) : call(nccl, it, it->op);
    if (foreign) cb_leave(mode);
    return result;
}

static int call_all(const cb_nccl_functions *nccl, const cb_nccl_batch *batch) {
    const cb_nccl_step *steps = batch->steps;
    /* A scaled op must be destroyed before the launch, after which the communicator is busy. */
    if (batch->count == 1 && !steps->scaled) return call(nccl, steps, steps->op);
    int result = NCCL(ncclGroupStart)();
    if (failed(result)) return result;
    for (uint64_t i = 0; i < batch->count && !failed(result); i++)
        result = call_in_context(nccl, &steps[i], steps->stream.context);
    int ended = NCCL(ncclGroupEnd)();
    return failed(result) ? result : ended;
}

/* Whatever the calls returned, since older versions report success for one that is in progress. */
static int settle(const cb_nccl_functions *nccl, const cb_nccl_batch *batch) {
    double start = 0;
    for (uint64_t i = 0; i < batch->count; i++) {
        if (i && batch->steps[i].comm == batch->steps[i - 1].comm) continue;
        ncclResult_t state;
        void *comm;
        while (1) {
            if (!(comm = *batch->steps[i].comm)) return ncclInvalidUsage;
            int result = NCCL(ncclCommGetAsyncError)(comm, &state);
            if (result) return result;
            if (state != ncclInProgress) break;
            *batch->threaded = 1;
            if (!start) start = cb_now();
            if (cb_now() - start > POLL_SECONDS) break;
            sched_yield();
        }
        int size; /* see Handle.reap */
        if (state || (state = NCCL(ncclCommCount)(comm, &size))) return state;
    }
    return ncclSuccess;
}

/* NCCL starts a thread for each launch, which the caller must wait for. That thread inherits the caller's
   affinity, and is done in half the time on the caller's core, since no idle one has to be woken. */
static int stay_on_this_core(cpu_set_t *allowed) {
    int core = sched_getcpu();
    if (core < 0 || core >= CPU_SETSIZE || sched_getaffinity(0, sizeof *allowed, allowed)) return 0;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    return !sched_setaffinity(0, sizeof only, &only);
}

static __thread int left_in_progress;

/* If that launch was aborted, 2.18 would give its error to this thread's next call, on any communicator. */
static void forget_last_launch(const cb_nccl_functions *nccl) {
    if (NCCL(ncclGroupStart)() == ncclSuccess) NCCL(ncclGroupEnd)();
}

int cb_nccl_issue(const char *packed) {
    const cb_nccl_batch *batch = (const cb_nccl_batch *)packed;
    uintptr_t context = (uintptr_t)batch->steps->stream.context; /* a host device has none */
    int mode;
    if (context && cb_enter(context, &mode)) return ncclUnhandledCudaError;
    cpu_set_t allowed;
    int staying = *batch->threaded && stay_on_this_core(&allowed);
    if (left_in_progress) forget_last_launch(batch->functions);
    int result = call_all(batch->functions, batch);
    *batch->threaded = result == ncclInProgress;
    if (!failed(result)) result = settle(batch->functions, batch);
    left_in_progress = result != ncclSuccess;
    if (staying) sched_setaffinity(0, sizeof allowed, &allowed);
    if (context) cb_leave(mode);
    return result;
}

int cb_nccl_is_sound(const cb_nccl_functions *nccl, void *const *comm) {
    ncclResult_t state;
    return *comm && !NCCL(ncclCommGetAsyncError)(*comm, &state) && !state;
}
