"""What an exchange gets of a solver, what a solver asks of an exchange, and the solver's side of that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Final, Protocol

from cudabind.core import Buffer, Event, Stream
from cudabind.train.distributed.control import ControlAllReduce
from cudabind.train.distributed.traffic import Traffic
from cudabind.train.optim.update import Update
from cudabind.train.segments import STEPS_TO_CAPTURE, Segment

Marks = Mapping[int, Event]


class Readiness:
    """Where in a backward pass each group of gradients is complete.

    Marks are no collectives, so each rank may capture or skip passes as its own batches need.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.group_of: dict[str, int] = {}
        self.marks: Marks = {}  # of the step's last pass, if nothing that a group needs has come since
        self._missing: list[set[str]] = []
        self._groups: Sequence[Sequence[str]] = ()
        self._made: dict[int, Event] = {}

    def watch(self, groups: Sequence[Sequence[str]]) -> None:
        self._groups = groups
        self.group_of = {name: number for number, names in enumerate(groups) for name in names}

    def begin(self) -> Marks:
        """Returns the marks that the pass is going to make."""
        self._missing, self._made = list(map(set, self._groups)), {}
        return self._made

    def note(self, names: Sequence[str]) -> None:
        """A gradient that is reported again moves its group's mark, for which nothing waits yet."""
        groups = {self.group_of[name] for name in names if name in self.group_of}
        for group in groups:
            self._missing[group].difference_update(names)
        if complete := [group for group in groups if not self._missing[group]]:
            self._made.update(dict.fromkeys(complete, self._stream.mark()))


class Replica:
    """One rank's copy of the model, and its optimizer. Only a solver makes one.

    One-element buffers describe the current step. `rows` are this rank's, and `all_rows` those of all ranks.
    `counted` and `all_counted` are what the loss counts, in float64: the rows, unless the model has a
    `loss_count`. `share` is their quotient, in the parameters' dtype.

    Its collectives wait, and keep their operands alive, as `Comm`'s do. Under NCCL, worker threads also
    wait for each other around each.
    """

    def __init__(self, update: Update, control: ControlAllReduce, traffic: Traffic) -> None:
        self.parameters: Final = update.parameters
        self.comm: Final = traffic.comm
        self.stream: Final = update.stream
        self.timeout: Final = update.timeout
        self.rows: Final = control.rows
        self.all_rows: Final = control.all_rows
        self.counted: Final = control.counted
        self.all_counted: Final = control.all_counted
        self.share: Final = control.share
        self.optimizer_state: Final[Mapping[str, Buffer]] = update.state
        """Flat buffers, by slot."""
        self._update, self._traffic, self._readiness = update, traffic, Readiness(update.stream)
        self._segments: dict[Stream, Segment] = {}
        self._kept: dict[str, tuple[Buffer, bool]] = {}
        self._updates = 0  # in this step
        self._graphs, self._lone = False, not control.shared
        self._before_update: Callable[[], object] | None = None

    @property
    def iteration(self) -> int:
        """The steps before the current one."""
        return self._update.results.enqueued

    def update(self) -> None:
        """Enqueue the optimizer's update from `parameters.grads`, which it clears."""
        if self._before_update is not None:
            self._before_update()
        self._update.enqueue()
        self._updates += 1

    def run(self, key: Hashable, enqueue: Callable[[], object], *, stream: Stream | None = None) -> None:
        """Call `enqueue`, or replay it. If the transport allows, it is captured when `key` comes again.

        It must enqueue on `stream`, by default the solver's. All ranks must give the same keys.
        """
        if not self._graphs:
            enqueue()
            return
        stream, traffic = stream or self.stream, self._traffic
        if (segment := self._segments.get(stream)) is None:
            segment = self._segments[stream] = Segment(stream, guard=traffic.guard)
        sent, updates = traffic.bytes_sent, self._updates

        def counted() -> tuple[int, int]:
            enqueue()
            return traffic.bytes_sent - sent, self._updates - updates

        more_sent, more_updates = segment.run(key, counted)
        traffic.bytes_sent, self._updates = sent + more_sent, updates + more_updates

    def all_reduce(
        self, buffer: Buffer, *, scale: Buffer | None = None, stream: Stream | None = None
    ) -> None:
        """Enqueue the communicator's `all_reduce`, as a sum in place, and count it in `solver.bytes_sent`."""
        self._traffic.all_reduce(buffer, buffer, self._needed(scale), stream or self.stream)

    def reduce_scatter(self, buffer: Buffer, *, out: Buffer, scale: Buffer | None = None) -> None:
        """Enqueue the communicator's `reduce_scatter`, as a sum, and count it in `solver.bytes_sent`."""
        with self.together():
            self.comm.reduce_scatter(buffer, out=out, scale=self._needed(scale), stream=self.stream)
        self._traffic.count(buffer)

    def _needed(self, scale: Buffer | None) -> Buffer | None:
        """A lone rank's share is 1."""
        return None if scale is self.share and self._lone else scale

    def all_gather(self, buffer: Buffer, *, out: Buffer) -> None:
        """Enqueue the communicator's `all_gather`, and count it in `solver.bytes_sent`."""
        with self.together():
            self.comm.all_gather(buffer, out=out, stream=self.stream)
        self._traffic.count(out)

    def together(self, stream: Stream | None = None) -> AbstractContextManager[None]:
        """For around a group, or a call on `comm` itself, so that worker threads enqueue it at one time."""
        return self._traffic.around(stream or self.stream)

    def count_sent(self, nbytes: int) -> None:
        """Add to `solver.bytes_sent`, for a call that was made on `comm` itself."""
        self._traffic.bytes_sent += nbytes

    def watch(self, groups: Sequence[Sequence[str]]) -> None:
        """In `start`: ask to know when the gradients of each of these groups of parameters are complete."""
        self._readiness.watch(groups)

    def ready(self, group: int) -> Event | Stream:
        """What another stream must wait for, before it uses a watched group's gradients or `share`."""
        return self._readiness.marks.get(group, self.stream)

    def keep(self, name: str, buffer: Buffer, *, by_parameter: bool = False) -> None:
        """In `start`: have snapshots hold each rank's own contents of a buffer.

        One that is laid out as `parameters.weights` is stored `by_parameter`, whatever the model's layout.
        """
        if by_parameter and buffer.shape != self.parameters.weights.shape:
            raise ValueError(f"{name} has shape {buffer.shape}, and so is not laid out as the weights are")
        self._kept[name] = buffer, by_parameter

    def keep_optimizer_state(self) -> None:
        """As `keep`, for an exchange under which the ranks' optimizers see different gradients."""
        self._update.require_flat_state()
        self.keep("updates", self._update.updates)
        for slot, flat in self.optimizer_state.items():
            self.keep(slot, flat, by_parameter=True)
        for name, steps in self._update.steps_by_name.items():
            self.keep(name, steps)


