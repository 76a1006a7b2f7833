"""Gradient all-reduce, in buckets beside the backward pass."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Stream
from cudabind.train.checks import at_least
from cudabind.train.distributed.exchanges.replica import Replica, Sharing
from cudabind.train.optim.parameters import Parameters, for_each_real

_THREADS, _LANES = 256, 4
_AHEAD = -1  # a priority, so that a bucket does not queue behind the backward pass

# It spells bfloat16 out, since cuda_bf16.h may not be installed. Both ways keep the sign of a zero.
_CONVERT = """
struct alignas(16) Wide { REAL lane[4]; };
struct alignas(8) Narrow { unsigned short lane[4]; };

__global__ void convert(REAL* grads, void* narrow, size_t quads, const REAL* share) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i >= quads) return;
    if (share) {
        Wide from = ((Wide*)grads)[i];
        Narrow to;
        for (int k = 0; k < 4; k++) {
            float value = from.lane[k] * *share;
            unsigned bits = __float_as_uint(value);
            to.lane[k] = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        }
        ((Narrow*)narrow)[i] = to;
    } else {
        Narrow from = ((Narrow*)narrow)[i];
        Wide to;
        for (int k = 0; k < 4; k++) to.lane[k] = __uint_as_float((unsigned)from.lane[k] << 16);
        ((Wide*)grads)[i] = to;
    }
}
"""


@np.errstate(all="ignore")
def _convert(grads: NDArray[Any], narrow: NDArray[Any], quads: int, share: NDArray[Any] | None) -> None:
    if share is None:
        grads[...] = narrow
    else:
        narrow[...] = (grads * share).astype(np.float32)


CONVERT = for_each_real(_CONVERT, _convert)


@dataclass(frozen=True, kw_only=True)
class AverageGradients:
    """An exchange that gives every rank the mean of all ranks' gradients, weighted by their counts.

    Args:
        bucket_bytes: Parameters go into buckets of at least this size, from the last to the first. Each
            bucket but the final one is reduced on a second stream, once the model has reported it ready.
        dtype: With "bfloat16", gradients are sent and summed in that type, which halves float32's bytes. That
            needs the `bfloat16` extra, and a buffer of that size.

    Raises:
        ValueError: A setting is out of range.
    """

    bucket_bytes: int = 16 << 20
    dtype: Literal["bfloat16"] | None = None

    def __post_init__(self) -> None:
        at_least(1, "bucket_bytes", self.bucket_bytes)
        if self.dtype not in (None, "bfloat16"):
            raise ValueError(f'dtype must be "bfloat16" or None, not {self.dtype!r}')

    def start(self, replica: Replica) -> Sharing:
        """A solver calls this: see `Exchange`."""
        return _Buckets(self, replica)


def _buckets(parameters: Parameters, least_bytes: int) -> list[tuple[list[str], slice]]:
    """The names in each, and its place in the flat buffers."""
    buckets, names, end = [], [], parameters.grads.size
    for name in reversed(list(parameters.shapes)):
        if (span := parameters.span(name)).start < span.stop:
            names.append(name)
            if not span.start or (end - span.start) * parameters.dtype.itemsize >= least_bytes:
                buckets.append((names, slice(span.start, end)))
                names, end = [], span.start
    return buckets


class _Buckets(Sharing):
    _is_uniform = True

    def __init__(self, settings: AverageGradients, replica: Replica) -> None:
        self._replica, parameters, device = replica, replica.parameters, replica.stream.device
        *early, (_, self._final) = _buckets(parameters, settings.bucket_bytes)
        self._early = [span for _, span in early]
        replica.watch([names for names, _ in early])
        self._side, self._reduced = device.stream(_AHEAD, name="exchange"), device.event()
        self._narrow = settings.dtype and device.empty(parameters.grads.shape, settings.dtype)
        self._convert = CONVERT[parameters.dtype.name]
        if settings.dtype:
            self._convert.load(device)

    def step(self) -> None:
        replica, side = self._replica, self._side
        for number, span in enumerate(self._early):
            side.wait(replica.ready(number))
            replica.run(number, partial(self._reduce, span, side), stream=side)
        if self._early:
            replica.stream.wait(side.record(self._reduced))
        replica.run("final", self._finish)

    def _finish(self) -> None:
        self._reduce(self._final, self._replica.stream)
        self._replica.update()

    def _reduce(self, span: slice, stream: Stream) -> None:
        replica, grads = self._replica, self._replica.parameters.grads[span]
        if self._narrow is None:
            return replica.all_reduce(grads, scale=replica.share, stream=stream)
        narrow, quads = self._narrow[span], grads.size // _LANES
        convert = partial(stream.launch, self._convert, -(-quads // _THREADS), _THREADS, grads, narrow, quads)
        convert(replica.share)
        replica.all_reduce(narrow, stream=stream)
        convert(None)

    def close(self) -> None:
        self._side.close()
        self._reduced.close()
