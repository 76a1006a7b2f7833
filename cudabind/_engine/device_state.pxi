# What the engine has of a device: its back end's calls, its events and its cached memory.

# Streams let go of operands in batches of calls. This bounds the bytes that such a batch can strand.
cdef Py_ssize_t RECLAIM_BYTES = 16 << 20

cdef dict device_states = {}


@cython.final
cdef class DeviceState:
    """One for each device that is in use. It lives as long as the process."""

    cdef readonly object device, backend, allocator
    cdef readonly Resources resources
    cdef readonly bint forked, is_gpu
    cdef readonly uintptr_t context
    cdef const cb_backend* table
    cdef int index
    cdef Py_ssize_t growth  # since the last reclaim
    cdef Cache device_cache, pinned_cache
    cdef Pool events, timing_events
    cdef readonly dict reports  # of the streams that are gone
    cdef list spare_reports  # addresses

    def __init__(self, device, backend, Resources resources not None, allocator):
        self.device, self.backend, self.resources, self.allocator = device, backend, resources, allocator
        self.is_gpu, self.index = backend.table is not None, device.index
        self.table = <cb_backend*>address_in(backend.table) if self.is_gpu else &HOST
        self.context = backend.context if self.is_gpu else <uintptr_t><void*>backend
        self.device_cache, self.pinned_cache = allocator.device, allocator.pinned
        self.reports, self.spare_reports = {}, []
        self.events, self.timing_events = [
            resources.pool(("event", timing), partial(self.create_event, timing), self.destroy_event)
            for timing in (False, True)
        ]
        device_states[device] = self

    def create_event(self, timing):
        return self.backend.create_event(timing)

    def destroy_event(self, event):
        self.backend.destroy_event(event)

    cpdef int refuse_forked(self) except -1:
        if self.forked:
            protocol.refuse_forked()
        return 0

    cpdef Resource event(self, bint timing=False, bint collecting=True):
        """From the pool, so it may still hold an earlier recording. `collecting` may take streams' locks."""
        self.refuse_forked()
        if collecting:
            self.resources.collect()
        cdef Resource event = self.resources.take(self.timing_events if timing else self.events)
        event.handle = event.value
        return event

    # The back end's calls. Any may block, as on a full queue, so none holds the GIL.

    cpdef int record(self, uintptr_t stream, Resource event) except -1:
        cdef uintptr_t handle = event.handle
        with nogil:
            code = self.table.record(self.context, stream, handle)
        return check(code, "cuEventRecord")

    cpdef int wait(self, uintptr_t stream, Resource event) except -1:
        cdef uintptr_t handle = event.handle
        with nogil:
            code = self.table.wait(self.context, stream, handle)
        return check(code, "cuStreamWaitEvent")

    cpdef int copy(self, uintptr_t stream, uintptr_t dst, uintptr_t src, size_t nbytes) except -1:
        with nogil:
            code = self.table.copy(self.context, stream, dst, src, nbytes)
        return check(code, "cuMemcpyAsync")

    cpdef bint is_capturing(self, uintptr_t stream) except -1:
        with nogil:
            code = self.table.capturing(self.context, stream)
        return code == CB_CAPTURING or check(code, "cuStreamIsCapturing")

    cpdef bint poll_stream(self, uintptr_t stream, double seconds) except -1:
        """Wait at most `seconds` for the stream to be idle, and say whether it is."""
        with nogil:
            code = self.table.poll_stream(self.context, stream, seconds, seconds <= SPIN_SECONDS)
        return is_ready(code, "cuStreamQuery")

    cpdef bint poll_event(self, Resource event, double seconds, bint spin=True) except -1:
        cdef uintptr_t handle = event.handle
        with nogil:
            code = self.table.poll_event(self.context, handle, seconds, spin and seconds <= SPIN_SECONDS)
        return is_ready(code, "cuEventQuery")

    cpdef bint has_passed(self, Resource event, double seconds) except -1:
        """As `poll_event`, but work that has failed is over too. The program's own waits report it."""
        try:
            return self.poll_event(event, seconds)
        except WorkFailed:
            return True

    # Memory

    cpdef count_growth(self, Py_ssize_t nbytes):
        self.growth += nbytes
        if self.growth >= RECLAIM_BYTES:
            self.growth = 0
            self.allocator.reclaim()

    cdef Layout layout_in(self, Cache cache, shape, dtype):
        try:
            return layout_of(shape, dtype)
        except OutOfMemory as error:
            raise OutOfMemory(self.allocator.shortage(cache, error.nbytes)) from None

    def nbytes_of(self, shape, dtype):
        """Raises as `empty` would for these."""
        self.refuse_forked()
        return self.layout_in(self.device_cache, shape, dtype).nbytes

    cdef inline Resource reuse(self, Cache cache, Layout layout):
        self.refuse_forked()
        cdef Bin bin = layout.bin
        if bin is None or bin.cache is not cache:
            layout.bin = bin = cache.bin_for(layout.nbytes)
        return cache.take_from(bin, layout.nbytes)

    cdef inline Buffer own_buffer(self, Resource owner, Layout layout, bint pinned):
        return new_buffer(self, new_storage(owner, self, True), owner.handle, layout, pinned)

    cpdef Buffer empty(self, shape, dtype, stream):
        """As `Device.empty`."""
        if stream is not None:
            self.require_own(stream, "allocate on")
        cdef Layout layout = self.layout_in(self.device_cache, shape, dtype)
        cdef Resource owner = self.reuse(self.device_cache, layout)
        cdef Buffer buffer
        if owner is not None:
            buffer = self.own_buffer(owner, layout, False)
        else:
            # In a capture, the driver would make the allocation part of the graph.
            if stream is not None and stream.capturing:
                stream = None
            handle = None if stream is None else stream.handle
            owner = self.allocate(self.device_cache, layout.nbytes, handle, waits.forever)
            buffer = self.own_buffer(owner, layout, False)
            if stream is not None:
                touch(stream, (), (buffer,))  # not to be freed before the stream gets here
        if observed and stream is not None:
            observers.ready_on((<Stream>stream).state, buffer, "allocation")
        return buffer

    cpdef Buffer pinned(self, shape, dtype, left):
        """As `Device.pinned`. `left` gives the seconds that the caller has."""
        cdef Layout layout = self.layout_in(self.pinned_cache, shape, dtype)
        cdef Resource owner = self.reuse(self.pinned_cache, layout)
        if owner is None:
            owner = self.allocate(self.pinned_cache, layout.nbytes, None, left)
        return self.own_buffer(owner, layout, True)

    cdef Resource allocate(self, Cache cache, Py_ssize_t nbytes, stream, left):
        if not nbytes:
            return self.resources.own((), len)
        self.count_growth(nbytes)
        return self.allocator.allocate(cache, nbytes, stream, left)

    cpdef int require_own(self, stream, str to) except -1:
        if stream_state(stream).owner is not self:
            raise ValueError(f"device mismatch: {stream} cannot {to} {self.device}")
        return 0

    def disown(self):
        """In a forked child: refuse every use, and release nothing."""
        self.forked = True
        self.resources.forget()


cpdef DeviceState device_state(device):
    """Opens the device, if this is its first use."""
    return device_states.get(device) or policy.open_device(device)


def opened_devices():
    return list(device_states.values())
