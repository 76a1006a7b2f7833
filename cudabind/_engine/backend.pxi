# A back end's table of C functions. A GPU's is in _native/driver.c. A host device's calls its Python methods.

cdef extern from "backend.h" nogil:
    enum:
        CB_NOT_READY, CB_CAPTURING, CB_NO_GPU

    ctypedef struct cb_launch:
        uintptr_t function
        uint32_t grid[3]
        uint32_t block[3]
        uint32_t shared_bytes
        uint32_t cluster[3]
        int cooperative
        size_t nbytes
        const char* arguments
        uint32_t offsets
        void* twin

    ctypedef struct cb_backend:
        int (*record)(uintptr_t, uintptr_t, uintptr_t) except -1 nogil
        int (*wait)(uintptr_t, uintptr_t, uintptr_t) except -1 nogil
        int (*poll_stream)(uintptr_t, uintptr_t, double, int) except -1 nogil
        int (*poll_event)(uintptr_t, uintptr_t, double, int) except -1 nogil
        int (*capturing)(uintptr_t, uintptr_t) except -1 nogil
        int (*copy)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, size_t) except -1 nogil
        int (*fill)(uintptr_t, uintptr_t, uintptr_t, const char*, size_t, size_t) except -1 nogil
        int (*launch)(uintptr_t, uintptr_t, const cb_launch*) except -1 nogil
        int (*replay)(uintptr_t, uintptr_t, uintptr_t) except -1 nogil
        int (*gpu_of)(uintptr_t) noexcept nogil
        int (*enter)(uintptr_t, int*) noexcept nogil
        void (*leave)(int) noexcept nogil


# Here a context is the back end itself.

cdef int host_record(uintptr_t host, uintptr_t stream, uintptr_t event) except -1 with gil:
    (<object><void*>host).record(stream, event)
    return 0


cdef int host_wait(uintptr_t host, uintptr_t stream, uintptr_t event) except -1 with gil:
    (<object><void*>host).wait(stream, event)
    return 0


cdef int host_poll_stream(uintptr_t host, uintptr_t stream, double seconds, int spin) except -1 with gil:
    return 0 if (<object><void*>host).poll_stream(stream, seconds) else CB_NOT_READY


cdef int host_poll_event(uintptr_t host, uintptr_t event, double seconds, int spin) except -1 with gil:
    return 0 if (<object><void*>host).poll_event(event, seconds, bool(spin)) else CB_NOT_READY


cdef int host_capturing(uintptr_t host, uintptr_t stream) except -1 with gil:
    return CB_CAPTURING if (<object><void*>host).is_capturing(stream) else 0


cdef int host_copy(
    uintptr_t host, uintptr_t stream, uintptr_t dst, uintptr_t src, size_t nbytes
) except -1 with gil:
    (<object><void*>host).copy(stream, dst, src, nbytes)
    return 0


cdef int host_fill(
    uintptr_t host, uintptr_t stream, uintptr_t dst, const char* pattern, size_t width, size_t count
) except -1 with gil:
    (<object><void*>host).fill(stream, dst, pattern[:width], count)
    return 0


cdef int host_launch(uintptr_t host, uintptr_t stream, const cb_launch* launch) except -1 with gil:
    (<object><void*>host).launch(stream, *<object>launch.twin)
    return 0


cdef int host_replay(uintptr_t host, uintptr_t stream, uintptr_t body) except -1 with gil:
    (<object><void*>host).replay(stream, <object><void*>body)
    return 0


# The other entries are only for arrays on a GPU.
cdef cb_backend HOST
HOST.record, HOST.wait, HOST.capturing = host_record, host_wait, host_capturing
HOST.poll_stream, HOST.poll_event = host_poll_stream, host_poll_event
HOST.copy, HOST.fill, HOST.launch, HOST.replay = host_copy, host_fill, host_launch, host_replay


cdef inline int check(int code, str function) except -1:
    if code:
        driver.fail(function, code)
    return 0


cdef inline bint is_ready(int code, str function) except -1:
    if code != CB_NOT_READY:
        return not check(code, function)
    if faults:  # this GPU may be sound, but waiting for one that will never get there
        driver.raise_if_faulted()
    return False


cdef uintptr_t address_in(pointer) except? 0:
    return int(ffi.cast("uintptr_t", pointer))
