"""What the ranks' hosts tell each other outside a step. Every call is collective, and waits."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.comm import Comm
from cudabind.core import Stream
from cudabind.errors import Aborted, Timeout
from cudabind.train.worker_group import guarding

Arrays = dict[str, NDArray[Any]]

_MOST_BYTES_GATHERED = 32 << 20  # at a time, so that a snapshot needs little device memory


@contextmanager
def aborting_at_timeout(comm: Comm | None) -> Iterator[None]:
    """The other ranks go on with this block's collectives, which this rank's later ones would then meet."""
    try:
        yield
    except Timeout as error:
        if comm is not None and comm.size > 1:
            comm.abort(timeout=0, reason=repr(error))
        raise


class Peers:
    def __init__(self, comm: Comm | None, stream: Stream, timeout: float | None) -> None:
        self.comm, self.stream, self.timeout = comm, stream, timeout
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)

    def _all_gather(self, array: NDArray[Any], wanted: bool = True) -> NDArray[Any]:
        """A row from each rank, or none unless `wanted`."""
        if self.comm is None or self.size == 1 or not array.size:
            return np.stack([array] * self.size)
        stream = self.stream
        out = stream.device.empty((self.size, *array.shape), array.dtype, stream)
        own = stream.upload(array, timeout=self.timeout)
        with guarding(self.comm):
            self.comm.all_gather(own, out=out, stream=stream)
        return stream.download(out[: self.size * wanted], self.timeout)

    def from_every_rank(self, value: object) -> list[Any]:
        """For what JSON can hold."""
        text = json.dumps(value).encode()
        longest = int(self._all_gather(np.array([len(text)])).max())
        return [
            json.loads(row.tobytes()) for row in self._all_gather(np.frombuffer(text.ljust(longest), "u1"))
        ]

    def gather(self, own: Arrays) -> list[Arrays]:
        """Rank 0 gets each rank's arrays, which must be alike. The others get none."""
        if self.size == 1 or not own:
            return [] if self.rank else [own] * self.size
        packed = np.frombuffer(b"".join(each.tobytes() for each in own.values()), np.uint8)
        rows = np.empty((0 if self.rank else self.size, packed.size), np.uint8)
        length = _MOST_BYTES_GATHERED // self.size
        for start in range(0, packed.size, length):
            rows[:, start : start + length] = self._all_gather(packed[start : start + length], not self.rank)
        edges = np.cumsum([each.nbytes for each in own.values()])[:-1]
        return [
            {
                name: part.view(mine.dtype).reshape(mine.shape)
                for (name, mine), part in zip(own.items(), np.split(row, edges), strict=True)
            }
            for row in rows
        ]

    def gather_bytes(self, own: bytes) -> list[bytes]:
        """Rank 0 gets each rank's, which may differ in length. The others get none."""
        lengths = self.from_every_rank(len(own))
        rows = self.gather({"": np.frombuffer(own.ljust(max(lengths)), np.uint8)})
        return [row[""][:length].tobytes() for row, length in zip(rows, lengths, strict=False)]

    def barrier(self, ends_a_stop: bool = False) -> None:
        """After a stop, a rank that a signal then ends aborts the communicator. That can fail the others'
        wait for this barrier, but for nothing before it."""
        with suppress(Aborted) if ends_a_stop else nullcontext(), aborting_at_timeout(self.comm):
            self._all_gather(np.zeros(1, np.uint8))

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
