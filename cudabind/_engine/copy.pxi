# Copies and fills. The policy takes the copies that need more than one call of the back end.

cdef size_t SMALL_UPLOAD = 256 << 10  # up to which one thread fills the slot
cdef size_t UNCACHED_UPLOAD = lib.CB_UNCACHED_UPLOAD
cdef tuple TO_HOST = ("copy to host", "copy"), TO_DEVICE = ("copy to device", "copy"), COPY = ("copy", "copy")
cdef tuple FILL = ("fill", "copy")

ctypedef void (*Stage)(uintptr_t, const char*, size_t, int, int) noexcept nogil
cdef Stage stage = <Stage>address_in(ffi.addressof(lib, "cb_stage"))


cdef struct Copy:
    uintptr_t dst, src
    size_t nbytes


cdef struct Fill:
    uintptr_t dst
    const char* pattern
    size_t width, count


cpdef as_side(Stream stream, array, bint writing, timeout):
    """A buffer that the stream can address, or else pageable memory as a NumPy array."""
    if type(array) is Buffer:
        return array if (<Buffer>array).open().addressable or (<Buffer>array).pinned else array.numpy()
    if type(array) is ndarray:
        return array
    if (buffer := take_gpu_array(stream, array, "copy", not writing)) is not None:
        return buffer
    if writing:
        return host_view(array)
    if frameworks.laziness(array) in ("negated", "conjugated"):  # which is read at once
        start, end = frameworks.storage_bounds(array)
        wait_for_writes(stream, start, end, timeout)
    elif isinstance(array, (list, tuple)):  # whose arrays are copied at once
        await_items(stream, array, timeout)
    return host_values(array)


cdef await_items(Stream stream, items, timeout):
    for item in items:
        if type(item) is int or type(item) is float:  # and so the others are numbers too
            return
        if isinstance(item, (list, tuple)):
            await_items(stream, item, timeout)
        elif isinstance(item, ndarray):
            await_array(stream, item, timeout)
        elif frameworks.is_tensor(item) and not is_on_gpu(item):
            start, end = frameworks.storage_bounds(item)
            wait_for_writes(stream, start, end, timeout)


cdef in_device_memory(Stream stream, array, side):
    """On a host device, another framework's CPU array stands for the GPU array that it would otherwise be."""
    if stream.state.owner.is_gpu or isinstance(array, (Buffer, ndarray)) or not has_dlpack(array):
        return side
    return take_host_array(stream.state.owner, side if frameworks.laziness(array) else array)


cdef inline bint are_in_reach(Buffer dst, Buffer src) except -1:
    return (dst.pinned or dst.open().addressable) and (src.pinned or src.open().addressable)


cdef tuple as_sides(Stream stream, dst, src, timeout):
    target, source = as_side(stream, dst, True, timeout), as_side(stream, src, False, timeout)
    if type(target) is not Buffer and type(source) is not Buffer:
        target, source = in_device_memory(stream, dst, target), in_device_memory(stream, src, source)
        if type(target) is not Buffer and type(source) is not Buffer:
            raise TypeError("a copy needs a Buffer in device or pinned memory, or a GPU array, on one side")
    return target, source


cdef copy_sides(Stream stream, dst, src, timeout):
    """One is a buffer."""
    if type(dst) is Buffer and type(src) is Buffer:
        require_writable(<Buffer>dst)
        copy_buffers(stream, <Buffer>dst, <Buffer>src)
        return
    admit_pair(stream, dst, src)
    admit_pageable(stream, dst, src, timeout)
    if type(dst) is not Buffer:
        policy.download(stream, dst, src, timeout)
    elif not upload_at_once(stream, <Buffer>dst, src):
        policy.upload(stream, dst, src, timeout)


cdef int admit_pair(Stream stream, dst, src) except -1:
    """Of the sides of a copy."""
    cdef Buffer buffer = dst if type(dst) is Buffer else src
    other = src if buffer is dst else dst
    admit_sides(stream, dst, src)
    if type(other) is Buffer:
        require_alike(buffer.layout, (<Buffer>other).layout)
        if overlap(buffer, <Buffer>other):
            raise ValueError("the source and the destination of a copy overlap")
    elif other.dtype is not buffer.layout.element.dtype or other.size != buffer.layout.size:
        require_alike(buffer.layout, new_layout(other.shape, other.size, any_element(other.dtype)))
    return 0


