# Prepared sequences: what one keeps of a thread's calls, and enqueueing those again without the GIL.

preparing = {}  # by thread, the sequence that keeps its calls
cdef dict being_prepared = preparing
cdef str ANOTHER = "another prepared sequence, such as a prefetcher and a solver use,"


cdef enum Kind:
    CHECK_CAPTURE, WAIT, RECORD, COPYING, FILLING, LAUNCH, REPLAY, KEEP, POLL, IN_PYTHON

cdef tuple DRIVER_CALLS = (
    "cuStreamIsCapturing", "cuStreamWaitEvent", "cuEventRecord", "cuMemcpyAsync", "cuMemsetAsync",
    "cuLaunchKernel", "cuGraphLaunch",
)


cdef union Arguments:
    Copy copy
    Fill fill
    cb_launch launch


@cython.final
cdef class Operation:
    """One call, with all that its checks and its packing gave."""

    cdef Kind kind
    cdef Stream stream
    cdef object subject  # its event, its graph, or its Python function
    cdef Issue issue
    cdef Arguments arguments
    cdef object pointed_to  # by the arguments
    cdef object keep
    cdef tuple operands  # views of its own, since the user may close the buffers
    cdef tuple storages  # of those, as the last enqueue kept them
    cdef Py_ssize_t read
    cdef object label
    cdef object require_open  # raises if the object that its Python function belongs to is closed
    cdef bint unchecked

    cdef int admit(self) except -1:
        """Raise what it would, and enqueue nothing."""
        self.stream.open()
        if self.kind == REPLAY:
            storages_of(self.stream.state, (<Graph>self.subject).open().operands, 1 << 30, None, False)
        elif self.kind == WAIT or self.kind == RECORD:
            (<Event>self.subject).open()
        elif self.require_open is not None:
            self.require_open()
        storages_of(self.stream.state, self.operands, self.read, None, False)
        return 0

    cdef bint needs_python(self) except -1:
        if observed or self.kind == IN_PYTHON:
            return True
        if self.kind == REPLAY:
            return (<Graph>self.subject).open().launch is not None
        if self.kind == WAIT:
            return (<Event>self.subject).capture is not None
        return self.kind == RECORD and (<Event>self.subject).awaited

    cdef int enqueue_alone(self) except -1:
        if self.kind == IN_PYTHON:
            self.subject()
        elif self.kind == REPLAY:
            replay(self.stream, self.subject)
        elif self.kind == WAIT:
            self.stream.wait(self.subject)
        elif self.kind == RECORD:
            self.stream.record(self.subject)
        else:
            enqueue(self.stream, self.issue, &self.arguments, self.operands, self.read, self.label, self.keep)
        return 0


