/* What the extension offers to Python. cffi reads this file too, after backend.h, so it has no directives.
   Handles and addresses are integers, which cffi converts fastest. */

/* driver.c. Each call leaves the caller's context as it was, and returns a CUresult. */

typedef struct {
    const char *name;
    int version;
    void **address;
} cb_symbol;

/* The driver functions that Python must resolve first. The last entry has no name. */
const cb_symbol *cb_symbols(void);

const cb_backend *cb_driver_table(void);

/* The table's `enter` and `leave`, for calls made from Python. */
int cb_enter(uintptr_t context, int *saved_mode);
void cb_leave(int saved_mode);

/* The table has all destinations, then all sources, and then all sizes. `at_once` needs CUDA 13. */
int cb_copy_batch(uintptr_t context, uintptr_t stream, int64_t *table, size_t count, int at_once);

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

/* Whether a communicator is idle and has no error. It asks nothing of the driver, and so never blocks. */
int cb_nccl_is_sound(const cb_nccl_functions *nccl, void *const *comm);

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
/* The table is as for cb_copy_batch, of host memory. */
void cb_move_many(const int64_t *table, int64_t count, int threads);

/* pages.c */

enum { CB_HUGE_PAGE = 2097152 };

/* Makes the system back these pages, and leaves their contents as they are. */
void cb_touch(uintptr_t address, size_t nbytes, int threads);

/* New memory in whole pages, huge ones where the system has them, which forked children share. Or else 0. */
uintptr_t cb_map_shared(size_t nbytes, int threads);
/* A descriptor, or -1 with errno. conda's Pythons lack os.memfd_create. */
int cb_memory_file(void);
/* A file, shared and writable. Or else 0. */
uintptr_t cb_map_file(int file, size_t nbytes);
void cb_unmap(uintptr_t address, size_t nbytes);

/* read.c */

typedef struct {
    int file;
    const char *mapping;          /* of the whole file, or NULL to read by system calls */
    int64_t unmap_from, unmap_to; /* a range of it that is no longer needed */
    int64_t count;
    const int64_t *table; /* all pieces' addresses, then their offsets, and then their sizes' running sum */
} cb_reading;

/* Returns an errno, which is EIO if the file is too short. */
int cb_read(const cb_reading *it, int64_t share, int threads);
