# Checks a launch, and packs its arguments as a C struct.

cdef enum:
    MOST_ARGUMENT_BYTES = 32764  # CUDA's limit
    MOST_SHARED_BYTES = 48 << 10


@cython.final
@cython.no_gc
cdef class Argument:
    cdef Element element  # None for a pointer that takes any buffer
    cdef bint pointer
    cdef Py_ssize_t place  # of a pointer, among the operands
    cdef size_t offset
    cdef str role, c_type


cdef class Launchable:
    """What a launch needs of a kernel. A subclass has `load(device)`, which adds to `_functions`."""

    cdef readonly object _program
    cdef readonly dict _functions
    cdef tuple arguments, label
    cdef size_t nbytes
    cdef Py_ssize_t pointers, read  # how many it has, and how many of those it only reads

    def __init__(self, program):
        cdef Argument it
        arguments, end = [], 0
        pointers = [each.const for each in program.parameters if each.pointer]
        self.pointers, self.read = len(pointers), sum(pointers)
        places = {True: itertools.count(), False: itertools.count(self.read)}
        for parameter in program.parameters:
            it = Argument.__new__(Argument)
            it.element = None if parameter.dtype is None else element_of(parameter.dtype)
            it.pointer, it.c_type = parameter.pointer, parameter.c_type
            it.place = next(places[parameter.const]) if it.pointer else -1
            it.role = f"{program.name}'s argument {parameter.name}"
            width = sizeof(uintptr_t) if it.pointer else it.element.itemsize
            it.offset = end + -end % width
            end = it.offset + width
            arguments.append(it)
        if end > MOST_ARGUMENT_BYTES:
            raise ValueError(f"{program.name}'s parameters take {end} bytes, more than CUDA's limit of 32764")
        self._program, self._functions, self.label = program, {}, (program.name, "kernel")
        self.arguments, self.nbytes = tuple(arguments), end


cdef int issue_launch(StreamState state, void* arguments) except -1:
    cdef const cb_backend* table = state.owner.table
    cdef uintptr_t context = state.owner.context, stream = state.handle
    with nogil:
        code = table.launch(context, stream, <cb_launch*>arguments)
    return check(code, "cuLaunchKernel")


cdef int launch(Stream stream, given, grid, block, tuple args, shared_bytes) except -1:
    if not isinstance(given, Launchable):
        raise TypeError(f"launch takes a Kernel, not {type(given).__name__}")
    cdef Launchable kernel = <Launchable>given
    cdef char[MOST_ARGUMENT_BYTES] packed
    cdef cb_launch it
    read_geometry(&it, grid, block, shared_bytes)
    if len(args) != len(kernel.arguments):
        raise TypeError(f"{kernel} takes {len(kernel.arguments)} arguments, but got {len(args)}")
    cdef list operands = [None] * kernel.pointers
    cdef Argument argument
    cdef Buffer buffer
    cdef Py_ssize_t at
    memset(packed, 0, kernel.nbytes)
    for at in range(len(args)):
        argument, value = <Argument>kernel.arguments[at], args[at]
        if not argument.pointer:
            pack_argument(argument, value, packed + argument.offset)
        elif value is not None:
            buffer = operand(stream, value, argument.role)
            if argument.element is not None and not are_alike(buffer.layout.element, argument.element):
                raise TypeError(f"dtype mismatch: {argument.role} is {argument.c_type}, but got {buffer}")
            memcpy(packed + argument.offset, &buffer.address, sizeof(uintptr_t))
            operands[argument.place] = buffer
    device = stream.state.owner.device
    if (function := kernel._functions.get(device)) is None:
        given.load(device)
        function = kernel._functions[device]
    it.function, it.arguments, it.nbytes = function, packed, kernel.nbytes
    twin = None if it.function else (kernel._program, with_buffers(kernel, args, operands))
    it.twin = <void*>twin
    if not (it.grid[0] and it.grid[1] and it.grid[2]):
        return enqueue(stream, NULL, NULL, tuple(operands), kernel.read, None)
    return enqueue(stream, issue_launch, &it, tuple(operands), kernel.read, kernel.label)


cdef tuple with_buffers(Launchable kernel, tuple args, list operands):
    cdef Argument it
    return tuple([operands[it.place] if it.pointer else value for it, value in zip(kernel.arguments, args)])


cdef int pack_argument(Argument argument, value, char* out) except -1:
    try:
        return pack_scalar(argument.element, value, out)
    except (OverflowError, TypeError) as error:
        kind = ValueError if isinstance(error, OverflowError) else TypeError
        raise kind(f"{argument.role} is {argument.c_type}, which cannot hold {value!r}") from None


cdef int read_geometry(cb_launch* it, grid, block, shared_bytes) except -1:
    """Apply CUDA's limits on both back ends. A grid may be empty."""
    if not read_extents(grid, it.grid) or it.grid[1] > 65535 or it.grid[2] > 65535:
        raise ValueError(f"grid {grid} is outside CUDA's limits of (2**31 - 1, 65535, 65535)")
    if not (
        read_extents(block, it.block)
        and it.block[2] <= 64
        and 0 < <double>it.block[0] * it.block[1] * it.block[2] <= 1024
    ):
        raise ValueError(f"block {block} is outside CUDA's limits: 1 to 1024 threads, and at most 64 deep")
    if not read_extent(shared_bytes, &it.shared_bytes) or it.shared_bytes > MOST_SHARED_BYTES:
        raise ValueError(f"shared_bytes must be between 0 and 49152, not {shared_bytes}")
    return 0


cdef bint read_extents(given, uint32_t* out) except -1:
    """Whether each is from 0 to 2**31 - 1."""
    out[1] = out[2] = 1
    if type(given) is int:
        return read_extent(given, out)
    cdef tuple extents = given if is_of_ints(given) else values.as_extents(given)
    if not 1 <= len(extents) <= 3:
        raise ValueError(f"a grid or a block has one to three extents, not {extents}")
    cdef Py_ssize_t axis
    for axis in range(len(extents)):
        if not read_extent(extents[axis], out + axis):
            return False
    return True


cdef inline bint read_extent(number, uint32_t* out) except -1:
    cdef int overflow
    cdef long extent = PyLong_AsLongAndOverflow(number, &overflow)  # which then gives -1
    out[0] = extent
    return 0 <= extent <= INT32_MAX
