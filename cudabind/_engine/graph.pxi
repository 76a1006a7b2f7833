# What a capture collects, the graph that it becomes, and replays.

@cython.final
cdef class Capture:
    """What has gone into a graph so far. It holds operands in place of the capturing streams."""

    cdef readonly Graph graph  # None once the capture has ended
    cdef readonly object thread
    cdef readonly dict reads, writes  # views of its own, since the user may close the buffers
    cdef readonly list marks
    cdef public object history  # the race checker's
    cdef dict issuers
    cdef list kept, names, streams

    def __init__(self, Graph graph not None):
        self.graph, self.thread = graph, threading.get_ident()
        self.clear()

    cdef clear(self):
        self.reads, self.writes, self.issuers, self.history = {}, {}, {}, None
        self.kept, self.marks, self.names, self.streams = [], [], [], []

    cdef add(self, tuple kept, tuple operands, Py_ssize_t read, label, dict issuers):
        cdef Buffer buffer
        for at, buffer in enumerate(operands):
            if buffer is not None:
                views = self.reads if at < read else self.writes
                extent = buffer.layout.nbytes if buffer.layout.gaps is None else buffer.layout
                views[kept[at], buffer.address, extent] = buffer.over(kept[at])
        self.kept.append(kept[-1])
        self.names += label[:1] if label else (issuers or NO_WORK).values()
        for issuer, operation in (issuers or NO_WORK).items():
            self.issuers.setdefault(issuer, f"a replay of {operation}")

    def finish(self, Resource owner not None, body, launch=None):
        """Make the graph replayable: by the back end from `body`, or else as `launch(stream_handle)`."""
        cdef Executable it = Executable.__new__(Executable)
        it.owner, it.body, it.launch = owner, body, launch
        it.handle = body if type(body) is int else <uintptr_t><void*>body
        it.operands, it.read = (*self.reads.values(), *self.writes.values()), len(self.reads)
        it.kept, it.marks, it.history = self.kept, self.marks, self.history
        it.reports = tuple({each.report for each in self.kept if type(each) is ReportWriter})
        it.summary = ", ".join([name + f" x {n}" * (n > 1) for name, n in Counter(self.names).items()])
        self.graph.issuers = self.issuers
        if not self.graph.closed:
            self.graph.executable = it

    def end(self):
        cdef Stream stream
        for stream in self.streams:
            stream.state.leave_capture()
        self.graph = None
        self.clear()  # events go on referring to a capture, and must not keep its contents alive


@cython.final
cdef class Executable:
    cdef Resource owner
    cdef object body, launch, history
    cdef uintptr_t handle  # of the body
    cdef tuple operands, reports
    cdef tuple storages  # of the operands, as the last sequence kept them
    cdef Py_ssize_t read
    cdef list kept, marks
    cdef str summary  # for traces


@cython.final
cdef class Graph(Closeable):
    """Work that `Stream.capture` recorded, for `Stream.replay`. It keeps all that it captured alive."""

    cdef readonly object device
    cdef readonly dict nodes
    cdef Executable executable
    cdef dict issuers
    cdef bint closed
    cdef object __weakref__

    def __init__(self, device):
        self.device, self.issuers, self.nodes = device, NO_WORK, {}

    cdef Executable open(self):
        # A failure closes the graph soon after, and is the more useful thing to hear of.
        for issuer, operation in self.issuers.items():
            if (<Issuer>issuer).failure is not None or self.executable is None:
                issuer.check(operation, 0)
        if self.closed:
            refuse_closed(self)
        if self.executable is None:
            raise CaptureError(f"{self} cannot be replayed, since its capture has not finished")
        return self.executable

    @property
    def handle(self):
        """The `CUgraphExec`, valid until the graph is closed or dropped. None if another framework has it.

        A launch through the handle keeps nothing alive, so keep the graph until that work is done.
        """
        cdef Executable it = self.open()
        return None if it.body is None else it.owner.value

    def close(self):
        """Release the graph (`cuGraphExecDestroy`). Replays in flight keep their memory. Never waits."""
        self.closed, self.executable = True, None
        device_state(self.device).resources.collect()

    def __repr__(self):
        return f"Graph(on {self.device})"


def is_open_graph(Graph graph not None):
    return not graph.closed


cdef int issue_replay(StreamState state, void* arguments) except -1:
    cdef Executable it = <Executable>arguments
    if it.launch is not None:
        if (handle := it.launch(state.handle)) is not None:  # which is all that it does
            it.handle, it.launch = handle, None
        return 0
    cdef const cb_backend* table = state.owner.table
    cdef uintptr_t context = state.owner.context, stream = state.handle, graph = it.handle
    with nogil:
        code = table.replay(context, stream, graph)
    return check(code, "cuGraphLaunch")


cdef int replay(Stream stream, given) except -1:
    if type(given) is not Graph:
        raise TypeError(f"replay takes a Graph, not {type(given).__name__}")
    cdef Graph graph = <Graph>given
    cdef StreamState state = stream.state
    cdef Event mark
    if graph.device is not state.owner.device:
        raise ValueError(f"device mismatch: {stream} cannot replay {graph}")
    stream.open()
    state.refuse_capture("a replay")
    cdef Executable it = graph.open()
    # The executable is not kept: the driver lets replays finish, and NCCL cannot abort until it is gone.
    if observed:
        clocks, span = observers.replay(state, it.operands, it.history, len(it.marks), it.summary)
        with span:
            enqueue(stream, issue_replay, <void*>it, it.operands, it.read, None, it.kept, graph.issuers)
        for mark, clock in zip(it.marks, clocks):
            mark.clock = clock
    else:
        enqueue(stream, issue_replay, <void*>it, it.operands, it.read, None, it.kept, graph.issuers)
    if being_prepared:
        keep_call(REPLAY, stream, graph)
    return note_marks(it, state)


cdef int note_marks(Executable it, StreamState state) except -1:
    cdef Event mark
    for report in it.reports:
        note_use(state, <RowReport>report)
    for mark in it.marks:  # the graph's own collectives may come before it
        mark.reports = state.reports
        mark.passed, mark.recordings, mark.work = False, mark.recordings + 1, state.work
    return 0
