# Views whose elements are not in C order, or have gaps between them.

cdef object MOST_OVERLAP_WORK = 10_000  # of NumPy's solver, which needs a few steps for slices of one array


def strided_view(Buffer buffer not None, uintptr_t address, tuple shape, strides, dtype=None):
    """Nothing checks the bounds."""
    cdef Element element = buffer.layout.element if dtype is None else element_of(dtype)
    return buffer.part(address, strided_layout(shape, strides, element))


def rows_of(Buffer buffer not None, Py_ssize_t count, rows):
    """Stands for some rows of a buffer, as an operand and for nothing else. Unknown `rows` are None."""
    cdef Layout layout = checked_layout((count, *buffer.layout.shape[1:]), buffer.layout.element)
    layout.gaps, layout.rows = buffer.layout.strides, Ellipsis if rows is None else rows
    layout.low, layout.high = buffer.layout.low, buffer.layout.high
    return buffer.part(buffer.address, layout)


def layout_in_use(Buffer buffer not None):
    return buffer.layout


cpdef tuple span_of(Buffer buffer):
    """The lowest address of its elements, and the one past the highest."""
    return buffer.address + buffer.layout.low, buffer.address + buffer.layout.high


cdef outline(Buffer buffer):
    """An array at the buffer's addresses, for NumPy to calculate with. It must never be read."""
    return array_at(buffer.address, buffer.layout.shape, buffer.layout.element.dtype, buffer.layout.gaps)


cdef Buffer outlined(Buffer buffer, array):
    """The view that an outline has become."""
    address = array.__array_interface__["data"][0] if array.size else buffer.address
    return buffer.part(address, strided_layout(array.shape, array.strides, buffer.layout.element))


cdef Buffer sliced(Buffer buffer, index):
    cdef list parts = []
    for part in index if type(index) is tuple else (index,):
        if isinstance(part, (bool, np.bool_, list, tuple, Buffer)) or getattr(part, "ndim", 0):
            raise TypeError(
                f"a view's index has integers, slices, None and ..., but no {type(part).__name__}: "
                "stream.copy_rows copies chosen rows"
            )
        parts.append(part if part is None or part is ... or type(part) is slice else PyNumber_Index(part))
    # With an ellipsis, NumPy gives a view even of one element, and so does not read it.
    return outlined(buffer, outline(buffer)[(*parts, *(() if ... in parts else (...,)))])


cpdef bint overlap(Buffer first, Buffer second) except -1:
    cdef Layout one = first.layout, other = second.layout
    cdef uintptr_t end = min(first.address + one.high, second.address + other.high)
    if max(first.address + one.low, second.address + other.low) >= end:
        return False
    if one.gaps is None and other.gaps is None:
        return True
    try:
        return np.shares_memory(outline(first), outline(second), max_work=MOST_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


cpdef int require_distinct(Buffer buffer) except -1:
    cdef Layout it = buffer.layout
    return 0 if it.gaps is None else require_apart(it.shape, it.gaps, it.element.itemsize, buffer)


cdef int require_apart(tuple shape, tuple strides, reach, what) except -1:
    """Of a destination's elements: otherwise the result would depend on the order of the writes."""
    for stride, extent in sorted(zip(map(abs, strides), shape)):
        if extent > 1 and stride < reach:
            raise ValueError(f"{what} cannot be written: its strides {strides} make elements share memory")
        reach += stride * (extent - 1)
    return 0


cdef address_of_element(Buffer buffer, Py_ssize_t number):
    """Counted in C order."""
    places = np.unravel_index(number, buffer.layout.shape)
    return buffer.address + sum([int(at) * stride for at, stride in zip(places, buffer.layout.strides)])


cdef bint lies_at(Buffer part, Buffer whole, Py_ssize_t first) except -1:
    """Whether `part` is the elements of `whole` from `first` on, as its ends and its second one tell."""
    if part.layout.gaps is None and whole.layout.gaps is None:
        return part.address == whole.address + first * whole.layout.element.itemsize
    numbers = {0, min(1, part.layout.size - 1), part.layout.size - 1}
    return all([address_of_element(part, at) == address_of_element(whole, first + at) for at in numbers])


cdef inline int require_contiguous(Buffer buffer, str role, str of) except -1:
    if buffer.layout.gaps is not None:
        raise ValueError(
            f"{of}{role} must be C-contiguous, but has shape {buffer.layout.shape} and strides "
            f"{buffer.layout.gaps}: stream.upload makes a contiguous copy, and stream.copy puts it back"
        )
    return 0
