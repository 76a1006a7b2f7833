# A stream's bookkeeping: what its pending work keeps alive, and which collectives that work stands behind.

cdef int BATCH = 256  # operations that one marker event covers

# Rooted here rather than in the Stream, so that dropping a busy stream frees nothing early.
# It is replaced rather than changed, so that any thread can go through it.
cdef list all_streams = []
cdef object stream_numbers = itertools.count(1)
cdef dict borrowed_numbers = {}


def streams(DeviceState owner=None):
    """The states of all streams, or of one device's."""
    cdef StreamState state
    return [state for state in all_streams if owner is None or state.owner is owner]


cdef list_stream(StreamState state, bint listed):
    global all_streams
    while True:  # making a list may run the collector, and so any code
        before = all_streams
        after = [each for each in before if each is not state] + [state] * listed
        if all_streams is before:
            all_streams = after
            return


def forget_streams():
    """In a forked child, where no stream works and none may be released."""
    global all_streams
    cdef StreamState state
    for state in all_streams:
        state.lock, state.retired = threading.RLock(), True  # its holder may not have come along
    all_streams = []


@cython.final
cdef class Fence:
    """An event behind a stream's work up to a sequence number."""

    cdef Resource event
    cdef Py_ssize_t number


cdef struct HostWrite:  # by an operation, to memory that the host can read
    uintptr_t start, end
    Py_ssize_t number

cdef enum:
    RECENT_WRITES = 4  # places, which a loop can write over and over without a list that grows


