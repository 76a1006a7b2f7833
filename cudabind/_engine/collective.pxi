# Takes and checks the operands of one rank's collective, numbers it, and enqueues it.

cdef dict OP_CODES = {op: code for code, op in enumerate(values.REDUCE_OPS)}
cdef int FIRST_FLOAT8 = values.FIRST_FLOAT8
cdef tuple NUMBERS = (float, int, np.generic)


cdef class Issuer:
    """One rank of a communicator, as far as each of its calls needs it.

    A subclass has a `name`, `launch(calls)`, `prepare_float8(call, src)` and `abort_after(label, error)`.
    The waits behind its collectives use its `timeout` and `check`.
    """

    cdef readonly object device, rank, size
    cdef readonly object issue_lock  # held through a call, so that calls go out in the order of their numbers
    cdef public NcclCalls handle  # if it is NCCL's
    cdef public object failure, latest
    cdef public bint leaving, calling
    cdef public Py_ssize_t collectives
    cdef dict transfers

    def __init__(self, device, rank, size):
        self.device, self.rank, self.size = device, rank, size
        self.issue_lock, self.transfers = threading.RLock(), {}

    @property
    def capturable(self):
        """Only NCCL's calls are, since a graph cannot wait for other ranks' events."""
        return self.handle is not None

    @property
    def failed(self):
        return self.failure is not None

    def check(self, operation, waited):
        """Raise if `operation` has failed, or `waited` is too long for it. Return whether that is sure."""
        raise NotImplementedError

    cdef bint is_sound(self) except -1:
        """Whether it is sure without `check`, and so without giving up the GIL, that nothing has failed."""
        return self.handle is not None and self.handle.is_sound() and self.failure is None

    cpdef admit(self):
        """Raise if this rank takes no more calls."""
        if self.failure is not None:
            raise copied(self.failure)
        if self.leaving:
            raise Closed(f"rank {self.rank} has closed the communicator")

    cpdef begin(self, Collective call):
        """Number a call. The caller holds the issue lock, and clears `calling` afterwards."""
        if call.peer is None:
            self.collectives += 1
            call.number, call.label = self.collectives, f"{call.name} #{self.collectives}"
        else:
            route = call.name, call.peer
            self.transfers[route] = call.number = self.transfers.get(route, 0) + 1
            way = "to" if call.name == "send" else "from"
            call.label = f"{call.name} #{call.number} {way} rank {call.peer}"
        self.latest, self.calling = call.label, True

    cpdef issue(self, Collective call):
        """Admit, number and launch a call that is in no group. Returns what `launch` does."""
        self.issue_lock.acquire()  # which is quicker than `with`, and in C as safe
        try:
            Issuer.admit(self)
            try:
                Issuer.begin(self, call)
                if self.handle is None:
                    return self.launch((call,))
                return NcclCalls.enqueue(self.handle, call)
            except BaseException as error:
                self.abort_after(call.label, error)
                raise
            finally:
                self.calling = False
        finally:
            self.issue_lock.release()


