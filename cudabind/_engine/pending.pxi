# Lets a communicator fail the waits that stand behind its collectives, for as long as those are in doubt.
#
# Pending work is a dict, with the latest WorkHandle of each PendingCollectives.
# It is replaced rather than changed, so that streams and events can share it.

cdef Py_ssize_t UNPOLLED = 32  # collectives whose events pile up before `add` looks at them
cdef dict NO_WORK = {}


cdef inline int drop_first(list items, Py_ssize_t count) except -1:
    """`del items[:count]` makes a slice, which may run the collector, and so code that changes the list."""
    return PyList_SetSlice(items, 0, count, NULL)


@cython.final
cdef class PendingCollectives:
    """One issuer's collectives on one stream, which finish in the order of their numbers.

    Any thread may poll it. Its stream adds to it.
    """

    cdef DeviceState home
    cdef object stream  # its identity
    cdef Py_ssize_t issued, finished, succeeded
    cdef double moved  # when one was last seen to finish
    cdef list events, operations  # of those after `finished`: the event behind each, and its name
    cdef list spare_events
    cdef object __weakref__

    def __cinit__(self, StreamState stream):
        self.home, self.stream = stream.owner, stream.identity
        self.events, self.operations, self.spare_events = [], [], []

    cdef Py_ssize_t add(self, Resource event, str operation, Issuer issuer) except -1:
        """`event` has been recorded behind the collective. Returns its number."""
        cdef Py_ssize_t number = self.issued + 1
        self.events.append(event)
        self.operations.append(operation)
        self.issued = number
        if not number % UNPOLLED:
            self.reach(number - UNPOLLED // 2, 0)  # which has likely finished, so that one query does
            if issuer.is_sound():
                self.succeeded = self.finished
        return number

    def oldest(self):
        """The number and name of the first that has not been seen to finish. Asks nothing of the device."""
        return (self.finished + 1, self.operations[0]) if self.operations else None

    cdef inline Resource event_behind(self, Py_ssize_t number):
        """None once that one has been seen to finish."""
        return self.events[number - self.finished - 1] if number > self.finished else None

    cdef bint reach(self, Py_ssize_t number, double seconds) except -1:
        """Whether the stream has passed this one. Takes note of the earlier ones too."""
        cdef Py_ssize_t last = number if self.has_passed(number, seconds) else self.finished
        while last < number - 1 and self.has_passed(last + 1, 0):
            last += 1
        self.note_finished(last)
        return self.finished >= number

    cdef int note_finished(self, Py_ssize_t last) except -1:
        if last > self.finished:
            self.moved = running_time()
        cdef Py_ssize_t count = last - self.finished, at  # only now, since another thread may be quicker
        if count > 0:
            for at in range(count):
                self.spare_events.append(self.events[at])
            drop_first(self.events, count)
            drop_first(self.operations, count)
            self.finished = last
        return 0

    cdef bint has_passed(self, Py_ssize_t number, double seconds) except -1:
        cdef Resource event = self.event_behind(number)
        return event is None or self.home.has_passed(event, seconds)


@cython.final
@cython.freelist(16)
cdef class WorkHandle:
    """One collective. It travels to the events and streams that are ordered after it."""

    cdef readonly PendingCollectives pending
    cdef readonly object issuer
    cdef readonly str operation
    cdef Py_ssize_t number
    cdef bint reported  # whether the stream that has it has raised its failure

    cdef inline bint has_succeeded(self) except -1:
        return self.number <= self.pending.succeeded

    cdef inline bint is_superseded(self) noexcept:
        """Whether its stream has a later one, whose success will stand for this one's."""
        return self.number < self.pending.issued and not self.reported

    cdef WorkHandle as_reported(self, bint reported):
        return new_handle(self.pending, self.number, self.issuer, self.operation, reported)

    cpdef bint poll(self, double seconds) except -1:
        return self.pending.reach(self.number, seconds)

    cpdef check(self, double waited=0.0):
        """The time counts against the oldest unfinished collective, from when the one before it finished."""
        if self.has_succeeded():
            return
        cdef PendingCollectives pending = self.pending
        # Polled first: an abort drains the stream too, and leaves garbage where the results should be.
        finished = self.poll(0)
        if finished and not self.reported and (<Issuer>self.issuer).is_sound():
            pending.succeeded = max(pending.succeeded, self.number)
            return
        oldest = None if finished else pending.oldest()
        operation = oldest[1] if oldest else self.operation
        stalled = 0 if finished else min(waited, running_time() - pending.moved)
        if not self.reported:
            if self.issuer.check(operation, stalled) and finished:
                pending.succeeded = max(pending.succeeded, self.number)
        elif stalled > self.issuer.timeout:
            self.issuer.check(operation, stalled)


cdef WorkHandle new_handle(
    PendingCollectives pending, Py_ssize_t number, issuer, str operation, bint reported
):
    cdef WorkHandle handle = WorkHandle.__new__(WorkHandle)
    handle.pending, handle.number, handle.issuer = pending, number, issuer
    handle.operation, handle.reported = operation, reported
    return handle


cpdef check_work(dict work, double waited=0.0):
    """Raise if any of it has failed, or has taken too long."""
    cdef WorkHandle handle
    for handle in work.values():
        handle.check(waited)


cdef bint spoils_nothing(dict work) except -1:
    """For an event that has passed: whether that is sure without a query for each collective."""
    cdef WorkHandle handle
    for handle in work.values():
        if not (handle.has_succeeded() or (handle.is_superseded() and (<Issuer>handle.issuer).is_sound())):
            return False
    return True


cdef bint covers(dict work, dict known) except -1:
    """Whether merging the two would give `work`."""
    cdef WorkHandle handle, newer
    for handle in known.values():
        newer = work.get(handle.pending)
        if newer is None or newer.number <= handle.number or newer.reported:
            return False
    return True


cdef bint adds_to(dict known, dict work) except -1:
    """Whether any of the work is in doubt, and later than all that is known."""
    cdef WorkHandle handle, own
    for handle in work.values():
        if not handle.has_succeeded():
            own = known.get(handle.pending)
            if own is None or own.number < handle.number:
                return True
    return False


cdef dict merge_work(dict first, dict second):
    cdef WorkHandle handle, older
    merged = {handle.pending: handle for handle in first.values() if not handle.has_succeeded()}
    for handle in second.values():
        if not handle.has_succeeded():
            older = merged.get(handle.pending)
            if older is None:
                merged[handle.pending] = handle
            elif older.number < handle.number:
                merged[handle.pending] = handle.as_reported(older.reported and handle.reported)
    return merged
