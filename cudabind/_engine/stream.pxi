@cython.final
cdef class Stream(Closeable):
    """An ordered queue of device work (a `CUstream`). Get one from `Device.stream` or `Device.wrap_stream`.

    A method enqueues its work and returns, unless its text says that it waits. The stream keeps the operands
    alive until that work is done. Streams are ordered with each other only by `wait`.

    An operand is a `Buffer`, or any array that `Device.wrap` takes. An operation on another framework's GPU
    array runs after the work on that framework's current stream. Any method raises `Closed` for a closed
    stream or operand, and `CudaError` if the driver fails.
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
        """The device that runs the work."""
        return self.state.owner.device

    @property
    def name(self):
        """The name from `Device.stream`, or else a numbered one. Errors and traces show it."""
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
        """Whether cudabind or another framework is capturing this stream (`cuStreamIsCapturing`)."""
        return self.is_capturing()

    def copy(self, dst, src, *, timeout=None):
        """Copy one array into another, in any direction (`cuMemcpyAsync`).

        A copy between buffers or GPU arrays does not wait, except once to load the kernels for strided
        copies. A host array goes through a staging ring of pinned memory. As the source, it is read before
        the call returns, which waits only for room in the ring and for queued work that writes the array.
        As the destination, it makes the call wait for the copy.

        On a host device, a CPU tensor counts as a GPU array if neither side is a buffer.

        Args:
            dst: The array to write, with any strides.
            src: The array to read, with the same dtype and number of elements. Elements go in C order.
            timeout: The most seconds to wait.

        Raises:
            TypeError: The dtypes differ, or both sides are host arrays.
            ValueError: The sizes differ, the sides overlap, or `dst` is read-only or broadcast.
            Timeout: The deadline passed. `dst` may hold part of the data, and a host array is not written
                any further.
            CaptureError: A side is a host array, in a capture or a prepared sequence.

        Examples:
            >>> matrix = device.zeros((2, 3), "int32", stream)
            >>> stream.copy(matrix[:, 1], np.array([7, 8], "int32"))
            >>> stream.download(matrix).tolist()
            [[0, 7, 0], [0, 8, 0]]
        """
        self.open()
        if type(dst) is Buffer and type(src) is Buffer and are_in_reach(dst, src):
            copy_sides(self, dst, src, timeout)
        else:
            target, source = as_sides(self, dst, src, timeout)
            copy_sides(self, target, source, timeout)

    def copy_rows(self, dst, src, dst_rows=None, src_rows=None, axis=0, *, timeout=None):
        """Do `dst[dst_rows] = src[src_rows]` along one axis, by a kernel or `cuMemcpyBatchAsync`.

        It waits as `copy` does. With a host array as a side, it also waits to download row numbers that are
        on the device.

        Row numbers in a list or a host array are read and checked by the call, and a graph or a sequence
        keeps them. Row numbers in a buffer or a GPU array are int32 or int64, and are read in stream order,
        anew in each replay. A bad one raises at the first host wait behind the copy, on this stream or on one
        that waited for it. In a graph, a wait for an earlier replay may raise it too. The other rows are
        copied, the bad row's destination is undefined, and nothing outside `dst` is written.

        Args:
            dst: The array to write, in device, pinned or pageable memory.
            src: The array to read. It may be `dst`, since all rows are read before any is written.
            dst_rows: Row numbers from 0, in one dimension. None means all rows in order.
            src_rows: The same for `src`.
            axis: The axis that the numbers index. The shapes must agree on all other axes.
            timeout: The most seconds to wait.

        Raises:
            IndexError: A row is outside its array.
            ValueError: A row of `dst` comes twice, or the shapes or the numbers of rows differ.
            TypeError: The dtypes differ, or the row numbers are not integers.

        Examples:
            >>> table, picked = stream.upload(np.arange(8).reshape(4, 2)), device.empty((2, 2), "int64")
            >>> stream.copy_rows(picked, table, src_rows=[3, 0])
            >>> stream.download(picked).tolist()
            [[6, 7], [0, 1]]
        """
        self.open()
        target, source = as_sides(self, dst, src, timeout)
        policy.copy_rows(self, target, source, dst_rows, src_rows, axis, timeout)

    def copy_many(self, pairs, *, timeout=None):
        """Do `copy(dst, src)` for each pair in turn, in few driver calls (a kernel, or `cuMemcpyBatchAsync`).

        It waits and raises as `copy` does. A pair that is strided, or shares memory with a destination, is
        copied by itself.

        Args:
            pairs: `(dst, src)` pairs of any sizes, dtypes and directions. All are collected and checked
                before any is read, so a generator must not refill one array for several pairs.
            timeout: The most seconds to wait.
        """
        self.open()
        policy.copy_many(self, *take_pairs(self, pairs, timeout), timeout)

    def upload(self, array, *, timeout=None):
        """Copy an array into a new contiguous device buffer (`cuMemcpyAsync`). It waits as `copy` does.

        Args:
            array: A host array, a list, a buffer or a GPU array, in any layout.
            timeout: The most seconds to wait.

        Returns:
            The buffer, which is ready in this stream's order.

        Raises:
            OutOfMemory: The device has no room.
            Timeout: The deadline passed.

        Examples:
            >>> buffer = stream.upload(np.arange(3, dtype="int32"))
            >>> stream.download(buffer)
            array([0, 1, 2], dtype=int32)
        """
        source = as_side(self, array, False, timeout)
        buffer = self.state.owner.empty(source.shape, values.native(source.dtype), self)
        copy_sides(self, buffer, source, timeout)
        return buffer

    def download(self, buffer, timeout=None):
        """Copy into a new NumPy array (`cuMemcpyAsync`). Waits for the copy and this stream's earlier work.

        Args:
            buffer: A buffer or a GPU array, in any layout.
            timeout: The most seconds to wait.

        Raises:
            TypeError: `buffer` is in pageable memory.
            Timeout: The deadline passed.
            CaptureError: The stream is capturing.
        """
        source = in_device_memory(self, buffer, as_side(self, buffer, False, timeout))
        if type(source) is not Buffer:
            raise TypeError(
                f"download takes a Buffer or a GPU array, not pageable memory in a {type(buffer).__name__}"
            )
        array = np.empty(source.shape, source.dtype)
        copy_sides(self, array, source, timeout)
        return array

    def fill(self, dst, value):
        """Set every element (`cuMemsetD8Async` and its wider forms, or a kernel for a strided array).

        It does not wait, except once to load that kernel.

        Args:
            dst: The array to write.
            value: A number. A dtype that is not numeric takes only 0.

        Raises:
            ValueError: `dst` is read-only, or its integer dtype cannot hold `value` exactly.
            TypeError: `value` is not a number.

        Examples:
            >>> buffer = device.zeros(4, "int32", stream)
            >>> stream.fill(buffer[2:], 9)
            >>> stream.download(buffer).tolist()
            [0, 0, 9, 9]
        """
        fill(self, operand(self, dst, "fill's destination", "", True), value)

    def launch(self, kernel, grid, block, *args, shared_bytes=0, cluster=None, cooperative=False):
        """Launch a kernel (`cuLaunchKernel` or `cuLaunchKernelEx`), or on a host device its NumPy twin.

        Only a kernel's first launch on a GPU waits, to compile and load it: see `Kernel.load`.

        Args:
            kernel: The kernel. See `Kernel` for an example.
            grid: The number of blocks along one to three axes. An empty grid does nothing.
            block: The number of threads in a block along one to three axes.
            *args: The kernel's arguments. A pointer takes a C-contiguous array or None.
            shared_bytes: Dynamic shared memory, up to the GPU's limit less the kernel's static part.
                Host devices allow 227 KiB.
            cluster: The blocks of a thread block cluster along each axis, at most 16 in all. It must divide
                the grid, and needs compute capability 9.0.
            cooperative: Run all blocks at once, so that they can wait for each other.

        Raises:
            TypeError: The number of arguments, a type or a dtype does not match the kernel's parameters.
            ValueError: A number does not fit its parameter, an array is not contiguous or is on another
                device, or the launch is outside CUDA's limits.
            CompileError: The kernel does not compile or load.
            Unavailable: NVRTC is missing, or the kernel has no twin for a host device.
            CudaError: The driver refuses the launch, as it does a cooperative grid that does not fit.
        """
        launch(self, kernel, grid, block, args, shared_bytes, cluster, cooperative)

    def submit(self, fn, *args, reads=(), writes=()):
        """Put another library's work in this stream's order, and keep its memory alive. Never waits.

        On a GPU, `fn(*args)` is called at once, and must enqueue its work on `handle`. On a host device it is
        called later on the stream's thread, so it cannot use this stream. There it finds a buffer closed if
        that was closed or its workspace cycle ended meanwhile, unless the buffer is an argument or is in a
        plain tuple.

        Args:
            fn: The function.
            *args: Its arguments. Buffers in them, also inside tuples, lists and dicts, count as written
                unless they are in `reads`. Other frameworks' arrays are passed on unexamined, so list them
                in `reads` or `writes` too.
            reads: The buffers and arrays that `fn` only reads.
            writes: Further buffers and arrays that it writes.

        Raises:
            TypeError: `fn` is not callable, or an operand is not an array.

        Examples:
            >>> calls = []
            >>> stream.submit(calls.append, "enqueued")
            >>> stream.synchronize()
            >>> calls
            ['enqueued']
        """
        if not callable(fn):
            raise TypeError(f"submit takes a function, not {type(fn).__name__}")
        cdef list read = [operand(self, each, "an operand of submit", "", True) for each in listed(reads)]
        cdef list given = listed(writes)
        find_buffers(args, read, given, set())
        written = [operand(self, each, "an operand of submit", "", True) for each in given]
        as_one_operation(self, submit, self, fn, args, tuple(read), tuple(written))

    cpdef record(self, event=None):
        """Record an event behind all work so far (`cuEventRecord`), and return it. Never waits.

        Args:
            event: The event to record. By default a new one.

        Raises:
            ValueError: The event is of another device.
        """
        cdef Resource resource = self.open()
        cdef StreamState state = self.state
        if event is None:
            event = new_event(state.owner, False, False)
        elif type(event) is not Event:
            raise TypeError(f"record takes an Event of this process, not {type(event).__name__}")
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
        """Record a new event that streams outside a graph can wait for. Never waits.

        In a capture, each replay records the event anew (`cuEventRecordWithFlags`), so another stream can
        wait for the middle of the latest replay. Its `future` may wait for later replays too. Outside a
        capture, this is `record()`.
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
        """Make this stream's later work wait on the device (`cuStreamWaitEvent`). The host does not wait.

        Args:
            other: An `Event` or a `SharedEvent`, for its latest recording, or a stream, for its work so far.

        Raises:
            ValueError: One side is of a GPU and the other of a host device.
            CaptureError: The stream is capturing and the event was recorded outside that capture, or the
                event's capture has ended.

        Examples:
            >>> uploads = device.stream()
            >>> buffer = uploads.upload([1, 2])
            >>> stream.wait(uploads)
            >>> stream.download(buffer).tolist()
            [1, 2]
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
        """Whether all work has finished (`cuStreamQuery`). Never waits, and reports failures of the work."""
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
        """Wait until all work has finished. It polls `cuStreamQuery`, so Ctrl-C ends the wait.

        A failure of that work, such as a kernel's fault or an aborted collective, is raised here.

        Args:
            timeout: The most seconds to wait.

        Raises:
            Timeout: The deadline passed. The work goes on.
            CaptureError: It is called in a capture or a prepared sequence.
        """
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
        """Capture the work of a `with` block into a `Graph`, without running it. Never waits.

        It calls `cuStreamBeginCapture` in thread-local mode, so other threads are not disturbed, and
        `cuGraphInstantiate` at the end. Another stream joins the capture by waiting for this one, which must
        wait for it before the block ends.

        Args:
            by: A `Recorder`, for a framework that must capture and replay by itself. The graph still keeps
                cudabind's operands alive.
            strict: Refuse this thread's work on a stream that is not capturing, which no replay would
                repeat. That covers operations, `device.zeros` without a stream, `wrap` of a GPU array,
                DLPack exports of GPU memory, `cupy.asarray` and `cupy.array`. Allocations, events, waits
                and other threads are allowed, but all threads pay for the check until the capture ends.

        Raises:
            CaptureError: The stream is capturing already, or a call in the block cannot be captured.

        Examples:
            >>> buffer = device.zeros(2, "int32")
            >>> with stream.capture() as graph:
            ...     stream.fill(buffer, 5)
            >>> stream.download(buffer).tolist()
            [0, 0]
            >>> stream.replay(graph)
            >>> stream.download(buffer).tolist()
            [5, 5]
        """
        return policy.capture(self, by, strict)

    def replay(self, graph):
        """Run a graph on the addresses and scalars that it captured (`cuGraphLaunch`). Never waits.

        Args:
            graph: A graph of this stream's device.

        Raises:
            Closed: The graph is closed, or memory that it captured is no longer valid.
            CaptureError: This stream is capturing, or the graph's capture has not finished.
            ValueError: The graph is of another device.
        """
        replay(self, graph)

    def close(self):
        """Release the stream once its pending work is done. Never waits, and never destroys a wrapped one."""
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