@cython.final
cdef class PreparedSequence(Closeable):
    """Operations that are checked once, and then enqueued again by one call that releases the GIL once.

    The constructor calls `work(*args)`. The operations that this thread makes in it run as usual, on any
    streams, and the sequence keeps them with their streams, events, graphs and operands. It goes on using a
    tensor's old memory after `tensor.data` is assigned. `len(sequence)` counts the operations.

    Args:
        work: A plain function that enqueues work. Without one, the sequence is empty.
        *args: Its arguments.

    Raises:
        CaptureError: `work` did what cannot be repeated: a host wait, a copy between a buffer and a host
            array, an operation on a GPU array whose framework is on another stream, a capture, or a call of
            another sequence, a `Transferer`, a prefetcher or a solver. The earlier operations have run.

    Examples:
        >>> source, target = device.pinned(1, "int32"), device.empty(1, "int32")
        >>> sequence = cb.PreparedSequence(stream.copy, target, source)
        >>> stream.synchronize()
        >>> source.numpy()[0] = 7
        >>> sequence.enqueue()
        >>> stream.download(target).tolist()
        [7]
    """

    cdef list operations, streams
    cdef bint closed
    cdef object __weakref__

    def __cinit__(self, *args, **named):
        self.clear()

    def __init__(self, work=..., *args):
        if work is ...:
            return
        if not callable(work):
            raise TypeError(f"a PreparedSequence takes a function that enqueues work, not {work!r}")
        refuse_in_sequence(ANOTHER)
        if isinstance(call_within(self, work, args), (GeneratorType, CoroutineType)):
            raise TypeError("a PreparedSequence takes a plain function, since a generator has not run yet")

    cdef inline list open(self):
        if self.closed:
            refuse_closed(self)
        return self.operations

    cdef add(self, Operation operation):
        self.operations.append(operation)
        add_streams(self.streams, [operation.stream])

    def extend(self, PreparedSequence other not None):
        """Append another sequence's operations, without enqueuing them.

        Args:
            other: The sequence, which stays as it is.

        Raises:
            Closed: Either sequence is closed.
        """
        self.open().extend(other.open())
        add_streams(self.streams, other.streams)

    cpdef clear(self):
        """Drop all operations. Pending work keeps its memory. Never waits."""
        self.operations, self.streams = [], []

    def close(self):
        """Drop all operations, and refuse any further use. Never waits."""
        self.closed = True
        self.clear()

    def __len__(self):
        return len(self.operations)

    def enqueue(self, *others, poll=()):
        """Enqueue the operations again, with the same addresses and scalars.

        It waits only where the single calls would. These operations run their Python again, and so release
        the GIL again: `Blas`, `Random`, `submit`, collectives outside a graph, a `Recorder`'s replays, copies
        between two devices or two pinned buffers, and strided or scattered copies that use the copy engines.
        An error that is not listed below, such as a failed communicator's, leaves the earlier operations
        enqueued. A sequence with collectives cannot be enqueued inside a group.

        Args:
            *others: Sequences to enqueue after this one, in the same call.
            poll: Events to query afterwards, so that `done` needs no driver call for one that has finished.

        Raises:
            Closed: A sequence, stream, event, graph, `Blas` or `Random` is closed, or an operand's workspace
                cycle has ended. Nothing is enqueued, unless that operand is a collective's.
            CaptureError: One of the streams is capturing.
        """
        refuse_in_sequence(ANOTHER)
        cdef list operations = [], streams = []  # no slices, under which a finalizer could free the originals
        operations.extend(self.open())
        streams.extend(self.streams)
        cdef tuple events = tuple(poll) if type(poll) is tuple or hasattr(poll, "__iter__") else (poll,)
        for other in others:
            if type(other) is not PreparedSequence:
                raise TypeError(f"enqueue takes PreparedSequences, not {type(other).__name__}")
            operations.extend((<PreparedSequence>other).open())
            add_streams(streams, (<PreparedSequence>other).streams)
        for event in events:
            if type(event) is not Event:
                raise TypeError(f"poll takes Events, not {type(event).__name__}")
        enqueue_all(operations, streams, () if observed else events)

    def __reduce__(self):
        raise TypeError(f"{self} cannot be pickled or copied: use `extend`")

    def __repr__(self):
        return f"PreparedSequence({len(self.operations)} operations)"


cdef inline int add_streams(list streams, list more) except -1:
    for stream in more:
        for known in streams:
            if known is stream:
                break
        else:
            streams.append(stream)
    return 0


# Keeping calls

cdef call_within(PreparedSequence sequence, call, tuple args):
    """Or outside any. It is no `with` block, which Ctrl-C could leave open."""
    thread = PyThread_get_thread_ident()
    outer = being_prepared.pop(thread, None)
    try:
        if sequence is not None:
            being_prepared[thread] = sequence
        return call(*args)
    finally:
        being_prepared.pop(thread, None)
        if outer is not None:
            being_prepared[thread] = outer


cdef inline PreparedSequence sequence_of_thread():
    return being_prepared.get(PyThread_get_thread_ident()) if being_prepared else None


cpdef int refuse_in_sequence(str what, str remedy="") except -1:
    if sequence_of_thread() is not None:
        raise CaptureError(f"{what} cannot be in a prepared sequence{remedy}")
    return 0


