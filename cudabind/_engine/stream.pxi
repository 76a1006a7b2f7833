@cython.final
cdef class Stream(Closeable):
    """An ordered queue of device work. Get one from `Device.stream` or `Device.wrap_stream`.

    Methods enqueue and return, unless they say that they wait. A stream keeps the operands of its work
    alive until that work is done. It has no ordering with any other stream, but for what `wait` adds.

    An operand is a buffer, or any array that `Device.wrap` takes. With a GPU array, the operation comes
    after the work that its framework's current stream has so far.
    """

    cdef StreamState state
    cdef Resource resource
    cdef object __weakref__

    def __init__(self, *args, **named):
        raise TypeError("get a Stream from device.stream or device.wrap_stream")

    cdef inline Resource open(self):
        self.state.owner.refuse_forked()
        if self.resource is None:
            refuse_closed(self)
        return self.resource

    @property
    def device(self):
        return self.state.owner.device

    @property
    def name(self):
        """As given to `Device.stream`, or else numbered. Errors and traces show it."""
        return self.state.name

    @property
    def handle(self):
        """The `CUstream`, for other libraries. Valid until the stream is closed or dropped."""
        return self.open().value

    def __cuda_stream__(self):
        if not self.state.owner.is_gpu:
            raise TypeError(f"{self} is not a CUDA stream")
        return 0, self.open().value

    cdef bint is_capturing(self) except -1:
        cdef Resource resource = self.open()
        return self.state.owner.is_capturing(resource.value)

    @property
    def capturing(self):
        """Whether work goes into a graph now, cudabind's or another framework's, and not to the device."""
        return self.is_capturing()

    def copy(self, dst, src, *, timeout=None):
        """Copy between two arrays with the same dtype and number of elements, in any direction.

        Either may have any strides. Elements go in C order, and the two must not share memory.
        A copy between buffers, or GPU arrays that `Device.wrap` takes, never waits. Other host arrays
        go through a ring of pinned memory. Such a source may be changed once the call returns. It waits
        while the ring is full, or while queued work writes its memory. Such a destination
        always waits. `timeout` bounds those waits. On a host device, a CPU tensor counts as a GPU array
        if neither side is a buffer.
        """
        self.open()
        if type(dst) is Buffer and type(src) is Buffer and are_in_reach(dst, src):
            copy_sides(self, dst, src, timeout)
        else:
            target, source = as_sides(self, dst, src, timeout)
            copy_sides(self, target, source, timeout)

    def copy_rows(self, dst, src, dst_rows=None, src_rows=None, axis=0, *, timeout=None):
        """`dst[dst_rows] = src[src_rows]` along an axis, in any direction. None stands for all rows.

        Rows count from 0, and are a list, an array, or int32 or int64 in a buffer or GPU array. One that is
        out of range raises IndexError, and one that is written twice ValueError. Rows in a buffer or on the
        GPU are read in the stream's order, and the first wait behind the copy raises for them. It waits as
        `copy` does, and for such rows if a side is pageable. `dst` and `src` may be the same array.
        """
        self.open()
        target, source = as_sides(self, dst, src, timeout)
        policy.copy_rows(self, target, source, dst_rows, src_rows, axis, timeout)

    def copy_many(self, pairs, *, timeout=None):
        """As `copy(dst, src)` for each pair in turn, but in a few calls of the driver.

        All pairs are collected and checked before any is read, so a generator cannot refill one array.
        """
        self.open()
        policy.copy_many(self, *take_pairs(self, pairs, timeout), timeout)

    def upload(self, array, *, timeout=None):
        """Copy an array into a new contiguous device buffer, ready in this stream's order. See `copy`."""
        source = as_side(self, array, False, timeout)
        buffer = self.state.owner.empty(source.shape, values.native(source.dtype), self)
        copy_sides(self, buffer, source, timeout)
        return buffer

    def download(self, buffer, timeout=None):
        """Wait for this stream's work, and return the contents of a buffer or GPU array as a new array."""
        source = in_device_memory(self, buffer, as_side(self, buffer, False, timeout))
        if type(source) is not Buffer:
            raise TypeError(
                f"download takes a Buffer or a GPU array, not pageable memory in a {type(buffer).__name__}"
            )
        array = np.empty(source.shape, source.dtype)
        copy_sides(self, array, source, timeout)
        return array

    def fill(self, dst, value):
        """Set every element. A value that an integer dtype cannot hold exactly is refused."""
        fill(self, operand(self, dst, "fill's destination", "", True), value)

    def launch(self, kernel, grid, block, *args, shared_bytes=0, cluster=None, cooperative=False):
        """Launch a kernel; on a host device, its twin. An empty grid does nothing.

        `shared_bytes` may go up to the device's limit. `cluster` has the blocks of a thread block cluster
        along each axis. The blocks of a `cooperative` launch all run at once, and may wait for each other.
        The first launch on a GPU compiles and loads the kernel, which waits: see `Kernel.load`.
        """
        launch(self, kernel, grid, block, args, shared_bytes, cluster, cooperative)

    def submit(self, fn, *args, reads=(), writes=()):
        """Put another framework's work in this stream's order, and keep `fn` and `args` alive for it.

        On a GPU, `fn(*args)` is called at once and must enqueue on `handle`. On a host device it is
        called later, on the stream's thread, and cannot use this stream. Buffers in `args`, or in tuples,
        lists and dicts there, count as written unless in `reads`. Name others in `reads` or `writes`.
        """
        if not callable(fn):
            raise TypeError(f"submit takes a function, not {type(fn).__name__}")
        cdef list read = [operand(self, each, "an operand of submit", "", True) for each in listed(reads)]
        cdef list given = listed(writes)
        find_buffers(args, read, given, set())
        written = [operand(self, each, "an operand of submit", "", True) for each in given]
        as_one_operation(self, submit, self, fn, args, tuple(read), tuple(written))

    cpdef record(self, event=None):
        """Mark the point after all work so far with `event`, or with a new one, and return it."""
        cdef Resource resource = self.open()
        cdef StreamState state = self.state
        if event is None:
            event = new_event(state.owner, False, False)
        elif type(event) is not Event:
            raise TypeError(f"record takes an Event, not {type(event).__name__}")
        cdef Event point = <Event>event
        if point.home is not state.owner:
            raise ValueError(f"device mismatch: {self} cannot record {event}")
        cdef Resource target = point.open()
        if point.signal is not None:
            as_one_operation(self, point.signal.record, self)
        if point.awaited:
            point.resource = target = state.owner.event(point.timing)
            point.awaited = False
        cdef Py_ssize_t number = state.sequence_number()
        state.owner.record(state.handle, target)
        point.note_recorded(state, number)
        if being_prepared:
            keep_call(RECORD, self, point)
        resource = None
        return event

    def mark(self):
        """As `record()`, but in a capture the event stays outside the graph, and each replay records it.

        So a stream that is no part of the graph can wait for the middle of the latest replay. Unlike any
        other event's, its `future` may wait for later replays too.
        """
        cdef Capture capture = self.state.capture
        if capture is None:
            return self.record()
        cdef Event event = new_event(self.state.owner, False, False)
        call = self.state.owner.backend.record_in_replays
        enqueue_call(self, call, (event.resource.value,), (), (), None, event.resource)
        capture.marks.append(event)
        if observed:
            observers.marked(self.state)
        return event

    def wait(self, other):
        """Hold back later work until an event's latest recording, or a stream's work so far, is done.

        The device waits, not the host. It also takes a `SharedEvent`.
        """
        cdef DeviceState theirs
        if type(other) is Event:
            theirs = (<Event>other).home
        elif type(other) is Stream:
            theirs = (<Stream>other).state.owner
        else:
            return policy.wait_for_shared(self, other)
        if theirs.is_gpu != self.state.owner.is_gpu:
            raise ValueError(f"device mismatch: {self} cannot wait for {other}")
        cdef Resource resource = self.open()
        cdef Event event = other if type(other) is Event else (<Stream>other).record()
        if observed:
            with observers.waiting(self.state, event.source, event.clock):
                wait_for_event(self.state, event)
        else:
            wait_for_event(self.state, event)
        if being_prepared:
            keep_call(WAIT, self, event)
        resource = None

    cdef bint poll(self, double seconds) except -1:
        cdef Resource resource = self.open()
        self.state.refuse_capture("a wait by the host")
        return self.state.owner.poll_stream(resource.value, seconds)

    cdef observed_poll(self):
        return observers.telling(partial(poll_stream, self), observers.clock_of(self.state))

    def done(self):
        """Whether all work has finished. Never waits."""
        cdef Py_ssize_t number = self.state.sequence_number()
        cdef dict work = self.state.work
        done = self.observed_poll()(0) if observed else self.poll(0)
        if work:
            self.state.report(work, 0)
        if done:
            self.state.release(number)
            raise_reported(self.state.reports)
        return done

    def synchronize(self, timeout=None):
        """Wait until `done`. Raises `Timeout` after `timeout` seconds; the work itself goes on."""
        cdef StreamState state = self.state
        cdef Py_ssize_t number = state.sequence_number()
        cdef dict work = state.work
        refuse_in_sequence("a wait by the host")
        if not (may_skip_loop(work, timeout) and self.poll(SPIN_SECONDS)) or state.work:
            with observers.timed("host wait", "wait", stream=state.name):
                waits.wait(self.observed_poll(), timeout, partial(state.report, work), state)
        state.release(number)
        state.owner.resources.collect()
        raise_reported(state.reports)

    def capture(self, *, by=None, strict=False):
        """Put the work that the block enqueues into a graph, rather than run it.

        Another stream joins the capture by waiting for this one, which must wait for it before the end.
        With `by`, another framework captures and replays, and the graph still keeps its operands alive.
        With `strict`, this thread's operations on, and exports to, other streams raise `CaptureError`.
        """
        return policy.capture(self, by, strict)

    def replay(self, graph):
        """Run a graph's work, on the addresses and with the scalars that it captured."""
        replay(self, graph)

    def close(self):
        """Release the stream once its pending work is done. Never waits."""
        self.resource = None
        self.state.owner.resources.collect()

    def __reduce__(self):
        raise TypeError(f"{self} cannot be pickled or copied: use device.wrap_stream for another handle")

    def __repr__(self):
        return self.state.shown


