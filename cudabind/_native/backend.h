/* The table of C functions through which the engine calls a back end. cffi reads this file too, so it has
   no directives. Each returns a CUresult, or -1 with a Python exception, and is called without the GIL. */

enum { CB_NOT_READY = 600, CB_CAPTURING = 906, CB_NO_GPU = -1 };

typedef struct {
    uintptr_t function;
    uint32_t grid[3], block[3], shared_bytes;
    uint32_t cluster[3]; /* or zeros */
    int cooperative;
    size_t nbytes;
    const char *arguments; /* as a C struct */
    /* Unless 0, the driver is to lay them out, and they begin with the offset of each as a uint32_t. */
    uint32_t offsets;
    void *twin;            /* if the function is 0: a Python tuple of the program and the arguments */
} cb_launch;

typedef struct {
    int (*record)(uintptr_t context, uintptr_t stream, uintptr_t event);
    int (*wait)(uintptr_t context, uintptr_t stream, uintptr_t event);
    /* One slice of a wait: poll for at most `seconds`, and at least once. */
    int (*poll_stream)(uintptr_t context, uintptr_t stream, double seconds, int spin);
    int (*poll_event)(uintptr_t context, uintptr_t event, double seconds, int spin);
    /* CB_CAPTURING if work on the stream would join or break a capture. */
    int (*capturing)(uintptr_t context, uintptr_t stream);
    /* At least one side is device memory. */
    int (*copy)(uintptr_t context, uintptr_t stream, uintptr_t dst, uintptr_t src, size_t nbytes);
    /* The pattern has 1, 2, or a multiple of 4 bytes. */
    int (*fill)(uintptr_t context, uintptr_t stream, uintptr_t dst, const char *pattern, size_t width,
                size_t count);
    int (*launch)(uintptr_t context, uintptr_t stream, const cb_launch *launch);
    int (*replay)(uintptr_t context, uintptr_t stream, uintptr_t graph);
    /* The number of the GPU whose memory this is, or CB_NO_GPU. */
    int (*gpu_of)(uintptr_t address);
    /* Make the context current, and relax the thread's capture mode, saving the old one. */
    int (*enter)(uintptr_t context, int *saved_mode);
    void (*leave)(int saved_mode);
} cb_backend;