cdef Operation keep_call(Kind kind, Stream stream, subject):
    """None unless this thread is preparing a sequence."""
    cdef PreparedSequence sequence = sequence_of_thread()
    if sequence is None:
        return None
    cdef Operation it = Operation.__new__(Operation)
    it.kind, it.stream, it.subject, it.operands = kind, stream, subject, ()
    it.unchecked = observers.this_thread.unchecked
    sequence.add(it)
    return it


cdef int keep_enqueued(
    Stream stream, Issue issue, void* arguments, tuple operands, Py_ssize_t read, label, keep
) except -1:
    if issue != NULL and issue != issue_copy and issue != issue_fill and issue != issue_launch:
        return 0 if issue == issue_replay else refuse_in_sequence("this call")
    cdef Operation it = keep_call(KEEP, stream, None)
    if it is None:
        return 0
    it.issue, it.operands, it.read, it.label, it.keep = issue, views_of(operands), read, label, keep
    cdef bytes packed
    if issue == issue_copy:
        it.kind, it.arguments.copy = COPYING, (<Copy*>arguments)[0]
    elif issue == issue_fill:
        it.kind, it.arguments.fill = FILLING, (<Fill*>arguments)[0]
        it.pointed_to = packed = it.arguments.fill.pattern[: it.arguments.fill.width]
        it.arguments.fill.pattern = packed
    elif issue == issue_launch:
        it.kind, it.arguments.launch = LAUNCH, (<cb_launch*>arguments)[0]
        packed = it.arguments.launch.arguments[: it.arguments.launch.nbytes]
        twin = views_of(<object>it.arguments.launch.twin)
        it.arguments.launch.arguments, it.arguments.launch.twin = packed, <void*>twin
        it.pointed_to = packed, twin
    return 0


cdef views_of(given):
    if type(given) is tuple:
        return tuple([views_of(each) for each in <tuple>given])
    return (<Buffer>given).over((<Buffer>given).open()) if type(given) is Buffer else given


cdef list buffers_in(given):
    if type(given) is tuple:
        return [buffer for each in <tuple>given for buffer in buffers_in(each)]
    return [given] if type(given) is Buffer else []


def as_one_operation(Stream stream, call, *args, require_open=None):
    """Call a function that enqueues work. A sequence calls it again, and keeps none of its own calls.

    Before the sequence enqueues anything, it checks the buffers in `args` and calls `require_open()`.
    """
    if sequence_of_thread() is None:
        return call(*args)
    again = partial(call, *views_of(args))
    call_within(None, again, ())
    cdef Operation it = keep_call(IN_PYTHON, stream, again)
    it.operands, it.require_open = tuple(buffers_in(again.args)), require_open
    it.read = len(it.operands)


# Enqueueing them again

cdef int enqueue_all(list operations, list streams, tuple events) except -1:
    cdef Py_ssize_t start = 0, at
    cdef Operation operation
    for at in range(len(operations)):
        if (<Operation>operations[at]).needs_python():
            if not start:
                for operation in operations:
                    operation.admit()
            enqueue_together(operations[start:at], None if start else streams, ())
            operation = <Operation>operations[at]
            with observers.unchecked() if operation.unchecked else UNTRACED:
                operation.enqueue_alone()
            start = at + 1
    return enqueue_together(operations[start:], None if start else streams, events)


cdef struct DriverCall:
    Kind kind
    const cb_backend* table
    uintptr_t context, stream, handle
    const Arguments* arguments
    int code


