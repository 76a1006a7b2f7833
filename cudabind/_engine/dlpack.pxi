# DLPack 1.3's structs and codes.

cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_CUDA_PINNED = 3
    DL_CUDA_MANAGED = 13
    DL_READ_ONLY = 1
    DL_COMPLEX = 5


cdef struct DLTensor:
    void* data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct DLLegacy:
    DLTensor tensor
    void* owner
    void (*deleter)(DLLegacy*) noexcept nogil


cdef struct DLVersioned:
    uint32_t major, minor
    void* owner
    void (*deleter)(DLVersioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor


# A type's `__dlpack_c_exchange_api__`. Its functions return -1 with a Python exception.
cdef struct DLExchange:
    uint32_t major, minor
    DLExchange* older
    void* allocate
    int (*from_python)(void*, DLVersioned**) noexcept
    void* to_python
    int (*borrow_from_python)(void*, DLTensor*) noexcept  # which may be NULL
    int (*current_stream)(int, int32_t, void**) except -1


cdef const char* LEGACY_CAPSULE = "dltensor"
cdef const char* VERSIONED_CAPSULE = "dltensor_versioned"
cdef const char* EXCHANGE_CAPSULE = "dlpack_exchange_api"

cdef list recent_layouts = [None] * 251  # by a hash, since programs pass the same few shapes again and again


@cython.cdivision(True)
cdef Layout layout_in(const DLTensor* tensor):
    cdef uint64_t key = tensor.code << 8 | tensor.bits
    cdef Py_ssize_t size = 1, axis
    cdef bint contiguous = True
    for axis in range(tensor.ndim - 1, -1, -1):
        if tensor.strides != NULL and tensor.shape[axis] != 1 and tensor.strides[axis] != size:
            contiguous = False
        size, key = size * tensor.shape[axis], key * 31 + tensor.shape[axis]
    cdef Layout layout = recent_layouts[key % 251]
    if contiguous and layout is not None and describes(layout, tensor):
        return layout
    if (name := values.DLPACK_NAMES.get((tensor.code, tensor.bits))) is None or tensor.lanes != 1:
        raise TypeError(
            f"no dtype matches DLPack's type code {tensor.code} with {tensor.bits} bits "
            f"and {tensor.lanes} lane(s)"
        )
    cdef Element element = element_of(name)
    cdef tuple shape = tuple([tensor.shape[axis] for axis in range(tensor.ndim)])
    if contiguous:
        recent_layouts[key % 251] = layout = new_layout(shape, size, element)
        return layout
    strides = [tensor.strides[axis] * element.itemsize for axis in range(tensor.ndim)]
    return strided_layout(shape, strides, element)


cdef inline bint describes(Layout layout, const DLTensor* tensor) except -1:
    cdef Py_ssize_t axis
    if layout.element.dlpack_code != tensor.code or 8 * layout.element.itemsize != tensor.bits:
        return False
    if tensor.lanes != 1 or len(layout.shape) != tensor.ndim:
        return False
    for axis in range(tensor.ndim):
        if <int64_t>layout.shape[axis] != tensor.shape[axis]:
            return False
    return True
