"""A solver's side of its exchange."""

from collections.abc import Callable, Mapping

from cudabind.comm import Comm
from cudabind.core import Buffer, Stream
from cudabind.train.distributed.control import ControlAllReduce
from cudabind.train.distributed.exchanges import Exchange, Replica, Sharing
from cudabind.train.distributed.exchanges.replica import Readiness
from cudabind.train.distributed.traffic import Traffic
from cudabind.train.optim.parameters import Parameters
from cudabind.train.optim.results import Results
from cudabind.train.optim.update import Update
from cudabind.train.segments import STEPS_TO_CAPTURE


class ExchangeRunner:
    def __init__(
        self,
        exchange: Exchange,
        parameters: Parameters,
        traffic: Traffic,
        stream: Stream,
        update: Update,
        results: Results,
        timeout: float | None,
    ) -> None:
        self.traffic, self.readiness = traffic, Readiness(stream)
        self.control = ControlAllReduce(traffic, stream, parameters.dtype, results, update.iteration, timeout)
        self._comm: Comm = traffic.comm
        self._replica = Replica(
            parameters, self._comm, stream, timeout,
            update=update, results=results, control=self.control, traffic=traffic, readiness=self.readiness,
        )  # fmt: skip
        self._sharing = exchange.start(self._replica)
        if not isinstance(self._sharing, Sharing):
            raise TypeError(f"an exchange's start must return a train.Sharing, not {self._sharing!r}")
        self.unsettled = False
        self._steps = 0
        # With nothing to settle, the ranks' weights are the same after every step.
        self.in_lockstep = type(self._sharing).settle is Sharing.settle

    @property
    def kept(self) -> Mapping[str, tuple[Buffer, bool]]:
        return self._replica._kept

    def use_graphs(self, wanted: bool, eager_sharing: bool) -> None:
        """Only once: all ranks must replay a collective, or none."""
        self.control.segment.enabled = wanted and self._comm.capturable
        self._replica._graphs = self.control.segment.enabled and not eager_sharing

    def step(self, gradients_ready: Callable[[], object] | None) -> None:
        replica, self.unsettled = self._replica, True
        replica._updates, replica._before_update = 0, gradients_ready
        try:
            self._sharing.step()
            if replica._updates != 1:
                raise ValueError(f"an exchange must update once in a step, not {replica._updates} times")
        except BaseException as error:
            self.abort_if_shared(error)
            raise
        finally:
            replica._before_update = None
        self._steps += 1

    def repeats_with(self, rows: int) -> bool:
        """Whether this step is going to enqueue what every other with so many rows does."""
        is_settled = self._sharing._is_uniform and self._steps >= STEPS_TO_CAPTURE
        return is_settled and self.control.has_told(rows)

    def abort_if_shared(self, error: BaseException) -> None:
        """The other ranks have part of this step, and cannot take it back."""
        if self.control.shared:
            self._comm.abort(timeout=0, reason=repr(error))

    def settle(self) -> bool:
        self.unsettled = False
        return self._sharing.settle()

    def reset(self, pending: bool) -> None:
        self._sharing.reset()
        self.unsettled = pending

    def close(self) -> None:
        self._replica._drop_graphs()
        self.control.close()
        self._sharing.close()