cdef refuse_closed(it):
    raise Closed(f"{it} is closed")


cdef Stream new_stream(StreamState state, Resource resource):
    cdef Stream stream = Stream.__new__(Stream)
    stream.state, stream.resource = state, resource
    return stream


cpdef StreamState stream_state(stream):
    """Raises for anything but an open stream."""
    if type(stream) is not Stream:
        raise TypeError(f"stream must be a cudabind Stream, not {type(stream).__name__}")
    (<Stream>stream).open()
    return (<Stream>stream).state


def is_open(Stream stream not None):
    return stream.resource is not None


def poll_stream(Stream stream, seconds):
    return stream.poll(seconds)


cdef int wait_for_event(StreamState state, Event event) except -1:
    cdef Resource target = event.open()
    cdef Capture capture = event.capture
    if capture is state.capture:
        if event.work is not None:  # or it was never recorded
            state.owner.wait(state.handle, target)
        if event.work and capture is None:
            state.inherit(event.work)
        add_reports(state, event.reports)
    elif capture is not None and capture.graph is not None and state.capture is None:
        state.join_capture(capture, partial(state.owner.wait, state.handle, target))
    else:
        raise CaptureError(
            "a wait cannot cross the edge of a capture: record and wait on the same side of it"
        )
    return 0


