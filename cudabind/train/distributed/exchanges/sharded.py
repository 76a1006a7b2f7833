"""The sharded update."""

from dataclasses import dataclass
from typing import ClassVar

from cudabind.train.distributed.exchanges.replica import Replica, Sharing
from cudabind.train.optim.parameters import UNTOUCHED


@dataclass(frozen=True)
class ShardedUpdate:
    """An exchange like `AverageGradients`, with 1/N of the optimizer's state on each of N ranks.

    Each rank gets its part of the combined gradient, updates that part of the weights, and sends it to all.
    There may be at most 1,024 ranks.

    Attributes:
        sharded (bool): Tells the solver to keep only this rank's part of the optimizer's state.
    """

    sharded: ClassVar = True

    def start(self, replica: Replica) -> Sharing:
        """A solver calls this: see `Exchange`."""
        return _Shards(replica)


class _Shards(Sharing):
    _is_uniform = True

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._weights, self._grads = replica.parameters.in_parts(replica.comm.size)

    def step(self) -> None:
        self._replica.run("step", self._enqueue)

    def _enqueue(self) -> None:
        replica, rank = self._replica, self._replica.comm.rank
        replica.reduce_scatter(self._grads, out=self._grads[rank], scale=replica.share)
        replica.update()
        replica.all_gather(self._weights[rank], out=self._weights)
        for others in (self._grads[:rank], self._grads[rank + 1 :]):
            replica.stream.fill(others, UNTOUCHED)
