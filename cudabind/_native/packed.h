/* The arguments of the packed calls. _backends/protocol.py has the same layouts, for Python. */

#include <stdint.h>

typedef struct {
    void *context, *handle;
} cb_key;

typedef struct {
    cb_key stream, event;
} cb_pair;

typedef struct {
    cb_key stream;
    uintptr_t dst, src, nbytes;
} cb_copy_call;

/* The kernel's arguments follow. */
typedef struct {
    cb_key stream;
    void *function;
    uint32_t grid[3], block[3], shared_bytes, nbytes;
} cb_launch_call;

enum { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, SEND, RECEIVE }; /* a step's kind */

/* These two are packed by comm/nccl_handle.py. */
typedef struct {
    cb_key stream;
    void *volatile *comm; /* holds NULL once the communicator is about to be freed */
    void *src, *dst, *scale;
    uint64_t count;
    int32_t kind, dtype, op, rank;
} cb_nccl_step;

typedef struct {
    const void *functions;
    int32_t *threaded; /* whether NCCL made the last launch from a thread of its own */
    uint64_t count;
    cb_nccl_step steps[];
} cb_nccl_batch;
