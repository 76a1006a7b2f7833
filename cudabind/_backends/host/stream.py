"""A host stream: a thread that drains a queue, with CUDA's rules for events and capture."""

import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from cudabind.errors import CaptureError, Error, WorkFailed

Work = Callable[[], object]

running = threading.local()
exiting = threading.Event()


@dataclass
class Fallible:
    """Work that others wait for, who must be told if the stream fails before it."""

    work: Work
    skipped: Work

    def __call__(self) -> None:
        self.work()


class Point:
    """One recording of an event: a position in a stream's queue."""

    def __init__(self, stream: "HostStream") -> None:
        self.stream = stream
        self.position = 0
        self.time = 0.0


class Capture:
    """Work in the order it was enqueued, which satisfies every wait among the capturing streams."""

    def __init__(self, origin: "HostStream") -> None:
        self.work: list[Work] = []
        # For each stream in the capture, the indices of the work that it is ordered after.
        self.follows: dict[HostStream, set[int]] = {origin: set()}


class CapturedPoint:
    def __init__(self, capture: Capture, follows: set[int]) -> None:
        self.capture = capture
        self.follows = follows


class HostStream:
    def __init__(self, name: str) -> None:
        self.capture: Capture | None = None
        self._name = name
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        self._lock = threading.RLock()
        # Each waiter's lock and position. A plain lock is the one wait that no signal can upset.
        self._waiters: dict[threading.Lock, int] = {}
        self._enqueued = 0
        self._finished = 0
        # The first failure and its position. It is sticky: later work is skipped.
        self._failure: tuple[int, BaseException] | None = None
        self._thread = threading.Thread(target=self._drain, name=f"cudabind {name} stream", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def halt(self) -> bool:
        """Skip the work that has not started, and say whether any is pending."""
        exiting.set()
        with self._lock:
            if busy := self._finished < self._enqueued:
                self._failure = self._failure or (self._finished + 1, Error("the program is exiting"))
            return busy

    def run_all(self, work: list[Work]) -> None:
        for item in work:
            if self._failure is None:
                item()

    def refuse_own_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise Error(f"a function that was submitted to a {self._name} stream cannot use that stream")

    def _drain(self) -> None:
        running.stream = self
        while (work := self._queue.get()) is not None:
            if self._failure is None:
                try:
                    work()
                except BaseException as error:
                    traceback.clear_frames(error.__traceback__)  # their locals may hold this very stream
                    self._failure = (self._finished + 1, error)
            elif isinstance(work, Fallible):
                work.skipped()
            del work  # whoever sees this work finished must also see its references gone
            with self._lock:
                self._finished += 1
                for wakeup, target in self._waiters.copy().items():
                    if target <= self._finished:
                        self._waiters.pop(wakeup, None)
                        wakeup.release()

    def enqueue(self, work: Work) -> int:
        """Return the position that the stream will have reached once `work` is done."""
        if (capture := self.capture) is not None:
            capture.follows[self].add(len(capture.work))
            capture.work.append(work)
            return 0
        with self._lock:
            # No call comes between these lines, so Ctrl-C cannot leave the count wrong.
            self._enqueued += 1
            self._queue.put(work)
            return self._enqueued

    def poll(self, seconds: float | None, position: int | None = None) -> bool:
        """Wait for `position`, or else for all that is enqueued now."""
        target = self._enqueued if position is None else position
        if seconds != 0 and self._finished < target:
            if seconds:
                self.refuse_own_thread()
            self._sleep(target, seconds)
        if self._finished < target:
            return False
        if self._failure is not None and self._failure[0] <= target:
            if exiting.is_set() and threading.current_thread().daemon:
                raise SystemExit  # which ends it without a traceback, just ahead of the interpreter
            cause = self._failure[1]
            if isinstance(cause, WorkFailed):  # of a stream that this one waited for
                raise WorkFailed(*cause.args) from cause.__cause__
            raise WorkFailed(f"work on a {self._name} stream failed: {cause!r}") from cause
        return True

    def _sleep(self, target: int, seconds: float | None) -> None:
        wakeup = threading.Lock()
        wakeup.acquire()
        try:
            self._waiters[wakeup] = target  # before the check, so that the stream's thread cannot miss it
            if self._finished < target:
                wakeup.acquire(timeout=-1 if seconds is None else max(seconds, 0))
        finally:
            self._waiters.pop(wakeup, None)

    def record(self) -> Point | CapturedPoint:
        if (capture := self.capture) is not None:
            return CapturedPoint(capture, set(capture.follows[self]))
        point = Point(self)
        point.position = self.enqueue(lambda: setattr(point, "time", time.perf_counter()))
        return point

    def wait(self, point: Point | CapturedPoint) -> None:
        if isinstance(point, Point):
            self.enqueue(partial(point.stream.poll, None, point.position))
        else:
            self.capture = point.capture
            point.capture.follows.setdefault(self, set()).update(point.follows)

    def end_capture(self) -> list[Work]:
        capture = self.capture
        assert capture is not None
        for stream in capture.follows:
            stream.capture = None
        if len(capture.follows[self]) < len(capture.work):
            raise CaptureError("the capture has unjoined work: wait for every stream that it forked to")
        work, capture.work = capture.work, []  # events go on referring to the capture
        return work