cdef int make_calls(DriverCall* calls, Py_ssize_t count, Py_ssize_t* made) except -1 nogil:
    """Up to the first that fails, which counts as made. A poll's failure is for the program's own wait."""
    cdef DriverCall* it
    cdef const Arguments* given
    while made[0] < count:
        it = calls + made[0]
        given = it.arguments
        made[0] += 1
        if it.kind == CHECK_CAPTURE:
            it.code = it.table.capturing(it.context, it.stream)
        elif it.kind == WAIT:
            it.code = it.table.wait(it.context, it.stream, it.handle)
        elif it.kind == RECORD:
            it.code = it.table.record(it.context, it.stream, it.handle)
        elif it.kind == COPYING:
            it.code = it.table.copy(it.context, it.stream, given.copy.dst, given.copy.src, given.copy.nbytes)
        elif it.kind == FILLING:
            it.code = it.table.fill(
                it.context, it.stream, given.fill.dst, given.fill.pattern, given.fill.width, given.fill.count
            )
        elif it.kind == LAUNCH:
            it.code = it.table.launch(it.context, it.stream, &given.launch)
        elif it.kind == REPLAY:
            it.code = it.table.replay(it.context, it.stream, it.handle)
        elif it.kind == POLL:
            it.code = it.table.poll_event(it.context, it.handle, 0, True)
        else:
            it.code = 0
        if it.code and it.kind != POLL:
            break
    return 0


cdef int make_calls_in_context(DriverCall* calls, Py_ssize_t count, Py_ssize_t* made) except -1 nogil:
    """On a thread without the GPU's context, each copy and launch would push and pop it."""
    cdef int mode
    cdef bint entered = calls.table.enter != NULL and not calls.table.enter(calls.context, &mode)
    try:
        return make_calls(calls, count, made)
    finally:
        if entered:
            calls.table.leave(mode)


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class Planned:
    """What one of the back end's calls needs alive while it is made, and what follows from it."""

    cdef DriverCall call
    cdef StreamState state
    cdef object subject, handle_owner
    cdef Resource stream_owner
    cdef tuple kept, operands
    cdef Py_ssize_t read
    cdef Py_ssize_t number  # of the stream's operations, the collectives or the recordings before it

    cdef inline bint records_event(self) noexcept:
        """One of the program's, and not the one behind a collective."""
        return self.call.kind == RECORD and type(self.subject) is Event


cdef Planned plan(list planned, Kind kind, DeviceState home, Stream stream, subject, Resource event):
    cdef Planned it = Planned.__new__(Planned)
    it.call.kind, it.call.table, it.call.context, it.call.code = kind, home.table, home.context, -1
    it.subject, it.handle_owner, it.call.handle = subject, event, 0 if event is None else event.handle
    if stream is not None:
        it.stream_owner, it.state, it.call.stream = stream.open(), stream.state, stream.state.handle
    planned.append(it)
    return it


cdef inline bint are_unchanged(tuple kept) except -1:
    """Whether what `storages_of` gave is sure to pass it again."""
    cdef Storage each
    if kept is None:
        return False
    for at in range(len(kept) - 1):
        each = <Storage>kept[at]
        if each is not None and (each.fault is not None or each.resizable is not None):
            return False
    return True


cdef int plan_operation(list planned, Operation operation) except -1:
    cdef Stream stream = operation.stream
    cdef StreamState state = stream.state
    cdef Event event
    cdef Planned it
    if operation.kind == WAIT or operation.kind == RECORD:
        event = <Event>operation.subject
        resource = event.open()
        if event.work is not None:  # or nothing has recorded it, not even the sequence
            it = plan(planned, operation.kind, state.owner, stream, event, resource)
            it.number = state.sequence_number()
        return 0
    it = plan(planned, operation.kind, state.owner, stream, operation, None)
    if operation.kind != REPLAY:
        it.call.arguments, it.operands, it.read = &operation.arguments, operation.operands, operation.read
        if not are_unchanged(operation.storages):
            is_work = operation.kind != KEEP
            operation.storages = storages_of(state, it.operands, it.read, operation.keep, is_work)
        it.kept = operation.storages
        return 0
    cdef Graph graph = <Graph>operation.subject
    cdef Executable executable = graph.open()
    it.handle_owner, it.call.handle = executable, executable.handle
    it.operands, it.read = executable.operands, executable.read
    if not are_unchanged(executable.storages):
        executable.storages = storages_of(state, it.operands, it.read, executable.kept, True)
    it.kept = executable.storages
    for collective in state.events_for(graph.issuers) if graph.issuers else ():
        it = plan(planned, RECORD, state.owner, stream, collective, (<tuple>collective)[3])
        it.number = (<PendingCollectives>(<tuple>collective)[2]).issued
    return 0


