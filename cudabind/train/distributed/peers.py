"""A solver's group of ranks: the collectives of its steps, and what the hosts tell each other in between."""

import dataclasses
import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import accumulate
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cudabind.comm import Comm
from cudabind.core import Buffer, Stream
from cudabind.errors import Aborted, OutOfMemory, SnapshotError, Timeout
from cudabind.train.segments import Segment
from cudabind.train.worker_group import guard_for

Arrays = dict[str, NDArray[Any]]
_Result = TypeVar("_Result")

_MOST_BYTES_GATHERED = 32 << 20  # at a time, so that a snapshot needs little device memory
_ALIGNMENT = 16  # of a row, so that it can be viewed in any dtype


class Peers:
    """A solver without a communicator is rank 0 of 1."""

    def __init__(self, comm: Comm | None, stream: Stream, timeout: float | None) -> None:
        self.comm: Any = comm
        self.stream, self.timeout = stream, timeout
        self.guard = None if comm is None else guard_for(comm)
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        self.bytes_sent = 0
        self.graphs = False  # whether `run` may replay. It is set once, since all ranks must, or none.
        self._segments: dict[Stream, Segment] = {}

    @property
    def shared(self) -> bool:
        return self.size > 1

    def require_own_thread(self) -> None:
        if self.guard is not None and guard_for(self.comm) is None:
            raise ValueError("under NCCL, a worker's solver must be used on that worker's own thread")

    def abort(self, error: BaseException) -> None:
        """The other ranks go on with collectives that this rank's later ones would meet."""
        if self.shared:
            self.comm.abort(timeout=0, reason=repr(error))

    @contextmanager
    def aborting_at_timeout(self) -> Iterator[None]:
        try:
            yield
        except Timeout as error:
            self.abort(error)
            raise

    # In a step

    def together(self, stream: Stream | None = None) -> AbstractContextManager[None]:
        return nullcontext() if self.guard is None or (stream or self.stream).capturing else self.guard

    def count(self, whole: Buffer, rounds: int = 1) -> None:
        """What one rank sends round a ring: all of a buffer but its own part, each way that it goes."""
        self.bytes_sent += rounds * whole.nbytes * (self.size - 1) // self.size

    def all_reduce(self, buffer: Buffer, out: Buffer, scale: Buffer | None, stream: Stream) -> None:
        with self.together(stream):
            self.comm.all_reduce(buffer, out=out, scale=scale, stream=stream)
        self.count(buffer, 2)

    def run(self, key: Hashable, enqueue: Callable[[], _Result], stream: Stream) -> _Result:
        """As `Segment.run`, for work with collectives. A replay counts the bytes that its capture did."""
        if not self.graphs:
            return enqueue()
        if (segment := self._segments.get(stream)) is None:
            segment = self._segments[stream] = Segment(stream, guard=self.guard)
        before = self.bytes_sent
        result, sent = segment.run(key, lambda: (enqueue(), self.bytes_sent - before))
        self.bytes_sent = before + sent
        return result

    def close_graphs(self) -> None:
        while self._segments:
            self._segments.popitem()[1].clear()

    # Between steps. Every call is collective, and waits.

    def _all_gather(self, own: Buffer) -> Buffer:
        """A row from each rank."""
        out = self.stream.device.empty((self.size, *own.shape), own.dtype, self.stream)
        with self.together():
            self.comm.all_gather(own, out=out, stream=self.stream)
        return out

    def _on_every_host(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.size == 1:
            return array[None]
        own = self.stream.upload(array, timeout=self.timeout)
        return self.stream.download(self._all_gather(own), self.timeout)

    def from_every_rank(self, value: object) -> list[Any]:
        """For what JSON can hold."""
        text = json.dumps(value).encode()
        longest = int(self._on_every_host(np.array([len(text)])).max())
        rows = self._on_every_host(np.frombuffer(text.ljust(longest), np.uint8))
        return [json.loads(row.tobytes()) for row in rows]

    @contextmanager
    def telling_of(self, *kinds: type[Exception]) -> Iterator[None]:
        """For the block before `unless_refused`, in which the others would otherwise wait for this rank."""
        try:
            yield
        except kinds as error:
            self.from_every_rank({"refused": str(error)})
            raise

    def unless_refused(self, fields: dict[str, Any], message: str) -> list[dict[str, Any]]:
        """As `from_every_rank`. The message of a refusal takes its `rank` and its `cause`."""
        for rank, theirs in enumerate(ranks := self.from_every_rank(fields)):
            if "refused" in theirs:
                raise SnapshotError(message.format(rank=rank, cause=theirs["refused"]))
        return ranks

    def gather(self, parts: Sequence[Any], on_device: bool = False) -> Any:
        """Of several ranks, the first gets a row from each, with its parts end to end. The others get none.

        Parts are bytes, in buffers or arrays, and as many on each rank. The rows are an array or, if so asked
        and the device has the memory, a buffer.
        """
        stream, edges = self.stream, list(accumulate(map(len, parts), initial=0))
        shape = 0 if self.rank else self.size, -(-edges[-1] // _ALIGNMENT) * _ALIGNMENT
        rows: Any = np.empty(shape, np.uint8)  # which takes no memory until it is written
        with suppress(OutOfMemory):  # or the others would wait for this rank
            rows = stream.device.empty(shape, np.uint8, stream) if on_device else rows
        for start in range(0, edges[-1], length := _MOST_BYTES_GATHERED // self.size):
            end = min(start + length, edges[-1])
            own = stream.device.empty(end - start, np.uint8, stream)
            for part, edge in zip(parts, edges, strict=False):
                if (first := max(start, edge)) < (last := min(end, edge + len(part))):
                    target = own[first - start : last - start]
                    stream.copy(target, part[first - edge : last - edge], timeout=self.timeout)
            theirs = self._all_gather(own)
            for rank in range(len(rows)):
                stream.copy(rows[rank][start:end], theirs[rank], timeout=self.timeout)
            stream.synchronize(self.timeout)  # so that the next round has this one's memory
        return rows

    def gather_bytes(self, own: bytes) -> list[bytes]:
        """Rank 0 gets each rank's, which may differ in length. The others get none."""
        lengths = self.from_every_rank(len(own))
        rows = self.gather([np.frombuffer(own.ljust(max(lengths)), np.uint8)])
        return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=False)]

    def barrier(self, ends_a_stop: bool = False) -> None:
        """After a stop, a rank that a signal then ends aborts the communicator. That can fail the others'
        wait for this barrier, but for nothing before it."""
        with suppress(Aborted) if ends_a_stop else nullcontext(), self.aborting_at_timeout():
            self._on_every_host(np.zeros(1, np.uint8))

    def require_same(self, settings: Mapping[str, object]) -> None:
        """Every rank raises the same error."""
        first, *others = self.from_every_rank({name: _described(each) for name, each in settings.items()})
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if (ours := first.get(name, "nothing")) != (other := theirs.get(name, "nothing")):
                    raise ValueError(
                        f"the ranks disagree on {name}: rank 0 has {ours}, rank {rank} has {other}"
                    )


def _described(value: object) -> str:
    """Equal settings give equal text in any process. A function or another object goes by its name."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (
            f"{it.name}={_described(getattr(value, it.name))}"
            for it in dataclasses.fields(value)
            if it.compare
        )
        return f"{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_described, value))})"
    if isinstance(value, Real) and not isinstance(value, bool):
        return str(int(value)) if isinstance(value, Integral) else repr(float(value)).removesuffix(".0")
    if value is None or isinstance(value, str | bool | np.dtype):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
