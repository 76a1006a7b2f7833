"""Parameter averaging."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from numpy.typing import NDArray

from cudabind.core import Kernel
from cudabind.train.checks import at_least
from cudabind.train.distributed.exchanges.replica import Replica, Sharing
from cudabind.train.optim.parameters import for_each_real

_THREADS = 256

_ADD_COUNTS = """
__global__ void add_counts(double* seen, const double* counted, const double* all_counted) {
    seen[0] += *counted, seen[1] += *all_counted;
}
"""

# What is averaged is the change since the last mean. Shares do not add up to 1 exactly, and would otherwise
# make all weights drift. If no rank has had a row, the first one's stand.
_SHIFT = """
__global__ void shift(REAL* weights, REAL* mean, size_t count, const double* seen, REAL* share, bool first) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (seen && !i) *share = seen[1] ? seen[0] / seen[1] : first;
    if (i < count) weights[i] = seen ? weights[i] - mean[i] : mean[i] += weights[i];
}
"""


def _add_counts(seen: NDArray[Any], counted: NDArray[Any], all_counted: NDArray[Any]) -> None:
    seen += counted.item(), all_counted.item()


def _shift(
    weights: NDArray[Any], mean: NDArray[Any], count: int, seen: Any, share: NDArray[Any], first: bool
) -> None:
    if seen is None:
        mean += weights
        weights[...] = mean
    else:
        share[0] = seen[0] / seen[1] if seen[1] else first
        weights -= mean


ADD_COUNTS = Kernel(_ADD_COUNTS, twin=_add_counts)
SHIFT = for_each_real(_SHIFT, _shift)


@dataclass(frozen=True)
class AverageParameters:
    """An exchange under which each rank steps on its own, and all average their weights at intervals.

    Each rank is weighted by what its loss has counted since the last mean.

    Args:
        every: The steps between two means. A last one is taken when the ranks settle.
        optimizer_state: Whether the optimizer's state is averaged too.

    Raises:
        ValueError: `every` is less than 1.
    """

    every: int = 1
    _: KW_ONLY
    optimizer_state: bool = True

    def __post_init__(self) -> None:
        at_least(1, "every", self.every)

    def start(self, replica: Replica) -> Sharing:
        """A solver calls this: see `Exchange`."""
        return _Averaging(self, replica)


class _Averaging(Sharing):
    def __init__(self, settings: AverageParameters, replica: Replica) -> None:
        self._replica, self._every = replica, settings.every
        stream, weights = replica.stream, replica.parameters.weights
        state = [it for it in (*replica.optimizer_state.values(), replica._update.steps) if it is not None]
        self._averaged = [weights, *(state if settings.optimizer_state else ())]
        self._seen = stream.device.zeros(2, "float64", stream)  # counts of this rank, and of all
        self._share = stream.device.empty(1, weights.dtype, stream)
        self._mean = stream.device.zeros(weights.shape, weights.dtype, stream)
        self._shift, self._begun = SHIFT[weights.dtype.name], False
        for kernel in (ADD_COUNTS, self._shift):
            kernel.load(stream.device)
        replica.keep("counts", self._seen)
        replica.keep("weights", weights, by_parameter=True)
        replica.keep("last mean", self._mean, by_parameter=True)
        replica.keep_optimizer_state()

    def _pending(self) -> bool:
        """Asked of the device, since a snapshot may have brought counts."""
        return bool(self._replica.stream.download(self._seen, self._replica.timeout)[1])

    def step(self) -> None:
        replica = self._replica
        if not self._begun and not self._pending():  # from rank 0, should a user have changed one rank's
            with replica.together():
                replica.comm.broadcast(replica.parameters.weights, out=self._mean, stream=replica.stream)
        self._begun = True
        replica.run("update", self._update)
        if not (replica.iteration + 1) % self._every:
            replica.run("average", self._average)

    def _update(self) -> None:
        replica = self._replica
        replica.update()
        replica.stream.launch(ADD_COUNTS, 1, 1, self._seen, replica.counted, replica.all_counted)

    def _average(self) -> None:
        replica, weights = self._replica, self._replica.parameters.weights
        launch = self._shift, -(-weights.size // _THREADS), _THREADS, weights, self._mean, weights.size
        replica.stream.launch(*launch, self._seen, self._share, not replica.comm.rank)
        for buffer in self._averaged:
            replica.all_reduce(buffer, scale=self._share)
        replica.stream.launch(*launch, None, self._share, False)
        replica.stream.fill(self._seen, 0)

    def settle(self) -> bool:
        if pending := self._pending():
            self._average()
        return pending

    def reset(self) -> None:
        self._replica.stream.fill(self._seen, 0)
        self._begun = False
