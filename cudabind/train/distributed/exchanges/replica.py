"""What an exchange gets of a solver, what a solver asks of an exchange, and the solver's side of that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Final, Protocol

from cudabind.comm import Comm
from cudabind.core import Buffer, Event, Stream
from cudabind.train.distributed.control import ControlAllReduce
from cudabind.train.distributed.peers import Peers
from cudabind.train.optim.parameters import Parameters
from cudabind.train.optim.update import Update
from cudabind.train.segments import STEPS_TO_CAPTURE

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
    """What an exchange gets of one rank's solver. Only a solver makes one.

    Its collectives wait, raise and keep their operands alive as `Comm`'s do. Under NCCL, worker threads also
    wait for each other around each of them.

    Attributes:
        parameters: The model's.
        comm: The solver's.
        stream: The solver's.
        timeout: The solver's.
        rows: One int64, with this rank's rows in the current step.
        all_rows: One int64, with the rows of all ranks.
        counted: One float64, with what this rank's loss counts. That is its rows, unless the model has a
            `loss_count`.
        all_counted: One float64, with what all ranks' losses count.
        share: `counted / all_counted`, in the parameters' dtype.
    """

    def __init__(self, update: Update, control: ControlAllReduce, peers: Peers) -> None:
        self.parameters: Final[Parameters] = update.parameters
        self.comm: Final[Comm] = peers.comm
        self.stream: Final[Stream] = update.stream
        self.timeout: Final[float | None] = update.timeout
        self.rows: Final[Buffer] = control.rows
        self.all_rows: Final[Buffer] = control.all_rows
        self.counted: Final[Buffer] = control.counted
        self.all_counted: Final[Buffer] = control.all_counted
        self.share: Final[Buffer] = control.share
        self.optimizer_state: Final[Mapping[str, Buffer]] = update.state
        """Flat buffers, by slot."""
        self._update, self._peers, self._readiness = update, peers, Readiness(update.stream)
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
        """Call `enqueue`, or replay its work as a graph. All ranks must make the same calls.

        Args:
            key: Stands for the work. If the transport allows, it is captured the second time that a key
                comes.
            enqueue: Enqueues the same work whenever it has this key.
            stream: The one that `enqueue` uses. By default the solver's.
        """
        if not self._graphs:
            enqueue()
            return
        before = self._updates

        def counting_updates() -> int:
            enqueue()
            return self._updates - before

        self._updates = before + self._peers.run(("exchange", key), counting_updates, stream or self.stream)

    def all_reduce(
        self, buffer: Buffer, *, scale: Buffer | None = None, stream: Stream | None = None
    ) -> None:
        """Enqueue the communicator's `all_reduce`, as a sum in place, and count it in `solver.bytes_sent`."""
        self._peers.all_reduce(buffer, buffer, self._needed(scale), stream or self.stream)

    def reduce_scatter(self, buffer: Buffer, *, out: Buffer, scale: Buffer | None = None) -> None:
        """Enqueue the communicator's `reduce_scatter`, as a sum, and count it in `solver.bytes_sent`."""
        with self.together():
            self.comm.reduce_scatter(buffer, out=out, scale=self._needed(scale), stream=self.stream)
        self._peers.count(buffer)

    def _needed(self, scale: Buffer | None) -> Buffer | None:
        """A lone rank's share is 1."""
        return None if scale is self.share and self._lone else scale

    def all_gather(self, buffer: Buffer, *, out: Buffer) -> None:
        """Enqueue the communicator's `all_gather`, and count it in `solver.bytes_sent`."""
        with self.together():
            self.comm.all_gather(buffer, out=out, stream=self.stream)
        self._peers.count(out)

    def together(self, stream: Stream | None = None) -> AbstractContextManager[None]:
        """A block for a group or a call on `comm` itself, at which worker threads wait for each other."""
        return self._peers.together(stream)

    def count_sent(self, nbytes: int) -> None:
        """Add to `solver.bytes_sent`, for a call that was made on `comm` itself."""
        self._peers.bytes_sent += nbytes

    def watch(self, groups: Sequence[Sequence[str]]) -> None:
        """In `start`: ask to know when the gradients of each of these groups of parameters are complete."""
        self._readiness.watch(groups)

    def ready(self, group: int) -> Event | Stream:
        """What another stream must wait for, before it uses a watched group's gradients or `share`."""
        return self._readiness.marks.get(group, self.stream)

    def keep(self, name: str, buffer: Buffer, *, by_parameter: bool = False) -> None:
        """In `start`: have snapshots hold each rank's own contents of a buffer.

        Args:
            name: Its name in the snapshot.
            buffer: It is filled when a snapshot is restored.
            by_parameter: Whether it is laid out as `parameters.weights`. It is then stored by parameter,
                whatever the model's layout.

        Raises:
            ValueError: With `by_parameter`, the buffer has another shape than the weights.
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
    """An exchange at work on one rank.

    Every rank's methods are called in the same steps, with or without a batch, and must make the same
    collectives.
    """

    _is_uniform = False  # whether `step` always enqueues the same, and has no other effect

    @abstractmethod
    def step(self) -> None:
        """Enqueue the exchange behind the step's passes, and call `replica.update()` once.

        An exception aborts the communicator, since the ranks would be out of step.
        """

    def settle(self) -> bool:
        """When training ends or stops, enqueue what gives all ranks the same weights, with all they learned.

        Without this method, the ranks' weights must be equal after every step.

        Returns:
            Whether there was anything to do.
        """
        return False

    def reset(self) -> None:
        """A snapshot is being restored: forget what is pending. Then it fills the buffers that are kept."""
        return

    def close(self) -> None:
        """The solver is being closed, perhaps after a failure. Must not wait."""
        return


class Exchange(Protocol):
    """The settings of an exchange, which all ranks may share.

    With an attribute `sharded = True`, each rank's optimizer updates only its own row of
    `parameters.in_parts(size)`.
    """

    def start(self, replica: Replica) -> Sharing:
        """Allocate and load kernels, but make no collective: the other ranks may not be ready."""


class ExchangeRunner:
    """A solver's side of its exchange."""

    def __init__(self, exchange: Exchange, peers: Peers, update: Update, graphs: bool, watched: bool) -> None:
        self._peers, self.control = peers, ControlAllReduce(peers, update)
        peers.graphs = graphs and peers.comm.capturable
        self._replica = Replica(update, self.control, peers)
        self.readiness, self.kept = self._replica._readiness, self._replica._kept
        self._sharing = exchange.start(self._replica)
        if not isinstance(self._sharing, Sharing):
            raise TypeError(f"an exchange's start must return a train.Sharing, not {self._sharing!r}")
        self._replica._graphs = peers.graphs and update.capturable and not watched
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
            self._peers.abort(error)
            raise
        finally:
            replica._before_update = None
        self._steps += 1

    def repeats_with(self, rows: int) -> bool:
        """Whether this step is going to enqueue what every other with so many rows does."""
        is_settled = self._sharing._is_uniform and self._steps >= STEPS_TO_CAPTURE
        return is_settled and self.control.has_told(rows)

    def settle(self) -> bool:
        self.unsettled = False
        return self._sharing.settle()

    def reset(self, pending: bool) -> None:
        self._sharing.reset()
        self.unsettled = pending

    def close(self) -> None:
        self.control.close()
        self._sharing.close()