@cython.final
cdef class StreamState:
    """What all handles on one stream share. Only another framework's stream has `owners`.

    Operations are added to `held` after they are enqueued, without the lock. So whatever is in `held` at
    some moment is covered by any event recorded later. Sequence numbers count those operations.
    """

    cdef readonly DeviceState owner
    cdef readonly uintptr_t handle
    cdef readonly object number, owners
    cdef readonly str name
    cdef readonly list held  # for each operation, a tuple of its storages and what else it needs
    cdef readonly dict work
    cdef readonly dict reports
    cdef ReportWriter writer
    cdef readonly Capture capture
    cdef readonly Ring ring
    cdef str shown
    cdef object identity  # for those that must not keep it alive
    cdef object lock
    cdef object resource  # a weak reference to what its handles hold
    cdef object by_issuer  # its PendingCollectives
    cdef object told  # by PendingCollectives, the last number whose failure was raised
    cdef object markers  # events, each with a sequence number
    cdef uint64_t bit  # which some other streams have too
    cdef Py_ssize_t released
    cdef int until_reclaim
    cdef bint retired
    cdef Fence before_capture
    cdef HostWrite recent_writes[RECENT_WRITES]
    cdef list earlier_writes  # in the order of their numbers
    cdef Py_ssize_t seen_finished  # by the program's waits for events, which release nothing

    def __repr__(self):
        return self.shown

    @property
    def capturing(self):
        return self.owner.is_capturing(self.handle)

    cpdef int refuse_capture(self, str what) except -1:
        if self.capture is not None:
            raise CaptureError(f"{what} cannot be captured in a graph")
        return 0

    cpdef Stream another_handle(self):
        """A `Stream` that keeps this one alive whatever becomes of the others, unless all are closed."""
        resource = self.resource()
        return None if resource is None else new_stream(self, resource)

    cpdef bint is_destroyed(self) except -1:
        owners = self.owners
        return self.retired or (owners is not None and owners.have_let_go())

    # What pending work keeps alive

    cdef inline Py_ssize_t sequence_number(self) except -1:
        return self.released + len(self.held)

    cpdef hold(self, tuple kept):
        """Keep storages, and anything else, until the work so far is done."""
        self.held.append(kept)
        for each in kept:
            if type(each) is Storage:
                (<Storage>each).held_by |= self.bit

    cdef inline int hold_operands(self, tuple kept, tuple operands, Py_ssize_t read) except -1:
        cdef Buffer buffer
        cdef Py_ssize_t at
        self.hold(kept)
        for at in range(read, len(operands)):
            buffer = <Buffer>operands[at]
            if buffer is not None and (buffer.pinned or not self.owner.is_gpu):
                self.note_write(buffer.address + buffer.layout.low, buffer.address + buffer.layout.high)
        return 0

    cdef int note_write(self, uintptr_t start, uintptr_t end) except -1:
        """It takes the place of an earlier write to the same bytes, or else that of the oldest."""
        cdef HostWrite* place = self.recent_writes
        cdef int at
        for at in range(RECENT_WRITES):
            if self.recent_writes[at].start == start and self.recent_writes[at].end == end:
                self.recent_writes[at].number = self.sequence_number()
                return 0
            if self.recent_writes[at].number < place.number:
                place = self.recent_writes + at
        cdef HostWrite oldest = place[0]
        if oldest.number > self.released:
            entry = oldest.start, oldest.end, oldest.number
            if memcmp(place, &oldest, sizeof(HostWrite)):  # making it may run the collector, and so any code
                return self.note_write(start, end)
            self.earlier_writes.append(entry)
        place[0] = HostWrite(start, end, self.sequence_number())
        return 0

    cdef Py_ssize_t writes_up_to(self, Py_ssize_t number) except -1:
        cdef Py_ssize_t count = 0
        while count < len(self.earlier_writes) and <Py_ssize_t>self.earlier_writes[count][2] <= number:
            count += 1
        return count

    cdef bint may_write(self, uintptr_t start, uintptr_t end) except -1:
        """Whether work that is not known to have finished writes any of this host memory."""
        cdef HostWrite it
        cdef Py_ssize_t finished = max(self.released, self.seen_finished), at
        for at in range(RECENT_WRITES):
            it = self.recent_writes[at]
            if it.number > finished and max(it.start, start) < min(it.end, end):
                return True
        for at in range(len(self.earlier_writes) - 1, -1, -1):
            it.start, it.end, it.number = <tuple>self.earlier_writes[at]
            if it.number <= finished:
                break
            if max(it.start, start) < min(it.end, end):
                return True
        return False

    cdef inline int count_operation(self) except -1:
        self.until_reclaim -= 1
        if self.until_reclaim <= 0:
            self.reclaim()
        return 0

    cdef release(self, Py_ssize_t number):
        """Let go of the operations up to a sequence number."""
        if number <= self.released:
            return
        cdef list finished = []  # first, since a slice may run the collector between its look and its copy
        cdef Py_ssize_t at
        with self.lock:
            if number > self.released:
                for at in range(min(number - self.released, len(self.held))):
                    finished.append(self.held[at])
                drop_first(self.held, number - self.released)
                self.released = number
                if self.earlier_writes:
                    drop_first(self.earlier_writes, self.writes_up_to(number))
        del finished  # users' destructors run outside the lock

    cpdef reclaim(self):
        """Let go of finished work, and mark the rest for a later call. Never waits."""
        self.until_reclaim = BATCH
        cdef Py_ssize_t finished = 0
        if self.held:
            with self.lock:
                finished = self.sequence_number() if self.is_destroyed() else self.advance_markers()
            self.release(finished)

    cdef bint is_idle(self) except -1:
        try:
            return self.owner.poll_stream(self.handle, 0)
        except WorkFailed:  # which the program's own waits report
            return True

    cdef Py_ssize_t advance_markers(self) except -1:
        if self.owner.is_capturing(self.handle):
            return 0
        cdef Py_ssize_t number = self.sequence_number(), finished = 0
        markers, idle = self.markers, self.is_idle()
        while markers and (idle or self.owner.has_passed(markers[0][0], 0)):
            finished = markers.popleft()[1]
        if not idle and (markers[-1][1] if markers else max(finished, self.released)) < number:
            event = self.owner.event(False, False)
            self.owner.record(self.handle, event)
            markers.append((event, number))
        return number if idle else finished

    def retire(self, _):
        """Destroy or give back the stream if our work on it is done, and say whether it was."""
        borrowed = self.owners is not None
        if borrowed:  # its owner may keep it busy for ever
            self.reclaim()
        with self.lock:
            if self.held if borrowed else not self.is_idle():
                return False
            self.retired, self.work, self.writer = True, NO_WORK, None
            list_stream(self, False)
            self.by_issuer.clear()
            self.markers.clear()
        if not borrowed:
            self.owner.backend.destroy_stream(self.handle)
        self.release(self.sequence_number())
        self.owner.reports = merge_reports(self.owner.reports, self.reports)
        self.ring.rest(self)
        self.owners = None
        return True

    cdef bint uses(self, Storage storage) except -1:
        cdef Py_ssize_t at, part
        cdef tuple operation
        for at in range(len(self.held) - 1, -1, -1):
            operation = <tuple>self.held[at]
            for part in range(len(operation)):
                if PyTuple_GET_ITEM(operation, part) == <PyObject*>storage:
                    return True
        return False

    # Points in its work

    cpdef Fence fence(self):
        """A point behind all pending work. Safe on any thread, even during a capture."""
        return self.fence_with(self.owner.event())

    cdef Fence fence_with(self, Resource event):
        # The event is got outside the lock, since getting it may reclaim on other streams.
        cdef Fence fence = Fence.__new__(Fence)
        with self.lock:
            if self.before_capture is not None or self.is_destroyed() or self.capturing:
                return self.before_capture
            fence.event, fence.number = event, self.sequence_number()
            self.owner.record(self.handle, event)
            return fence

    cpdef bint passed(self, Fence fence) except -1:
        """Never waits, and never reports a failure."""
        if not self.owner.has_passed(fence.event, 0):
            return False
        self.release(fence.number)
        return True

    cpdef wait_for(self, Fence fence, timeout):
        self.wait_checking(fence, timeout, partial(self.report, self.work))

    def drain(self, timeout, Fence fence=None):
        """Wait for `fence` or all pending work, for an outsider. The owner is still told of a failure."""
        fence = fence or self.fence()
        if fence is not None:
            self.wait_checking(fence, timeout, partial(check_work, self.work))

    def outlast(self, timeout):
        """As `drain`, but waits for work that has failed too, and reports no failure."""
        cdef Fence fence = self.fence()
        if fence is not None:
            waits.wait(partial(self.owner.has_passed, fence.event), timeout, None, self)
            self.release(fence.number)

    cdef wait_checking(self, Fence fence, timeout, check):
        with observers.timed("host wait", "wait", stream=self.name):
            waits.wait(partial(self.owner.poll_event, fence.event), timeout, check, self)
        self.release(fence.number)

    # Captures

    def join_capture(self, Capture capture not None, begin):
        refuse_in_sequence("a capture")
        event = self.owner.event()
        with self.lock:
            self.before_capture, self.capture = self.fence_with(event), capture
            capture.streams.append(new_stream(self, self.resource()))  # not to be destroyed meanwhile
            begin()

    cdef leave_capture(self):
        with self.lock:
            self.before_capture = self.capture = None

    # Collectives

    cdef PendingCollectives pending_of(self, issuer):
        cdef WorkHandle handle
        for handle in self.work.values():  # which is quicker than a weak dict
            if handle.issuer is issuer and handle.pending.stream is self.identity:
                return handle.pending
        return self.by_issuer.get(issuer) or self.by_issuer.setdefault(issuer, PendingCollectives(self))

    cdef list events_for(self, dict issuers):
        """Got before the work is enqueued, since that can be slow or fail."""
        cdef PendingCollectives pending
        cdef list events = []
        for issuer, operation in issuers.items():
            pending = self.pending_of(issuer)
            event = pending.spare_events.pop() if pending.spare_events else self.owner.event()
            events.append((issuer, operation, pending, event))
        return events

    cdef add_collective(self, tuple collective, Py_ssize_t recorded_after):
        """Have the waits behind the work so far check this issuer.

        Its event may have been recorded already, after so many others. If another thread's came between,
        it is recorded again, since the events must be in the order of their numbers.
        """
        cdef PendingCollectives pending
        issuer, operation, pending, event = collective
        self.lock.acquire()  # which is quicker than `with`, and in C as safe
        try:
            if pending.issued != recorded_after:
                self.owner.record(self.handle, event)
            latest = new_handle(pending, pending.add(event, operation, issuer), issuer, operation, False)
            work = {} if len(self.work) == 1 and pending in self.work else merge_work(self.work, NO_WORK)
            work[pending] = latest
            self.work = work
        finally:
            self.lock.release()

    cdef inherit(self, dict work):
        cdef WorkHandle each
        if not adds_to(self.work, work):
            return
        self.lock.acquire()
        try:
            if (told := self.told) is not None:
                work = {it: each for it, each in work.items() if each.number > told.get(it, 0)}
            self.work = work if covers(work, self.work) else merge_work(self.work, work)
        finally:
            self.lock.release()

    def report(self, dict at_start, double waited):
        """A stream tells its owner of a failed collective once, and is usable afterwards."""
        # Another thread may have added a collective since the wait began, or been told of one.
        cdef dict work = at_start if self.work is at_start else merge_work(at_start, self.work)
        cdef WorkHandle each = None
        if not work:
            return
        failed = None
        try:
            for each in work.values():
                each.check(waited)
        except Error:
            failed = each.issuer
            raise
        finally:
            self.prune(failed)

    cdef prune(self, failed):
        cdef WorkHandle each
        with self.lock:
            kept = {}
            for each in self.work.values():
                if each.issuer is failed:
                    self.told = self.told or weakref.WeakKeyDictionary()
                    self.told[each.pending], each = each.number, each.as_reported(True)
                if not (each.has_succeeded() or (each.reported and each.poll(0))):
                    kept[each.pending] = each
            self.work = kept


