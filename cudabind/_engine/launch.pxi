# Checks a launch, and packs its arguments as a C struct.

cdef enum:
    MOST_ARGUMENT_BYTES = 32764  # CUDA's limit
    ARGUMENT_ROOM = 40 << 10  # with their offsets
    MOST_CLUSTER = 16


@cython.final
@cython.no_gc
cdef class Argument:
    cdef Element element  # None for a struct, and for a pointer that takes any buffer
    cdef bint pointer
    cdef Py_ssize_t place  # of a pointer, among the operands
    cdef size_t offset
    cdef str role, c_type


cdef class Launchable:
    """What a launch needs of a kernel. A subclass has `load(device)`, which adds to `_functions`."""

    cdef readonly object _program
    cdef readonly dict _functions
    cdef tuple arguments, label
    cdef size_t nbytes  # without the structs
    cdef bint has_structs  # whose alignment only the driver knows
    cdef object keep
    cdef Py_ssize_t pointers, read  # how many it has, and how many of those it only reads

    def __init__(self, program):
        cdef Argument it
        self.has_structs = any([each.dtype is None and not each.pointer for each in program.parameters])
        arguments, end = [], self.has_structs * sizeof(uint32_t) * len(program.parameters)
        pointers = [each.const for each in program.parameters if each.pointer]
        self.pointers, self.read = len(pointers), sum(pointers)
        places = {True: itertools.count(), False: itertools.count(self.read)}
        for parameter in program.parameters:
            it = Argument.__new__(Argument)
            it.element = None if parameter.dtype is None else element_of(parameter.dtype)
            it.pointer, it.c_type = parameter.pointer, parameter.c_type
            it.place = next(places[parameter.const]) if it.pointer else -1
            it.role = f"{program.name}'s argument {parameter.name}"
            if it.pointer or it.element is not None:
                width = sizeof(uintptr_t) if it.pointer else it.element.itemsize
                it.offset = end + -end % width
                end = it.offset + width
            arguments.append(it)
        if end > MOST_ARGUMENT_BYTES:
            raise ValueError(f"{program.name}'s parameters take {end} bytes, more than CUDA's limit of 32764")
        self._program, self._functions, self.label = program, {}, (program.name, "kernel")
        self.arguments, self.nbytes = tuple(arguments), end
        self.keep = None if isinstance(program.code, (str, bytes)) else program.code  # which owns its module


cdef int issue_launch(StreamState state, void* arguments) except -1:
    cdef const cb_backend* table = state.owner.table
    cdef uintptr_t context = state.owner.context, stream = state.handle
    with nogil:
        code = table.launch(context, stream, <cb_launch*>arguments)
    return check(code, "cuLaunchKernel")


cdef int launch(Stream stream, given, grid, block, tuple args, shared_bytes, cluster, cooperative) except -1:
    if not isinstance(given, Launchable):
        raise TypeError(f"launch takes a Kernel, not {type(given).__name__}")
    cdef Launchable kernel = <Launchable>given
    cdef char[ARGUMENT_ROOM] packed
    cdef cb_launch it
    read_geometry(&it, grid, block, shared_bytes, cluster, cooperative)
    if len(args) != len(kernel.arguments):
        raise TypeError(f"{kernel} takes {len(kernel.arguments)} arguments, but got {len(args)}")
    cdef list operands = [None] * kernel.pointers
    cdef Argument argument
    cdef Buffer buffer
    cdef Py_ssize_t at, read = kernel.read
    memset(packed, 0, kernel.nbytes)
    for at in range(len(args)):
        argument, value = <Argument>kernel.arguments[at], args[at]
        if not argument.pointer:
            if argument.element is not None:
                pack_argument(argument, value, packed + argument.offset)
        elif value is not None:
            buffer = operand(stream, value, argument.role)
            if argument.element is not None and not are_alike(buffer.layout.element, argument.element):
                raise TypeError(f"dtype mismatch: {argument.role} is {argument.c_type}, but got {buffer}")
            memcpy(packed + argument.offset, &buffer.address, sizeof(uintptr_t))
            operands[argument.place] = buffer
    cdef tuple function = loaded(stream.state.owner, kernel, &it)
    it.arguments, it.nbytes, it.offsets = packed, kernel.nbytes, 0
    keep, twin = kernel.keep, None if it.function else with_buffers(kernel, args, operands)
    if kernel.has_structs:
        structs = pack_structs(stream, kernel, args, function[3], &it, packed)
        for at, struct in structs.items():
            operands, read = struct.reads + operands + struct.writes, read + len(struct.reads)
            if twin is not None:
                twin[at] = struct.twin
        keep = keep, [struct.keep for struct in structs.values()]
    return enqueue_launch(stream, kernel, &it, twin, tuple(operands), read, kernel.label, keep)