class Sharing(ABC):
    """An exchange at work on one rank. Every rank's methods are called in the same steps, with or without
    a batch, and must make the same collectives."""

    _is_uniform = False  # whether `step` always enqueues the same, and has no other effect

    @abstractmethod
    def step(self) -> None:
        """The step's passes are enqueued. Enqueue the sharing, and call `replica.update()` once."""

    def settle(self) -> bool:
        """Training ends or stops. Enqueue what gives all ranks the same weights, with all that each has
        learned. Return whether there was anything to do."""
        return False

    def reset(self) -> None:
        """A snapshot is being restored: forget what is pending. Then it fills the buffers that are kept."""
        return

    def close(self) -> None:
        """The solver is being closed, perhaps after a failure. Must not wait."""
        return


class Exchange(Protocol):
    """Settings, which all ranks may share. With an attribute `sharded = True`, each rank's optimizer has
    only its own part of the weights."""

    def start(self, replica: Replica) -> Sharing:
        """Allocate and load kernels, but make no collective: the other ranks may not be ready."""


class ExchangeRunner:
    """A solver's side of its exchange. `graphs` stays: all ranks must replay a collective, or none."""

    def __init__(
        self, exchange: Exchange, traffic: Traffic, update: Update, graphs: bool, watched: bool
    ) -> None:
        self.traffic, self.control = traffic, ControlAllReduce(traffic, update)
        self.control.segment.enabled = graphs = graphs and traffic.comm.capturable
        self._replica = Replica(update, self.control, traffic)
        self.readiness, self.kept = self._replica._readiness, self._replica._kept
        self._sharing = exchange.start(self._replica)
        if not isinstance(self._sharing, Sharing):
            raise TypeError(f"an exchange's start must return a train.Sharing, not {self._sharing!r}")
        self._replica._graphs = graphs and update.capturable and not watched
        self.unsettled = False
        self._steps = 0
        # With nothing to settle, the ranks' weights are the same after every step.
        self.in_lockstep = type(self._sharing).settle is Sharing.settle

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
            self.traffic.comm.abort(timeout=0, reason=repr(error))

    def settle(self) -> bool:
        self.unsettled = False
        return self._sharing.settle()

    def reset(self, pending: bool) -> None:
        self._sharing.reset()
        self.unsettled = pending

    def close(self) -> None:
        while self._replica._segments:
            self._replica._segments.popitem()[1].clear()
        self.control.close()
        self._sharing.close()