def adopt_stream(DeviceState owner not None, handle, *, name=None, owners=None):
    """The first handle on a stream. Unless it has `owners`, it is destroyed after the last."""
    cdef StreamState state = StreamState.__new__(StreamState)
    state.owner, state.handle, state.owners, state.number = owner, handle, owners, next(stream_numbers)
    if owners is not None:  # to the observers, it is the same stream however often it is wrapped
        state.number = borrowed_numbers.setdefault((owner, handle), state.number)
    state.bit = 1 << state.number % 64
    state.earlier_writes, state.reports = [], NO_WORK
    state.identity, state.name = object(), name or f"stream {state.number}"
    state.shown = f"Stream({repr(name) if name else state.number}, on {owner.device})"
    state.held, state.work, state.markers, state.until_reclaim = [], NO_WORK, deque(), BATCH
    state.ring, state.lock, state.by_issuer = Ring(), threading.RLock(), weakref.WeakKeyDictionary()
    resource = owner.resources.own(handle, state.retire)
    state.resource = weakref.ref(resource)
    list_stream(state, True)
    return new_stream(state, resource)


cpdef Stream find_stream(DeviceState owner, uintptr_t handle):
    """Another handle on an open stream that cudabind knows by this number."""
    cdef StreamState state
    for state in all_streams:
        if state.handle == handle and state.owner is owner and not state.is_destroyed():
            if (stream := state.another_handle()) is not None:
                return stream
    return None
