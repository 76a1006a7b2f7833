"""How a worker thread gets through steady steps beside the others: by promises, and on their shared core.

It promises a step as soon as it knows that only its replays will come, which may be a few steps ahead.
Threads that have all done so do not meet around its collectives.
"""

from collections.abc import Callable, Iterable
from threading import get_ident
from typing import NamedTuple, Self

from cudabind.core import Graph
from cudabind.train.worker_group import CollectiveGuard, WorkerGroup

# A worker's queue must not fill up behind a collective that another has yet to enqueue: a graph with a host
# node then waits in the driver and holds up all other threads. On an H100 that took 28 such graphs, about a
# dozen of NCCL's, or about 1,000 entries in all. A run of kernels takes one entry, as does any other node.
_MOST_BARRIERS_AHEAD = 16  # at two for each replay of collectives
_MOST_ENTRIES_AHEAD, _KERNELS_AN_ENTRY = 600, 100
_MOST_NODES_ON_ONE_CORE = 500  # a larger graph may take so long to launch that it should have its own


class StepSize(NamedTuple):
    barriers: int  # that it would pass without a promise
    fitting: int  # how many of it a worker may be ahead of another
    is_short: bool

    @classmethod
    def of(cls, graph: Graph, barriers: int) -> Self:
        nodes, kernels = sum(graph.nodes.values()), graph.nodes.get("kernel", 0)
        entries = 1 + nodes - kernels + kernels // _KERNELS_AN_ENTRY
        fitting = min(_MOST_BARRIERS_AHEAD // max(barriers, 1), _MOST_ENTRIES_AHEAD // entries)
        return cls(barriers, fitting, nodes <= _MOST_NODES_ON_ONE_CORE)


class Promises:
    """`guard` is None unless the workers exchange through NCCL."""

    def __init__(self, group: WorkerGroup, guard: CollectiveGuard | None, most_ahead: int) -> None:
        self.core, self._guard, self._most_ahead = group.core, guard, most_ahead

    def begin(
        self,
        size: StepSize,
        following: Callable[[], Iterable[StepSize]],
        goes_on_quietly: Callable[[int], bool],
        may_share_core: bool,
    ) -> bool:
        """Whether the step may be enqueued whole. The guard must then be told that its promise is kept."""
        quiet = goes_on_quietly(1)
        if self._guard is not None:
            further, fitting = 0, size.fitting
            for ahead, later in enumerate(following() if quiet else (), 1):
                fitting = min(fitting, later.fitting, self._most_ahead + 1)
                if ahead >= fitting or (ahead > 1 and not goes_on_quietly(ahead)):
                    break
                further += later.barriers
            if not (size.fitting and self._guard.promise(size.barriers, further)):
                return False
        if (sharing := quiet and may_share_core and size.is_short) != (get_ident() in self.core.threads):
            self.core.join() if sharing else self.core.leave()
        return True
