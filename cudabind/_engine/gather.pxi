# Checks rows, and gathers a few of host arrays, without giving up the GIL, which may take longer to get back.

cdef enum:
    MOST_SHORT_ROWS = 256
    MOST_SHORT_BYTES = 16 << 10

ctypedef int64_t (*Gather)(uintptr_t, uintptr_t, int, int64_t, int64_t*, int64_t, int, int, int) noexcept
cdef Gather gather = <Gather>address_in(ffi.addressof(lib, "cb_gather"))
cdef int64_t GATHERED = lib.CB_GATHERED
cdef object INT64 = np.dtype(np.int64)


@cython.final
cdef class ShortGather:
    """Takes the arguments of `cb_gather`. `otherwise(rows)` serves longer calls, and raises for bad ones."""

    cdef object otherwise, pointers
    cdef uintptr_t fields, outs
    cdef int field_count
    cdef int64_t length, most

    def __init__(self, otherwise, fields, outs, length, room, row_bytes):
        self.otherwise, self.pointers, self.field_count = otherwise, (fields, outs), len(outs)
        self.fields, self.outs, self.length = address_in(fields), address_in(outs), length
        self.most = min(room, MOST_SHORT_ROWS, MOST_SHORT_BYTES // max(row_bytes, 1))

    def __call__(self, rows):
        cdef int64_t[MOST_SHORT_ROWS] copy  # which no other thread can change after it is checked
        cdef Py_buffer view
        cdef int64_t count
        if type(rows) is ndarray and rows.dtype is INT64:
            PyObject_GetBuffer(rows, &view, PyBUF_STRIDES)
            count = view.shape[0] if view.ndim == 1 and view.strides[0] == 8 else -1
            if 0 <= count <= self.most:
                memcpy(copy, view.buf, 8 * count)
            PyBuffer_Release(&view)
            if 0 <= count <= self.most and GATHERED == gather(
                self.fields, self.outs, self.field_count, self.length, copy, count, 1, False, False
            ):
                return None
        return self.otherwise(rows)


def find_bad_row(array, uint64_t length, bint distinct):
    """The position of a row that is out of range or, if they must be `distinct`, comes again. Or else -1.

    The array is contiguous int64.
    """
    cdef uint64_t* rows = <uint64_t*><uintptr_t>bounds_of(array)[0]
    cdef Py_ssize_t count = len(array), at, found = -1
    cdef uint64_t* seen = <uint64_t*>calloc(length // 64 + 1 if distinct else 1, 8)
    cdef uint64_t bit
    if seen == NULL:
        raise MemoryError
    for at in range(count):
        bit = <uint64_t>1 << rows[at] % 64
        if rows[at] >= length or (distinct and seen[rows[at] // 64] & bit):
            found = at
            break
        if distinct:
            seen[rows[at] // 64] |= bit
    free(seen)
    return found
