"""How ranks share what they have learned."""

from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

from cudabind.comm import Comm
from cudabind.core import Buffer, Kernel, Stream
from cudabind.train.parameters import REALS, Parameters


class Exchange(Protocol):
    def start(self, parameters: Parameters, comm: Comm, stream: Stream) -> Callable[[Buffer], None]:
        """Allocate, load kernels, and return a function that enqueues one step's sharing on `stream`.

        It is called between the backward pass and the update, with a one-element int64 buffer that holds
        the rows of this rank's step. Where `comm.capturable`, it goes into a graph.
        """


_WEIGH = """
__global__ void weigh(REAL* grads, size_t count, const long long* rows, const long long* all_rows) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < count) grads[i] *= (REAL)*rows / (REAL)max(*all_rows, 1LL);
}
"""


def _weigh(grads: NDArray[Any], count: int, rows: NDArray[Any], all_rows: NDArray[Any]) -> None:
    grads *= rows.item() / max(all_rows.item(), 1)


WEIGH = {dtype: Kernel(_WEIGH.replace("REAL", real), twin=_weigh) for dtype, real in REALS.items()}


class AverageGradients:
    """Gives every rank the gradient of the combined batch: the ranks' gradients, weighted by their rows."""

    def start(self, parameters: Parameters, comm: Comm, stream: Stream) -> Callable[[Buffer], None]:
        grads, weigh = parameters.grads, WEIGH[parameters.dtype.name]
        all_rows = stream.device.empty(1, "int64")
        weigh.load(stream.device)

        def share(rows: Buffer) -> None:
            comm.all_reduce(rows, out=all_rows, stream=stream)
            stream.launch(weigh, -(-grads.size // 256), 256, grads, grads.size, rows, all_rows)
            comm.all_reduce(grads, stream=stream)

        return share
