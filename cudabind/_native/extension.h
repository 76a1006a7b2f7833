/* What the extension offers to Python. cffi reads this file too, so it has no directives.
   Handles and addresses are integers, which cffi converts fastest. */

/* driver.c. Each call makes `context` current for its duration and returns a CUresult. */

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

int cb_record(uintptr_t context, uintptr_t stream, uintptr_t event);
int cb_wait(uintptr_t context, uintptr_t stream, uintptr_t event);
int cb_copy(uintptr_t context, uintptr_t stream, uintptr_t dst, uintptr_t src, size_t nbytes);
int cb_fill(uintptr_t context, uintptr_t stream, uintptr_t dst, const char *pattern, size_t width,
            size_t count);
int cb_launch(uintptr_t context, uintptr_t stream, uintptr_t function, unsigned grid_x,
              unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
              unsigned block_z, unsigned shared_bytes, const char *arguments, size_t nbytes);
int cb_replay(uintptr_t context, uintptr_t stream, uintptr_t graph);

/* One slice of a wait: poll for at most `seconds`, and at least once. */
int cb_poll_stream(uintptr_t context, uintptr_t stream, double seconds);
int cb_poll_event(uintptr_t context, uintptr_t event, double seconds, int spin);

/* gather.c */

typedef struct {
    char *dst;
    const char *src;
    int64_t src_stride;
    int64_t row_bytes;
} cb_field;

enum { CB_GATHERED = -1, CB_OVERLAP = -2 };

/* dst[i] = src[rows[i]] in every field, on at most `threads` threads. Nothing is written if it
   returns CB_OVERLAP, or the position of a row outside [0, src_rows). */
int64_t cb_gather(const cb_field *fields, int field_count, int64_t src_rows, const int64_t *rows,
                  int64_t count, int threads);

/* dlpack.c */

/* Appends to the Python list `out` a capsule that keeps the Python object `owner` alive.
   Returns 0, or -1 when memory ran out. */
int cb_export(uintptr_t out, uintptr_t owner, int versioned, uintptr_t data, int device_type,
              int device_id, int type_code, int bits, int ndim, const int64_t *shape);