cdef class Collective:
    """`src` or `dst` is None where this rank reads or writes nothing.

    They are views of its own, so that closing the caller's buffers takes nothing from it. NCCL takes only
    contiguous memory, so for any other they are scratch buffers, copied from `packed` and to `unpacked`.
    """

    cdef readonly Issuer transport
    cdef readonly str name
    cdef readonly Stream stream
    cdef readonly StreamState state
    cdef public Buffer src, dst, scale
    cdef readonly Buffer packed, unpacked
    cdef readonly bytes factor  # a scale that is a number, as one element
    cdef public Py_ssize_t count  # elements in the buffer or, where it is shared out, in one rank's part
    cdef readonly object dtype
    cdef public object op, root, peer
    cdef public object timeout  # for the other ranks to make the call, if not the communicator's
    # Given once the call holds the issue lock:
    cdef public object number, label
    cdef public object after  # for the race checker: the work that comes before it

    def __init__(self, Issuer transport not None, str name, stream):
        self.transport, self.name, self.state = transport, name, stream_state(stream)
        self.stream, self.number, self.label = stream, 0, ""
        if self.state.owner.device is not transport.device:
            raise ValueError(f"device mismatch: a communicator on {transport.device} cannot use {stream}")
        Collective.require_capturable(self)

    def again(self):
        """The same call, without a number yet."""
        cdef Collective it = type(self)(self.transport, self.name, self.stream)
        it.src, it.dst, it.scale, it.factor = self.src, self.dst, self.scale, self.factor
        it.count, it.dtype, it.op, it.root, it.peer = self.count, self.dtype, self.op, self.root, self.peer
        it.timeout = self.timeout
        return it

    cpdef require_capturable(self):
        if self.state.capture is not None and not self.transport.capturable:
            self.state.refuse_capture(f"{self.name} on the {self.transport.name} transport")

    @property
    def reads(self):
        return () if self.src is None else (self.src,) if self.scale is None else (self.src, self.scale)

    @property
    def writes(self):
        return () if self.dst is None else (self.dst,)

    def storages(self):
        cdef Buffer buffer
        return tuple([buffer.storage for buffer in self.reads + self.writes])

    cdef Buffer take(self, array, str role, str named="'s operand"):
        if array is None:
            raise TypeError(f"{self.name} needs {role} on rank {self.transport.rank}")
        cdef Buffer buffer = operand(self.stream, array, named, self.name, True)
        if buffer is not array:
            return buffer
        return buffer.over(storage_in_place(buffer))  # or `enqueue` would refuse it, which aborts

    cpdef Buffer read(self, array):
        self.src = self.take(array, "a buffer")
        self.count, self.dtype = self.src.layout.size, self.src.layout.element.dtype
        if self.src.layout.gaps is not None:
            self.read_from_copy()
        return self.src

    cpdef read_from_copy(self):
        self.packed = self.src if self.packed is None else self.packed
        self.src = self.scratch_like(self.src)

    cdef inline Buffer as_given(self, Buffer side):
        given = self.packed if side is self.src else self.unpacked
        return side if given is None else given

    cdef Buffer scratch_like(self, Buffer buffer):
        return scratch(self.stream, buffer.layout.shape, buffer.layout.element.dtype)

    cpdef Buffer write(self, array):
        self.dst = self.take(array, "an array to write to")
        require_writable(self.dst)
        self.count, self.dtype = self.dst.layout.size, self.dst.layout.element.dtype
        if self.dst.layout.gaps is not None:
            require_distinct(self.dst)
            self.unpacked, self.dst = self.dst, self.scratch_like(self.dst)
        return self.dst

    def reduce_by(self, op, scale):
        """Once it has its operands."""
        if not isinstance(op, str) or op not in OP_CODES:
            raise ValueError(f"op must be one of {', '.join(OP_CODES)}, not {op!r}")
        if self.src.layout.element.nccl_code < 0:
            op = self.reduce_as_numbers(op, scale)
        cdef int code = self.src.layout.element.nccl_code
        self.op = op
        if scale is not None:
            if op != "sum":
                raise ValueError(f'only op "sum" takes a scale, not {op!r}')
            self.scale_by(scale, code < FIRST_FLOAT8 and self.transport.handle is not None)
        if code >= FIRST_FLOAT8:
            self.transport.prepare_float8(self, self.src)

    cdef reduce_as_numbers(self, op, scale):
        """Bools as bytes, and complex numbers as pairs of floats. Returns the op for those."""
        dtype = self.src.dtype
        if dtype == np.bool_:
            if op == "avg" or scale is not None:
                raise ValueError(f"{self.name} of bools takes no average and no scale")
            op, plain = "max" if op in ("sum", "max") else "min", np.dtype(np.uint8)
        elif dtype in (np.complex64, np.complex128):
            if op not in ("sum", "avg"):
                raise ValueError(f'{self.name} of complex numbers takes op "sum" or "avg", not {op!r}')
            if isinstance(scale, (complex, np.complexfloating)):
                raise TypeError(f"{self.name}'s scale must be real, not {scale!r}")
            self.count, plain = 2 * self.count, np.finfo(dtype).dtype
        else:
            known = ", ".join(("bool", *values.REDUCE_DTYPES, "complex64", "complex128"))
            raise TypeError(f"{self.name} cannot reduce dtype {dtype}, only {known}")
        self.src = self.src.view(self.src.layout.nbytes // plain.itemsize, plain)
        if self.dst is not None:
            self.dst = self.dst.view(self.dst.layout.nbytes // plain.itemsize, plain)
        return op

    cdef scale_by(self, scale, bint by_value):
        """NCCL takes a number by value. Kernels of our own read it from memory."""
        cdef char[8] packed
        cdef Element element = self.src.layout.element
        if not isinstance(scale, NUMBERS):
            self.scale = self.take(scale, "a scale", "'s scale")
            if self.scale.layout.size != 1 or not are_alike(self.scale.layout.element, element):
                wanted = f"a number, or one element of dtype {element.dtype}"
                raise ValueError(f"scale must be {wanted}, not {self.scale}")
            if self.dst is not None and overlap(self.scale, self.dst):
                raise ValueError(f"{self.name} would write over its scale")
        elif not by_value:
            self.scale = scratch(self.stream, 1, element.dtype)
            fill(self.stream, self.scale, scale)
        elif pack_fill(element, scale, packed):
            self.factor = packed[: element.itemsize]
        else:
            self.factor = values.as_element(scale, element.dtype)

    cpdef Buffer write_alike(self, out):
        """To an array like the one that it reads, or else in place."""
        if out is None:
            require_writable(self.as_given(self.src))
            require_distinct(self.as_given(self.src))
            self.dst, self.unpacked = self.src, self.packed
            return self.dst
        require_alike(self.src.layout, self.write(out).layout)
        cdef Buffer src = self.as_given(self.src), dst = self.as_given(self.dst)
        if overlap(dst, src) and not lies_at(dst, src, 0):
            raise ValueError(f"{self.name}'s out overlaps its buffer in part")
        return self.dst

    def require_share(self, Buffer share not None, Buffer whole not None):
        """One is this rank's part of the other."""
        rank, size = self.transport.rank, self.transport.size
        if whole.layout.size != share.layout.size * size:
            raise ValueError(
                f"size mismatch: {self.name} among {size} ranks with {share.size} elements each needs "
                f"{share.size * size} in all, but shape {whole.shape} has {whole.size}"
            )
        require_alike(share.layout, new_layout(share.layout.shape, share.layout.size, whole.layout.element))
        share, whole = self.as_given(share), self.as_given(whole)
        if overlap(share, whole) and not lies_at(share, whole, rank * share.layout.size):
            raise ValueError(
                f"{self.name}'s arrays overlap, but not in place: that takes rank {rank}'s own part"
            )
        self.count = share.layout.size