cpdef int admit_sides(Stream stream, dst, src) except -1:
    """What any kind of copy asks of each side by itself."""
    if type(dst) is Buffer:
        require_writable(<Buffer>dst)
        require_distinct(<Buffer>dst)
    elif not dst.flags.writeable:
        raise ValueError("the destination array is read-only")
    elif not dst.flags.c_contiguous:
        require_apart(dst.shape, dst.strides, dst.itemsize, "the destination array")
    for side in (dst, src):
        if type(side) is Buffer and (<Buffer>side).home.is_gpu != stream.state.owner.is_gpu:
            raise ValueError(f"device mismatch: {stream} cannot copy with {side}")
    return 0


cpdef admit_pageable(Stream stream, dst, src, timeout):
    """One side is a NumPy array. If that is the source, this waits for the work that writes it."""
    if timeout is not None:
        waits.seconds_allowed(timeout)
    if stream.is_capturing():
        raise CaptureError("a copy to or from pageable memory cannot be captured in a graph")
    refuse_in_sequence("a copy of a host array", ": give a pinned buffer, or one from `device.register`")
    if type(src) is not Buffer:
        await_array(stream, src, timeout)
    if observed:
        observers.check_ahead("copy", stream.state, dst, src)


cpdef await_array(Stream stream, array, timeout):
    cdef uintptr_t start, end
    start, end = bounds_of(array)
    wait_for_writes(stream, start, end, timeout)


def take_rows(Stream stream not None, rows, timeout):
    """As `take_source`. A repeat on a host device reads a CPU tensor anew, as it would a GPU's."""
    side = take_source(stream, rows, timeout)
    is_repeated = stream.state.capture is not None or sequence_of_thread() is not None
    return in_device_memory(stream, rows, side) if is_repeated else side


def take_source(Stream stream not None, array, timeout):
    """A buffer, or else a NumPy array that no pending work writes."""
    side = as_side(stream, array, False, timeout)
    if type(side) is not Buffer:
        await_array(stream, side, timeout)
    return side


cdef tuple take_pairs(Stream stream, pairs, timeout):
    """The destinations, the sources, and a row for each pair: its sides' spans, and where each side lies."""
    cdef list dsts = [], srcs = []
    cdef Py_ssize_t at = 0
    try:
        for pair in pairs:
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise TypeError(f"copy_many takes pairs of (dst, src), not {pair!r:.200}")
            target, source = as_sides(stream, pair[0], pair[1], timeout)
            admit_pair(stream, target, source)
            dsts.append(target)
            srcs.append(source)
            at += 1
    except (BufferError, TypeError, ValueError) as error:
        error.add_note(f"That is pair {at} of copy_many.")
        raise
    table = np.empty((at, 2, 3), np.int64)
    cdef int64_t* entry = <int64_t*><uintptr_t>table.ctypes.data
    for at in range(len(dsts)):
        describe_side(stream.state.owner, dsts[at], entry + 6 * at)
        describe_side(stream.state.owner, srcs[at], entry + 6 * at + 3)
    return dsts, srcs, table


cpdef enum Place:  # of a side that lies in one piece
    ELSEWHERE, ON_DEVICE, PINNED, PAGEABLE


cdef int describe_side(DeviceState home, side, int64_t* out) except -1:
    cdef Buffer buffer
    cdef uintptr_t start, end
    if type(side) is not Buffer:
        start, end = bounds_of(side)
        out[0], out[1] = start, end
        out[2] = PAGEABLE if side.flags.c_contiguous and side.dtype.isnative else ELSEWHERE
        return 0
    buffer = <Buffer>side
    out[0], out[1] = buffer.address + buffer.layout.low, buffer.address + buffer.layout.high
    if buffer.layout.gaps is not None or not buffer.open().addressable:
        out[2] = ELSEWHERE
    else:
        out[2] = PINNED if buffer.pinned else ON_DEVICE if buffer.home is home else ELSEWHERE
    return 0


cdef (uintptr_t, uintptr_t) bounds_of(array) except *:
    cdef Py_buffer view
    cdef uintptr_t start, end
    try:  # which is several times quicker
        PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)
    except (BufferError, ValueError):
        start, end = byte_bounds(array)
    else:
        start, end = <uintptr_t>view.buf, <uintptr_t>view.buf + view.len
        PyBuffer_Release(&view)
    return start, end


