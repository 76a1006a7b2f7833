# The one path of every operation: copies, fills, launches, replays, collectives and libraries' calls.
# Keep-alive, pending collectives and the observers hang here.

# Makes the back end's call, with arguments in whatever form it and its operation share.
ctypedef int (*Issue)(StreamState state, void* arguments) except -1


cdef int enqueue(
    Stream stream, Issue issue, void* arguments, tuple operands, Py_ssize_t read, label, keep=None,
    dict issuers=None,
) except -1:
    """The first `read` operands are only read, and the others are written. Each is a buffer or None.

    `label` is the operation's name and kind, for the observers, or None if they are told in another way.
    """
    cdef Resource resource = stream.open()  # held, since another thread may close the stream
    cdef StreamState state = stream.state
    cdef tuple kept = storages_of(state, operands, read, keep, issue != NULL)
    # Nothing runs in a capture.
    cdef list events = state.events_for(issuers) if issuers and not stream.is_capturing() else None
    if observed and label is not None:
        sides = [[each for each in side if each is not None] for side in (operands[:read], operands[read:])]
        with observers.operation(label[0], label[1], {state: sides}):
            issue_and_keep(state, issue, arguments, kept, operands, read, label, issuers, events)
    else:
        issue_and_keep(state, issue, arguments, kept, operands, read, label, issuers, events)
    if type(keep) is ReportWriter and state.capture is None:
        note_use(state, (<ReportWriter>keep).report)
    if being_prepared:
        keep_enqueued(stream, issue, arguments, operands, read, label, keep)
    state.count_operation()
    resource = None
    return 0


cdef inline int issue_and_keep(
    StreamState state, Issue issue, void* arguments, tuple kept, tuple operands, Py_ssize_t read, label,
    dict issuers, list events,
) except -1:
    try:
        if issue != NULL:
            issue(state, arguments)
    finally:  # a call that Ctrl-C or an error cut short may have enqueued something
        if state.capture is not None:
            state.capture.add(kept, operands, read, label, issuers)
        else:
            state.hold_operands(kept, operands, read)
            if events:
                for collective in events:
                    state.add_collective(<tuple>collective, -1)
    return 0


cdef inline tuple storages_of(StreamState state, tuple operands, Py_ssize_t read, keep, bint is_work):
    """And then `keep`. Another thread may close a buffer, but cannot take these away."""
    cdef Py_ssize_t count = len(operands), at
    cdef tuple kept = PyTuple_New(count + 1)
    cdef Buffer buffer
    cdef Storage storage, checked = None
    for at in range(count):
        buffer = operands[at]
        storage = None if buffer is None else buffer.open()
        put(kept, at, storage)
        if storage is not None and (storage.foreign or not storage.writable):
            admit_foreign(state, buffer, storage, at >= read, is_work and storage is not checked)
            checked = storage
    put(kept, count, keep)
    return kept


cdef inline int admit_foreign(
    StreamState state, Buffer buffer, Storage storage, bint written, bint checking
) except -1:
    if written and not storage.writable:
        require_writable(buffer)
    if storage.resizable is not None and checking:
        if storage.enqueued:  # or it has only just been taken
            storage_in_place(buffer)
        if not state.owner.is_gpu:  # where freed memory would crash the process
            state.owner.backend.submit(state.handle, partial(storage_in_place, buffer.over(storage)))
    storage.enqueued = True
    return 0


cdef inline void put(tuple new, Py_ssize_t at, item) noexcept:
    Py_INCREF(item)
    PyTuple_SET_ITEM(new, at, item)


cpdef int touch(Stream stream, tuple reads, tuple writes, dict issuers=None) except -1:
    """Keep operands as an operation would."""
    return enqueue(stream, NULL, NULL, reads + writes, len(reads), None, None, issuers)


cdef int issue_call(StreamState state, void* arguments) except -1:
    call, args = <tuple>arguments
    call(state.handle, *args)
    return 0


cpdef enqueue_call(Stream stream, call, args, reads=(), writes=(), label=None, keep=None, dict issuers=None):
    """For an operation that Python makes, as `call(handle, *args)`. Its operands are buffers.

    `label` is its name and kind, for the observers. `issuers` has the name of each one's collective.
    """
    refuse_in_sequence("this call")  # unless it is part of `as_one_operation`
    cdef tuple arguments = (call, args)
    operands = tuple(reads) + tuple(writes)
    enqueue(stream, issue_call, <void*>arguments, operands, len(reads), label, keep, issuers)


cpdef Buffer scratch(Stream stream, shape, dtype):
    """Device memory for the inside of an operation."""
    refuse_foreign_capture(stream)
    return stream.state.owner.empty(shape, dtype, stream)


cpdef int refuse_foreign_capture(Stream stream) except -1:
    """For an operation with memory of its own, which the caller could not keep alive for the replays."""
    if stream.state.capture is None and stream.is_capturing():
        raise CaptureError(
            "this call needs memory of its own, which another framework's graph would not keep alive: "
            "capture with stream.capture(), or with stream.capture(by=...)"
        )
    return 0