cpdef follow(Stream stream, StreamState other, Fence fence):
    """As `Stream.wait`, for a point in another stream's work."""
    cdef Resource resource = stream.open()
    stream.state.owner.wait(resource.value, fence.event)
    stream.state.inherit(other.work)
    add_reports(stream.state, other.reports)


def submit(Stream stream, fn, tuple args, tuple read, tuple written):
    work = partial(fn, *own_views(args))
    label = f"submit {getattr(fn, '__name__', type(fn).__name__)}", "submit"
    enqueue_call(stream, stream.state.owner.backend.submit, (work,), read, written, label, work)


cdef list listed(operands):
    """One array stands for itself, and not for its rows."""
    is_array = hasattr(operands, "__dlpack__") or hasattr(operands, "__cuda_array_interface__")
    return [operands] if is_array else list(operands)


cdef find_buffers(arg, list but, list found, set seen):
    if type(arg) is Buffer:
        if arg not in but:
            found.append(arg)
    elif isinstance(arg, (tuple, list, dict)) and id(arg) not in seen:
        seen.add(id(arg))
        for item in arg.values() if isinstance(arg, dict) else arg:
            find_buffers(item, but, found, seen)


cdef own_views(arg):
    """So that closing a buffer before a host stream gets to it is as harmless as on a GPU.

    Lists and dicts go through as they are, since the function may mean to change them.
    """
    if type(arg) is tuple:
        return tuple([own_views(each) for each in <tuple>arg])
    if type(arg) is not Buffer:
        return arg
    cdef Buffer buffer = <Buffer>arg
    cdef Storage storage = buffer.open()
    if not buffer.home.is_gpu:  # or ending its workspace's cycle
        storage = storage.another()
        storage.owner = buffer.storage.anchor()
    return buffer.over(storage)