cdef Element any_element(dtype):
    """Only for comparing: a buffer may be unable to hold it."""
    cdef Element element = Element.__new__(Element)
    element.dtype = values.native(dtype)
    return element


cdef bint upload_at_once(Stream stream, Buffer dst, array) except -1:
    """A small array that needs no converting, if the ring has room for it without a wait."""
    cdef size_t nbytes = dst.layout.nbytes
    cdef Py_buffer view
    if nbytes > SMALL_UPLOAD or array.dtype is not dst.layout.element.dtype:
        return False
    try:
        PyObject_GetBuffer(array, &view, PyBUF_SIMPLE)
    except (BufferError, ValueError):  # it is not contiguous
        return False
    try:
        slot = stream.state.ring.take_shared(nbytes)
        if slot is None:
            return False
        stage(slot.address, <char*>view.buf, nbytes, 1, nbytes >= UNCACHED_UPLOAD)
    finally:
        PyBuffer_Release(&view)
    slot.layout = dst.layout if dst.layout.gaps is None else checked_layout(dst.shape, dst.layout.element)
    copy_buffers(stream, dst, slot)
    return True


cdef int issue_copy(StreamState state, void* arguments) except -1:
    cdef Copy* copy = <Copy*>arguments
    return state.owner.copy(state.handle, copy.dst, copy.src, copy.nbytes)


cpdef int copy_buffers(Stream stream, Buffer dst, Buffer src) except -1:
    cdef DeviceState home = stream.state.owner
    cdef Copy copy = Copy(dst.address, src.address, dst.layout.nbytes)
    require_alike(dst.layout, src.layout)
    if dst.home.is_gpu != home.is_gpu or src.home.is_gpu != home.is_gpu:
        raise ValueError(f"device mismatch: {stream} cannot copy {src} to {dst}")
    if overlap(dst, src):
        raise ValueError("the source and the destination of a copy overlap")
    if not copy.nbytes:
        return touch(stream, (src,), (dst,))
    if dst.layout.gaps is not None or src.layout.gaps is not None:
        require_distinct(dst)
        policy.copy_strided(stream, dst, src)
        return 0
    if (dst.pinned and src.pinned) or not (
        (dst.pinned or dst.home is home) and (src.pinned or src.home is home)
    ):
        as_one_operation(stream, policy.copy_indirectly, stream, dst, src)
        return 0
    label = TO_HOST if dst.pinned else TO_DEVICE if src.pinned else COPY
    return enqueue(stream, issue_copy, &copy, (src, dst), 1, label)


cdef int issue_fill(StreamState state, void* arguments) except -1:
    cdef Fill* it = <Fill*>arguments
    cdef const cb_backend* table = state.owner.table
    cdef uintptr_t context = state.owner.context, stream = state.handle
    with nogil:
        code = table.fill(context, stream, it.dst, it.pattern, it.width, it.count)
    return check(code, "cuMemsetAsync")


cdef int fill(Stream stream, Buffer dst, value) except -1:
    cdef char[8] packed
    cdef Fill it = Fill(dst.address, &packed[0], dst.layout.element.itemsize, 0)
    cdef bytes converted
    if dst.layout.gaps is not None:
        require_writable(dst)
        policy.fill_strided(stream, dst, value)
        return 0
    if not pack_fill(dst.layout.element, value, packed):
        converted = values.as_element(value, dst.layout.element.dtype)
        it.pattern, it.width = converted, len(converted)
    # The driver is quickest with the shortest pattern whose repetition gives the value.
    while not it.width % 2 and not memcmp(it.pattern, it.pattern + it.width // 2, it.width // 2):
        it.width //= 2
    it.count = dst.layout.nbytes // it.width
    return enqueue(stream, <Issue>issue_fill if it.count else NULL, &it, (dst,), 0, FILL)


cdef bint pack_fill(Element element, value, char* out) except -1:
    """Whether it is one of Python's numbers that fits as it is. NumPy converts or refuses any other."""
    if element.itemsize <= 8 and type(value) is int and not value:
        memset(out, 0, 8)
        return element.itemsize in (1, 2, 4, 8)
    is_real = element.format in b"efd"
    if element.format in b"\0?" or not (type(value) is int or (is_real and type(value) is float)):
        return False
    try:
        return not pack_scalar(element, value, out)
    except OverflowError:
        return False
