/* What the extension offers to Python. cffi reads this file too, so it has no directives.
   Handles and addresses are integers, which cffi converts fastest. */

/* driver.c. Each call leaves the caller's context as it was, and returns a CUresult. */

typedef struct {
    const char *name;
    int version;
    void **address;
} cb_symbol;

/* The driver functions that Python must resolve first. The last entry has no name. */
const cb_symbol *cb_symbols(void);

/* For calls made from Python: also relaxes the thread's capture mode, saving the old one. */
int cb_enter(uintptr_t context, int *saved_mode);
void cb_leave(int saved_mode);

/* The hottest calls take one struct of packed.h, since cffi passes one argument at half the cost of two. */
int cb_record(const char *packed);
int cb_wait(const char *packed);
int cb_query_stream(const char *packed);
int cb_query_event(const char *packed);
int cb_copy(const char *packed);
int cb_launch(const char *packed);
/* CUDA_ERROR_STREAM_CAPTURE_IMPLICIT if work on the stream would join or break a capture. */
int cb_capturing(const char *packed);

int cb_fill(uintptr_t context, uintptr_t stream, uintptr_t dst, const char *pattern, size_t width,
            size_t count);
int cb_replay(uintptr_t context, uintptr_t stream, uintptr_t graph);

/* One slice of a wait: poll for at most `seconds`, and at least once. */
int cb_poll_stream(uintptr_t context, uintptr_t stream, double seconds, int spin);
int cb_poll_event(uintptr_t context, uintptr_t event, double seconds, int spin);

/* nccl.c */

/* Of one loaded copy of NCCL. Python looks each up by its field's name. */
typedef struct {
    void *ncclGroupStart, *ncclGroupEnd, *ncclCommGetAsyncError, *ncclCommCount;
    void *ncclRedOpCreatePreMulSum, *ncclRedOpDestroy;
    void *ncclAllReduce, *ncclReduce, *ncclBroadcast, *ncclAllGather, *ncclReduceScatter, *ncclSend, *ncclRecv;
} cb_nccl_functions;

/* Makes a cb_nccl_batch's calls as one group, and polls for a moment. Returns an ncclResult_t, which is
   ncclInProgress if the calls are not on their streams yet. */
int cb_nccl_issue(const char *packed);

/* nccl_shortcut.c. `tables` is the function type_code, and a dict of each op's code. Appends to the list `out`
   plain_step(rank, kind, src, dst, op, root, stream), where `rank` is Transport.plain. That returns the two
   blocks, the stream's resource and the packed batch, or None if the call is not plain. */
void cb_nccl_shortcut(uintptr_t out, uintptr_t tables);

/* exit.c */

/* Takes the addresses of MPI_Finalized and MPI_Finalize. */
void cb_finalize_mpi_at_exit(uintptr_t finalized, uintptr_t finalize);
/* The process is to end with its own status, but without the clean-up of the C libraries loaded so far. */
void cb_skip_destructors_at_exit(void);

/* gather.c */

/* An array that holds a field's rows from `first_row` on. All its bytes are in [low, high). */
typedef struct {
    int64_t first_row, stride;
    const char *start, *low, *high;
    int mapped;
    int64_t width, step; /* of a row's elements, if they do not lie end to end. Otherwise 0. */
} cb_part;

typedef struct {
    const cb_part *parts;
    int part_count;
    int64_t row_bytes;
} cb_field;

enum { CB_GATHERED = -1, CB_OVERLAP = -2, CB_UNREADABLE = -3 };

/* out[i] = field[rows[i]] for every field, on at most `threads` threads. Nothing is written if it
   returns CB_OVERLAP, or the position of a row outside [0, src_rows). With `cold`, mapped rows are
   asked of the disk first. CB_UNREADABLE: a mapped file could not give one of the rows. */
int64_t cb_gather(const cb_field *fields, char *const *outs, int field_count, int64_t src_rows,
                  const int64_t *rows, int64_t count, int threads, int mapped, int cold);

/* move.c. Copies between pageable and pinned memory, on at most `threads` threads. */

/* From this size on, pinned memory is filled sooner by writing past the cache. */
enum { CB_UNCACHED_UPLOAD = 32768 };

void cb_stage(uintptr_t pinned, const char *pageable, size_t nbytes, int threads, int uncached);
void cb_unstage(char *pageable, uintptr_t pinned, size_t nbytes, int threads, int uncached);

/* dlpack.c. Python objects are passed as their id. */

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} cb_tensor;

/* Appends to the list `out` a capsule that keeps `owner` alive. Returns 0, or -1 when memory ran out. */
int cb_export(uintptr_t out, uintptr_t owner, int versioned, uint64_t flags, uintptr_t data,
              int device_type, int device_id, int type_code, int bits, int ndim, const int64_t *shape);

/* The tensor in a capsule, valid while the capsule lives. NULL if it holds none of a version we know. */
const cb_tensor *cb_import(uintptr_t capsule, uint64_t *flags);

/* objects.c. Appends the types Resource and Exporter to the list `out`. */
void cb_types(uintptr_t out);

/* shortcuts.c. Takes a dict of classes by name, and a function that gives a Python method's shortcut its
   docstring. Returns NULL, or the name of what it could not find. */
const char *cb_install_shortcuts(uintptr_t classes, uintptr_t document);
/* While this is set, the shortcuts of streams and events decline, so that core's observers see every call. */
extern int cb_observed;