cdef int plan_poll(list planned, Event event) except -1:
    """And those of the collectives before it that `done` would ask about."""
    cdef WorkHandle handle
    if event.resource is None or event.work is None or event.capture is not None or event.passed:
        return 0
    plan(planned, POLL, event.home, None, event, event.open()).number = event.recordings
    for handle in event.work.values():
        if not handle.is_superseded() and (behind := handle.pending.event_behind(handle.number)) is not None:
            plan(planned, POLL, handle.pending.home, None, handle, behind)
    return 0


cdef int enqueue_together(list operations, list streams, tuple events) except -1:
    """`streams` are those to refuse if they are capturing."""
    cdef list planned = []
    cdef Stream stream
    for stream in streams or ():
        plan(planned, CHECK_CAPTURE, stream.state.owner, stream, None, None)
    for operation in operations:
        plan_operation(planned, <Operation>operation)
    for event in events:
        plan_poll(planned, <Event>event)
    cdef Py_ssize_t count = len(planned), made = 0, at
    if not count:
        return 0
    cdef DriverCall* calls = <DriverCall*>malloc(count * sizeof(DriverCall))
    if calls == NULL:
        raise MemoryError
    for at in range(count):
        calls[at] = (<Planned>planned[at]).call
    try:
        with nogil:
            make_calls_in_context(calls, count, &made)
    except WorkFailed:
        if calls[made - 1].kind != POLL:
            raise
    finally:
        for at in range(made):
            (<Planned>planned[at]).call.code = calls[at].code
        free(calls)
        note_made(planned, made)
    cdef Planned it = <Planned>planned[made - 1]
    if it.call.kind == CHECK_CAPTURE and it.call.code == CB_CAPTURING:
        raise CaptureError(f"a prepared sequence cannot be captured in a graph, and {it.state} is capturing")
    if it.call.code and it.call.kind != POLL:
        check(it.call.code, DRIVER_CALLS[it.call.kind])
    for it in planned:
        if it.kept is not None:
            it.state.count_operation()
    return 0


cdef int note_made(list planned, Py_ssize_t made) except -1:
    """As the single calls do. Memory first, since the rest may run Python, and so be cut short."""
    cdef Planned it, replayed = None
    cdef Py_ssize_t at
    cdef bint alone = True  # whether no other thread has added to a stream meanwhile
    for it in planned:
        if it.records_event() and it.number != it.state.sequence_number():
            alone = False
    for at in range(made):
        it = <Planned>planned[at]
        if it.kept is not None:
            it.state.hold_operands(it.kept, it.operands, it.read)
        elif alone and it.records_event():
            it.number = it.state.sequence_number()
    cdef dict added = None  # by PendingCollectives, how many these calls have
    for at in range(made):
        it = <Planned>planned[at]
        if it.call.code:
            continue
        if it.call.kind == WAIT:
            it.state.inherit((<Event>it.subject).work or NO_WORK)
            add_reports(it.state, (<Event>it.subject).reports)
        elif it.call.kind == POLL:
            note_passed(it)
        elif it.records_event():
            (<Event>it.subject).note_recorded(it.state, it.number)
        elif it.call.kind == RECORD:
            pending, added = (<tuple>it.subject)[2], added or {}
            it.state.add_collective(<tuple>it.subject, it.number + added.get(pending, 0))
            added[pending] = added.get(pending, 0) + 1
            note_marks(<Executable>replayed.handle_owner, it.state)
        elif it.call.kind == LAUNCH and type(it.kept[-1]) is ReportWriter:
            note_use(it.state, (<ReportWriter>it.kept[-1]).report)
        elif it.call.kind == REPLAY:
            replayed = it
            note_marks(<Executable>it.handle_owner, it.state)
    return 0


cdef int note_passed(Planned it) except -1:
    if type(it.subject) is not Event:
        (<WorkHandle>it.subject).pending.note_finished((<WorkHandle>it.subject).number)
    elif (<Event>it.subject).recordings == it.number:
        (<Event>it.subject).passed = True
    return 0
