/* The argument of cb_nccl_issue. _engine/nccl.pxi packs it. */

#include <stdint.h>

typedef struct {
    void *context, *handle;
} cb_key;

enum { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, SEND, RECEIVE }; /* a step's kind */

typedef struct {
    cb_key stream;
    void *src, *dst, *scale;
    void *volatile *comm; /* holds NULL once the communicator is about to be freed */
    uint64_t count;
    char factor[8]; /* the scale itself, if `scale` is NULL */
    int32_t kind, dtype, op, rank, scaled;
} cb_nccl_step;

typedef struct {
    const void *functions;
    int32_t *threaded; /* whether NCCL made the last launch from a thread of its own */
    uint64_t count;
    cb_nccl_step steps[];
} cb_nccl_batch;
