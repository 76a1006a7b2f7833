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
    """An upload stream and a download stream beside a compute stream, with the events between the three.

    Only `wait_for_upload`, `wait_for_download` and copies of host arrays make the host wait. Copies and
    compute are ordered only by the methods with `after` in their names, which call `cuStreamWaitEvent`.

    Args:
        compute_stream: The stream that runs the kernels.
        upload_stream: A stream of the caller's, which may be the compute stream. By default a new one.
        download_stream: The same for downloads.
        blocking: Make host waits for copies sleep, and never spin.

    Raises:
        ValueError: The streams are of different devices.

    Examples:
        >>> batch = device.empty(2, "int32")
        >>> with cb.Transferer(stream) as transferer:
        ...     transferer.enqueue_upload(batch, np.array([1, 2], "int32"))
        ...     transferer.compute_after_upload()
        >>> stream.download(batch).tolist()
        [1, 2]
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
        self.compute_stream: Final[Stream] = compute_stream
        """The stream that runs the kernels."""
        self.upload_stream: Final[Stream] = upload_stream or device.stream(name="uploads")
        """The stream that runs the uploads."""
        self.download_stream: Final[Stream] = download_stream or device.stream(name="downloads")
        """The stream that runs the downloads."""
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
        """Do `Stream.copy` on the upload stream, with its arguments, waits and errors.

        Returns:
            A new event behind this upload and all earlier ones.
        """
        self.enqueue_upload(dst, src, timeout=timeout)
        return self.record_upload()

    def download(self, dst: object, src: object, *, timeout: float | None = None) -> Event:
        """Do `Stream.copy` on the download stream, with its arguments, waits and errors.

        Returns:
            A new event behind this download and all earlier ones.
        """
        self.enqueue_download(dst, src, timeout=timeout)
        return self.record_download()

    def enqueue_upload(self, dst: object, src: object, *, timeout: float | None = None) -> None:
        """As `upload`, without the event: one `record_upload` can cover several."""
        self._open()[0].copy(dst, src, timeout)

    def enqueue_download(self, dst: object, src: object, *, timeout: float | None = None) -> None:
        """As `download`, without the event."""
        self._open()[1].copy(dst, src, timeout)

    def record_upload(self) -> Event:
        """Return a new event behind all uploads so far (`cuEventRecord`). Never waits."""
        return self._open()[0].record()

    def record_download(self) -> Event:
        """Return a new event behind all downloads so far (`cuEventRecord`). Never waits."""
        return self._open()[1].record()

    def wait_for_upload(self, timeout: float | None = None) -> None:
        """Wait on the host for all uploads so far, whether or not they were recorded.

        Args:
            timeout: The most seconds to wait.

        Raises:
            Timeout: The deadline passed.
        """
        self._open()[0].behind_copies().synchronize(timeout)

    def wait_for_download(self, timeout: float | None = None) -> None:
        """As `wait_for_upload`, for all downloads so far."""
        self._open()[1].behind_copies().synchronize(timeout)

    def compute_after_upload(self) -> None:
        """Make later compute wait on the device for all uploads so far."""
        self.compute_stream.wait(self._open()[0].behind_copies())

    def compute_after_download(self) -> None:
        """Make later compute wait on the device for all downloads so far, so it may write their sources."""
        self.compute_stream.wait(self._open()[1].behind_copies())

    def record_compute(self) -> Event:
        """Set the compute point, an event behind all compute so far, and return it. Never waits."""
        self._open()
        self._compute_point = self.compute_stream.record()
        return self.compute_stream.record()  # the caller's own, to close or record again

    def upload_after_compute(self, point: Event | None = None) -> None:
        """Make later uploads wait on the device for a compute point.

        Args:
            point: An event from `record_compute`. By default the latest.

        Raises:
            ValueError: No compute point has been recorded.
        """
        self._open()[0].stream.wait(point or self._latest_point())

    def download_after_compute(self, point: Event | None = None) -> None:
        """As `upload_after_compute`, for later downloads."""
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
