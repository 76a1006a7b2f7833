"""Copies that overlap compute."""

import threading
from typing import Final

from cudabind._engine import Closeable, Event, Stream, refuse_in_sequence, stream_state
from cudabind.errors import Closed


class _Direction:
    """A copy stream, and the event behind its copies."""

    def __init__(self, stream: Stream, blocking: bool) -> None:
        self.stream = stream
        self._blocking = blocking
        self._lock = threading.RLock()
        self._latest: Event | None = None  # None while some copy is not under a record

    def copy(self, dst: object, src: object, timeout: float | None) -> None:
        try:
            self.stream.copy(dst, src, timeout=timeout)
        finally:  # a copy that timed out may have enqueued a part
            with self._lock:
                self._latest = None

    def record(self) -> Event:
        """An event for the caller, who may close it or record it again. So it is not the one that is kept."""
        event = self.stream.record(self.stream.device.event(blocking=self._blocking))
        self._mark()
        return event

    def behind_copies(self) -> Event:
        return self._latest or self._mark()

    def _mark(self) -> Event:
        event = self.stream.device.event(blocking=self._blocking)
        with self._lock:
            self._latest = self.stream.record(event)
        return event


class Transferer(Closeable):
    """An upload stream and a download stream beside a compute stream, and the events between the three.

    It makes its own copy streams, unless it is given the caller's, which may be the compute stream.
    With `blocking`, host waits for its copies sleep and never spin. Only `wait_for_upload`,
    `wait_for_download` and copies of pageable memory make the host wait. Streams keep their operands alive.
    """

    def __init__(
        self,
        compute_stream: Stream,
        *,
        upload_stream: Stream | None = None,
        download_stream: Stream | None = None,
        blocking: bool = False,
    ) -> None:
        home = stream_state(compute_stream).owner
        device, given = compute_stream.device, (upload_stream, download_stream)
        for stream in given:
            if stream is not None:
                home.require_own(stream, "copy for")
        self.compute_stream: Final = compute_stream
        self.upload_stream: Final = upload_stream or device.stream(name="uploads")
        self.download_stream: Final = download_stream or device.stream(name="downloads")
        streams = (self.upload_stream, self.download_stream)
        self._own = [stream for stream in streams if stream not in given]
        self._directions: list[_Direction] = [_Direction(stream, blocking) for stream in streams]
        self._compute_point: Event | None = None

    def _open(self) -> list[_Direction]:
        if not (directions := self._directions):
            raise Closed(f"{self} is closed")
        refuse_in_sequence("a Transferer")  # which keeps track of its latest copies
        return directions

    def upload(self, dst: object, src: object, *, timeout: float | None = None) -> Event:
        """`Stream.copy` on the upload stream. Returns an event for this upload and all earlier ones."""
        self.enqueue_upload(dst, src, timeout=timeout)
        return self.record_upload()

    def download(self, dst: object, src: object, *, timeout: float | None = None) -> Event:
        """As `upload`, on the download stream."""
        self.enqueue_download(dst, src, timeout=timeout)
        return self.record_download()

    def enqueue_upload(self, dst: object, src: object, *, timeout: float | None = None) -> None:
        """As `upload`, without the event: one `record_upload` can cover several."""
        self._open()[0].copy(dst, src, timeout)

    def enqueue_download(self, dst: object, src: object, *, timeout: float | None = None) -> None:
        """As `download`, without the event."""
        self._open()[1].copy(dst, src, timeout)

    def record_upload(self) -> Event:
        """A new event behind all uploads so far."""
        return self._open()[0].record()

    def record_download(self) -> Event:
        """A new event behind all downloads so far."""
        return self._open()[1].record()

    def wait_for_upload(self, timeout: float | None = None) -> None:
        """The host waits for all uploads so far, whether or not they were recorded."""
        self._open()[0].behind_copies().synchronize(timeout)

    def wait_for_download(self, timeout: float | None = None) -> None:
        """The host waits for all downloads so far, whether or not they were recorded."""
        self._open()[1].behind_copies().synchronize(timeout)

    def compute_after_upload(self) -> None:
        """Hold back later compute until all uploads so far are done."""
        self.compute_stream.wait(self._open()[0].behind_copies())

    def compute_after_download(self) -> None:
        """Hold back later compute until all downloads so far are done, and their sources are free."""
        self.compute_stream.wait(self._open()[1].behind_copies())

    def record_compute(self) -> Event:
        """Set the compute point behind all compute so far, and return it."""
        self._open()
        self._compute_point = self.compute_stream.record()
        return self.compute_stream.record()  # the caller's own, to close or record again

    def upload_after_compute(self, point: Event | None = None) -> None:
        """Hold back later uploads until a compute point: the one given, or else the latest."""
        self._open()[0].stream.wait(point or self._latest_point())

    def download_after_compute(self, point: Event | None = None) -> None:
        """Hold back later downloads until a compute point: the one given, or else the latest."""
        self._open()[1].stream.wait(point or self._latest_point())

    def _latest_point(self) -> Event:
        if self._compute_point is None:  # CUDA would take that for done, and order nothing
            raise ValueError("there is no compute point to wait for: call record_compute first")
        return self._compute_point

    def close(self) -> None:
        """Close the streams that it made. Pending copies finish. Never waits."""
        self._directions, self._compute_point = [], None
        for stream in self._own:
            stream.close()

    def __repr__(self) -> str:
        return f"Transferer(on {self.compute_stream.device})"