def launch_over(
    Stream stream not None, Launchable kernel not None, uint32_t blocks, uint32_t threads,
    bytes struct not None, tuple reads, tuple writes, label, keep,
):
    """For a kernel whose one argument is a struct with bare addresses, which are these operands'."""
    cdef cb_launch it
    read_geometry(&it, blocks, threads, 0, None, False)
    loaded(stream.state.owner, kernel, &it)
    it.arguments, it.nbytes, it.offsets = struct, len(struct), 0
    enqueue_launch(stream, kernel, &it, (struct,), reads + writes, len(reads), label, keep)


cdef inline int enqueue_launch(
    Stream stream, Launchable kernel, cb_launch* it, twin_args, tuple operands, Py_ssize_t read, label, keep
) except -1:
    if not (it.grid[0] and it.grid[1] and it.grid[2]):
        return enqueue(stream, NULL, NULL, operands, read, None)
    twin = None if it.function else (kernel._program, tuple(twin_args))
    it.twin = <void*>twin
    return enqueue(stream, issue_launch, it, operands, read, label, keep)


cdef inline tuple loaded(DeviceState home, Launchable kernel, cb_launch* it):
    """The back end's `Function`, which is ready for this launch."""
    if (function := kernel._functions.get(home.device)) is None:
        (<object>kernel).load(home.device)
        function = kernel._functions[home.device]
    cdef uint32_t cluster = it.cluster[0] * it.cluster[1] * it.cluster[2]
    if (it.shared_bytes or cluster) and (it.shared_bytes > function[1] or cluster > function[2]):
        function = home.backend.allow(kernel._program.name, function, it.shared_bytes, cluster)
        kernel._functions[home.device] = function
    it.function = <object>PyTuple_GET_ITEM(function, 0)
    return <tuple>function


cdef dict pack_structs(Stream stream, Launchable kernel, tuple args, sizes, cb_launch* it, char* packed):
    """Behind the other arguments, with the offsets of all before those. Returns the policy's, by position."""
    cdef Argument argument
    cdef uint32_t offset
    cdef bytes data
    cdef Py_ssize_t at
    cdef dict structs = {}
    it.offsets = len(args)
    for at in range(len(args)):
        argument = <Argument>kernel.arguments[at]
        offset = argument.offset
        if not argument.pointer and argument.element is None:
            structs[at] = policy.Struct(stream, args[at], f"{argument.role} ({argument.c_type})")
            data, offset = structs[at].data, it.nbytes
            if sizes is not None and len(data) != sizes[at]:
                raise ValueError(
                    f"size mismatch: {argument.role} is {argument.c_type} of {sizes[at]} bytes, "
                    f"but got {len(data)}"
                )
            it.nbytes += len(data)
            if it.nbytes > min(ARGUMENT_ROOM, MOST_ARGUMENT_BYTES + it.offsets * sizeof(offset)):
                raise ValueError(f"{argument.role} takes the arguments past CUDA's limit of 32764 bytes")
            memcpy(packed + offset, <char*>data, len(data))
        memcpy(packed + at * sizeof(offset), &offset, sizeof(offset))
    return structs


cdef list with_buffers(Launchable kernel, tuple args, list operands):
    cdef Argument it
    return [operands[it.place] if it.pointer else value for it, value in zip(kernel.arguments, args)]


cdef int pack_argument(Argument argument, value, char* out) except -1:
    try:
        return pack_scalar(argument.element, value, out)
    except (OverflowError, TypeError) as error:
        kind = ValueError if isinstance(error, OverflowError) else TypeError
        raise kind(f"{argument.role} is {argument.c_type}, which cannot hold {value!r}") from None


cdef int read_geometry(cb_launch* it, grid, block, shared_bytes, cluster, bint cooperative) except -1:
    """Apply CUDA's limits on both back ends. A grid may be empty."""
    if not read_extents(grid, it.grid) or it.grid[1] > 65535 or it.grid[2] > 65535:
        raise ValueError(f"grid {grid} is outside CUDA's limits of (2**31 - 1, 65535, 65535)")
    if not (
        read_extents(block, it.block)
        and it.block[2] <= 64
        and 0 < <double>it.block[0] * it.block[1] * it.block[2] <= 1024
    ):
        raise ValueError(f"block {block} is outside CUDA's limits: 1 to 1024 threads, and at most 64 deep")
    if not read_extent(shared_bytes, &it.shared_bytes):
        raise ValueError(f"shared_bytes must be between 0 and the device's limit, not {shared_bytes}")
    it.cooperative, it.cluster[0], it.cluster[1], it.cluster[2] = cooperative, 0, 0, 0
    if cluster is not None:
        if not (
            read_extents(cluster, it.cluster)
            and 0 < <double>it.cluster[0] * it.cluster[1] * it.cluster[2] <= MOST_CLUSTER
        ):
            raise ValueError(f"cluster {cluster} is outside CUDA's limits: 1 to 16 blocks")
        if it.grid[0] % it.cluster[0] or it.grid[1] % it.cluster[1] or it.grid[2] % it.cluster[2]:
            raise ValueError(f"grid {grid} is not a whole number of clusters of {cluster}")
        if it.cluster[0] * it.cluster[1] * it.cluster[2] == 1:  # which every GPU has
            it.cluster[0] = 0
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
