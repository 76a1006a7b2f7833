@cython.final
cdef class Event(Closeable):
    """A point in a stream's work (a `CUevent`). Get one from `Device.event` or `Stream.record`.

    An event that was never recorded counts as done, so hand it to another thread only after recording it.
    `await event` waits for its `future`.
    """

    cdef readonly bint timing, blocking
    cdef DeviceState home
    cdef Resource resource
    cdef bint awaited  # by a future, which keeps the recording that it was made for
    cdef bint exposed  # through `handle`, so that others may record it unseen
    # Of the latest recording. Before the first, `work` is None.
    cdef dict work, reports
    cdef Capture capture
    cdef bint passed  # whether a sequence's poll has seen it done
    cdef Py_ssize_t recordings
    cdef StreamState recorder
    cdef Py_ssize_t number  # of an operation of that stream which comes before it
    cdef object clock, source  # for the observers: what it comes after, and its stream's name
    cdef object signal  # if it is shareable: what tells other processes of its recordings
    cdef object __weakref__

    def __init__(self, *args, **named):
        raise TypeError("get an Event from device.event or stream.record")

    @property
    def device(self):
        """The device whose streams can record it."""
        return self.home.device

    @property
    def handle(self):
        """The `CUevent`, for other libraries to wait for or to record. Valid until it is closed or dropped.

        Once it has been read, a `future` of this event may wait for later recordings too.
        """
        cdef DeviceState home = self.home
        self.open()
        if home.is_gpu and not self.exposed:
            if self.work is None:  # one from the pool may hold somebody's earlier recording
                self.resource = home.resources.own(home.create_event(self.timing), home.destroy_event)
                self.resource.handle, self.work = self.resource.value, NO_WORK
            self.exposed, self.awaited, self.passed, self.recorder = True, False, False, None
        return self.open().value

    cdef inline Resource open(self):
        self.home.refuse_forked()
        if self.resource is None:
            refuse_closed(self)
        return self.resource

    cdef int note_recorded(self, StreamState state, Py_ssize_t number) except -1:
        # Dropping the old ones may run any Python code, which must not find the event half changed.
        work, capture, recorder = self.work, self.capture, self.recorder
        self.recorder, self.number = None if self.exposed else state, number
        self.work, self.capture, self.reports = state.work, state.capture, state.reports
        self.passed, self.recordings = False, self.recordings + 1
        if observed:
            self.source, self.clock = state.name, observers.clock_of(state) or self.clock
        work = capture = recorder = None
        return 0

    cdef bint poll(self, double seconds) except -1:
        cdef Resource resource = self.open()
        if self.capture is not None:
            raise CaptureError(f"{self} was recorded in a capture, so the host cannot wait for it")
        cdef StreamState recorder = self.recorder
        cdef Py_ssize_t number = self.number
        if self.work is not None and (faults or not self.passed or self.exposed):
            if not self.home.poll_event(resource, seconds, not self.blocking):
                return False
        if recorder is not None and number > recorder.seen_finished:
            recorder.seen_finished = number
        return True

    def done(self):
        """Whether the work before the latest recording has finished (`cuEventQuery`). Never waits.

        It reports failures of that work, as `synchronize` does.
        """
        cdef dict work = self.work
        done = observers.telling(partial(poll_event, self), self.clock)(0) if observed else self.poll(0)
        if work and self.passed and self.work is work and done and spoils_nothing(work):
            self.work = NO_WORK
        elif work:
            check_work(work)
        return done and not raise_reported(self.reports)

    def synchronize(self, timeout=None):
        """Wait for the work before the latest recording. It polls `cuEventQuery`, so Ctrl-C ends the wait.

        A failure of that work, such as a kernel's fault or an aborted collective, is raised here.

        Args:
            timeout: The most seconds to wait.

        Raises:
            Timeout: The deadline passed. The work goes on.
            Closed: The event was closed, before or during the wait.
            CaptureError: It was recorded in a capture, or a sequence is being prepared.
        """
        cdef dict work = self.work
        refuse_in_sequence("a wait by the host")
        if not (may_skip_loop(work, timeout) and self.poll(SPIN_SECONDS)):
            poll = observers.telling(partial(poll_event, self), self.clock)
            with observers.timed("host wait", "wait", stream=self.source):
                waits.wait(poll, timeout, partial(check_work, work) if work else None, self)
        raise_reported(self.reports)

    def future(self):
        """Return a future for the latest recording. Never waits.

        Closing the event or recording it again does not affect the future, which fails as `synchronize`
        would. One thread completes all futures and runs their callbacks. It polls the oldest event every
        50 microseconds and the others about every millisecond, and sleeps while none is pending. A callback
        that waits for another pending one without a timeout raises `Error`. Futures pending at exit fail.

        Raises:
            CaptureError: The event was recorded in a capture.

        Examples:
            >>> future = stream.record().future()
            >>> future.result(timeout=10)
            >>> future.done()
            True
        """
        resource, work = self.open(), self.work
        if work is None or self.capture is not None:
            self.poll(0)  # raises for a capture
            return policy.future_of(lambda _: True, NO_WORK)
        self.awaited = not self.exposed
        poll = observers.telling(partial(self.home.poll_event, resource, spin=False), self.clock)
        return policy.future_of(partial(then_reporting, poll, self.reports) if self.reports else poll, work)

    def __await__(self):
        return waits.awaiting(self.future())

    def seconds_since(self, start, *, timeout=None):
        """Wait for both events, and return the device's seconds between them (`cuEventElapsedTime`).

        Args:
            start: The earlier event.
            timeout: The most seconds to wait.

        Raises:
            ValueError: An event lacks `timing=True`, was never recorded, or is of another device.
            Timeout: The deadline passed.

        Examples:
            >>> start, end = device.event(timing=True), device.event(timing=True)
            >>> _ = stream.record(start)
            >>> stream.fill(device.empty(1000, "int32"), 0)
            >>> stream.record(end).seconds_since(start) >= 0
            True
        """
        if type(start) is not Event:
            raise TypeError(f"seconds_since takes an Event, not {type(start).__name__}")
        cdef Event earlier = <Event>start
        if earlier.home is not self.home:
            raise ValueError(f"device mismatch: {start} and {self}")
        first, last, left = earlier.open(), self.open(), waits.countdown(timeout)
        if not (earlier.timing and self.timing):
            raise ValueError("only events made with device.event(timing=True) can be timed")
        if earlier.work is None or self.work is None:
            raise ValueError("both events must have been recorded")
        earlier.synchronize(left())
        self.synchronize(left())
        return self.home.backend.seconds_between(first.value, last.value)

    def share(self):
        """A handle that pickles, for `Device.open_shared` in the same user's other processes. Never waits.

        Keep the event until the handle has been opened. Its recordings (`cuStreamWriteValue64`) finish in the
        order in which they were made, and cannot be captured in a graph.

        Raises:
            ValueError: The event is not from `device.event(shareable=True)`.
        """
        self.open()
        if self.signal is None:
            raise ValueError(f"{self} cannot be shared: make it with device.event(shareable=True)")
        return self.signal.share()

    def close(self):
        """Release the event. Waits that streams have already enqueued still hold. Waits for none of them."""
        self.resource = self.work = self.signal = None
        self.home.resources.collect()

    def __reduce__(self):
        raise TypeError(f"{self} cannot be pickled or copied: a shareable one has a share method")

    def __repr__(self):
        return f"Event(on {self.home.device})"


cpdef Event new_event(DeviceState home, bint timing, bint blocking):
    cdef Event event = Event.__new__(Event)
    event.home, event.timing, event.blocking, event.resource = home, timing, blocking, home.event(timing)
    event.reports = NO_WORK
    return event


def give_signal(Event event not None, signal):
    event.signal = signal


def poll_event(Event event, seconds):
    return event.poll(seconds)


cdef inline bint may_skip_loop(dict work, timeout) except -1:
    """The usual wait is short and has nothing to check, and the loop's overhead would show."""
    return not (observed or work) and (timeout is None or timeout > 1)
