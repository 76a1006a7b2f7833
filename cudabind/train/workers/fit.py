"""Data-parallel training in one call."""

import copy
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, Unpack, cast

from cudabind.comm import DEFAULT_TIMEOUT, Comm
from cudabind.core import Device, Stream
from cudabind.core import devices as all_devices
from cudabind.errors import Unavailable
from cudabind.train.batches import map_leaves
from cudabind.train.checks import at_least
from cudabind.train.data.prefetch.prefetcher import Prefetcher
from cudabind.train.data.transform import Transforms
from cudabind.train.distributed.exchanges.replica import Exchange
from cudabind.train.model import Model
from cudabind.train.optim.parameters import Parameters
from cudabind.train.optim.rules import Optimizer
from cudabind.train.solver.callbacks import Evaluate, History
from cudabind.train.solver.hooks import EACH_ITS_OWN, Callback, Hooks
from cudabind.train.solver.snapshotting import Snapshots
from cudabind.train.solver.solver import Solver
from cudabind.train.worker_group import wait_for_workers
from cudabind.train.workers.data import Data, Feeding, is_function, require_data
from cudabind.train.workers.lone_callbacks import OnOneRank
from cudabind.train.workers.running import Run, Worker, join_threads

_Model = TypeVar("_Model", bound=Model)


class _SolverSettings(TypedDict, total=False):
    iter_size: int
    average_loss: int
    nonfinite: Literal["raise", "warn"]
    graphs: bool | Literal["auto"]
    run_ahead: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Fitted(Generic[_Model]):
    """What `fit` leaves: rank 0's model or, under a launcher, this process's. Its stream is open and idle."""

    model: _Model
    """What `build` made, trained and still open."""
    history: History
    """The steps' results, and the test data's metrics."""
    stream: Stream
    """The model's."""
    rank: int
    """Of the worker whose model this is."""
    iteration: int
    """The steps that were taken, with those of a resumed snapshot."""
    stopped: bool
    """Whether a stop ended it early."""
    bytes_sent: int
    """As `Solver.bytes_sent`."""
    _owned: ExitStack = field(repr=False)

    def close(self) -> None:
        """Close the model, its stream and its worker's handles, as dropping this does. The model may wait."""
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._owned.__exit__(*exception)


def fit(
    build: Callable[[Worker], _Model],
    data: Data,
    optimizer: Optimizer,
    devices: Iterable[Device | str] | Device | str | None = None,
    *,
    workers: int | None = None,
    exchange: Exchange | None = None,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    drop_last: bool = False,
    epochs: int | None = None,
    max_iter: int | None = None,
    steps: int | None = None,
    transform: Transforms = None,
    test: Data | None = None,
    test_every: int | None = None,
    callbacks: Iterable[Callback] | Callable[[Worker], Iterable[Callback]] = (),
    seed: int = 0,
    cancel: threading.Event | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    **settings: Unpack[_SolverSettings],
) -> Fitted[_Model]:
    """Train a model on one or several devices, and wait until that is done.

    It starts a thread for each worker. Under torchrun, mpirun or srun, each process is one worker. Training
    goes to the data's end unless `epochs`, `max_iter` or `steps` ends it. Failures and stops are as in
    `run_workers`.

    Args:
        build: Makes a worker's own model. The workers call it one after the other, so that a framework's seed
            gives the same start each time.
        data: A tuple of arrays or a mapping of columns, whose rows the workers share. Or a source or an
            iterable, whose batches go to the workers in turn. Or a function of the worker that gives its own
            source or iterable. Under a launcher, data that is sharded already is used as it is.
        optimizer: An update rule, or a `cudabind.torch.TorchOptimizer`.
        devices: By default every GPU. Without a GPU, give `cb.devices("host")`.
        workers: By default one for each device. More take the devices in turn. A launcher overrides it.
        exchange: With several workers, the default is `AverageGradients()`.
        batch_size: For arrays and columns, the rows of all workers together, and a multiple of their number.
        shuffle: For arrays and columns, which are shuffled unless this is False.
        drop_last: For arrays and columns, whether to leave out an epoch's last batch if it is short.
        epochs: How often to go through the data. A source has its own `epochs` instead, and may be endless.
        max_iter: The iteration at which training ends.
        steps: Overrides `max_iter`, and counts from the snapshot that is resumed.
        transform: As for a `Prefetcher`. The test data gets it with `training=False`.
        test: Data to evaluate at the end, whose metrics go into the history. Rank 0 evaluates it, or each
            worker its own part if it is sharded or a function of the worker.
        test_every: The steps between further evaluations. `test` then cannot be an iterator.
        callbacks: A list, which runs on rank 0, or a function that gives each worker's own. A `History` among
            them replaces the one that keeps every step's result, as a long run may want.
        seed: For the workers' generators, and the shuffle of arrays, columns or a DataLoader.
        cancel: Setting this event stops all workers.
        timeout: The communicator's, in seconds.
        **settings: `iter_size`, `average_loss`, `nonfinite`, `graphs` and `run_ahead`, as for a `Solver`.

    Returns:
        Rank 0's model and history, or under a launcher this process's. The model is open until this is
            closed.

    Raises:
        Unavailable: There is no GPU, and `devices` is not given.
        TypeError: `build` is a model and not a function, or the data has none of the forms above.
        ValueError: A setting does not fit the data, the data is sharded for other ranks, or a callback on
            rank 0 alone has changed the model.

    Examples:
        >>> class Slope:
        ...     def __init__(self, worker):
        ...         self.parameters = train.Parameters(worker.device, {"w": 1})
        ...         self.loss = worker.device.zeros(1, "float32")
        ...
        ...     def forward_backward(self, stream, batch):
        ...         stream.copy(self.parameters.grad("w"), batch[0])
        ...         return self.loss
        >>> data = (np.float32([1, 3]),)  # a row for each worker
        >>> with train.fit(Slope, data, train.SGD(1), cb.devices("host", 2), batch_size=2) as fitted:
        ...     fitted.stream.download(fitted.model.parameters.weight("w")).item()
        -2.0
    """
    if not callable(build) or (hasattr(build, "parameters") and not isinstance(build, type)):
        raise TypeError(
            f"build must be a function that makes a worker's own model, not {type(build).__name__}"
        )
    if unknown := settings.keys() - (known := _SolverSettings.__annotations__):
        raise TypeError(f"fit has no setting {min(unknown)!r}. A solver's are {', '.join(known)}.")
    if test is not None:
        require_data("test", test)
        if isinstance(test, Iterator) and test_every is not None:
            raise TypeError(f"test_every needs test data that can be read again, not a {type(test).__name__}")
    elif test_every is not None:
        raise ValueError("test_every needs test data")
    steps = None if steps is None else at_least(0, "steps", steps)
    ranks, size, join = _places(devices, workers)
    if not callable(callbacks) and Hooks(callbacks := list(callbacks)).watch_gradients and size > 1:
        raise ValueError(
            f"a list of callbacks runs on rank 0, but on_gradients_ready must run on all: {EACH_ITS_OWN}"
        )
    endless = max_iter is not None or steps is not None
    feeding = Feeding(
        data,
        ranks,
        size,
        batch_size=batch_size,
        epochs=epochs,
        endless=endless,
        shuffle=shuffle,
        drop_last=drop_last,
        seed=seed,
    )
    sharded = test is not None and (is_function(test) or feeding.is_sharded("test", test))

    def solver_for(worker: Worker, model: Model, stack: ExitStack) -> tuple[Solver, History]:
        stream = worker.stream
        batches = stack.enter_context(Prefetcher(feeding.training(worker), stream, transform=transform))
        own: list[Callback] = []
        if test is not None and (sharded or not worker.rank):
            source = feeding.test(test, worker, batches.batch_size)
            tests = stack.enter_context(Prefetcher(source, stream, transform=_for_tests(transform)))
            own.append(Evaluate(tests, test_every, at_start=False, sharded=sharded))
        own += callbacks(worker) if callable(callbacks) else _for_rank(worker, ranks[0], callbacks)
        if (history := next((each for each in own if isinstance(each, History)), None)) is None:
            history = History()
            own = [history, *own] if worker.rank == ranks[0] else own  # nobody gets the others'
        solver = Solver(
            model, batches, optimizer,
            stream=stream, comm=worker.comm, exchange=exchange, max_iter=max_iter, callbacks=own, **settings,
        )  # fmt: skip
        return stack.enter_context(solver), history

    def work(worker: Worker) -> Fitted[_Model] | None:
        with ExitStack() as kept:
            with ExitStack() as stack, run.reporting(worker.comm):
                model = _build_in_turn(build, worker, ranks, kept)
                solver, history = solver_for(worker, model, stack)
                solver.max_iter = max_iter if steps is None else solver.iteration + steps
                with solver._call():  # after which a callback's `close` takes effect
                    solver.solve()
                    stopped = solver.stopped or solver.stopping  # which may have cut the last test short
                    if size > 1:  # it also keeps any process from leaving during rank 0's last test
                        solver._refresh_model()
                        solver._replicas.take_rank_0s()  # which its last callbacks may have changed
                worker.stream.synchronize()
            if worker.rank != ranks[0]:
                return None
            owned = worker._owned.pop_all()
            owned.enter_context(kept.pop_all())
        return Fitted(
            model=model, history=history, stream=worker.stream, rank=worker.rank, iteration=solver.iteration,
            stopped=stopped, bytes_sent=solver.bytes_sent, _owned=owned,
        )  # fmt: skip

    run = Run(work, seed, cancel)
    with closing(feeding):
        fitted = run.on(join(timeout))[0]
    assert fitted is not None
    return fitted


def _places(
    devices: Iterable[Device | str] | Device | str | None, workers: int | None
) -> tuple[list[int], int, Callable[[float], list[Comm]]]:
    """This process's ranks, how many there are in all, and what joins them."""
    given = [devices] if isinstance(devices, Device | str) else all_devices() if devices is None else devices
    if not (choices := list(map(Device, given))):
        if devices is not None:
            raise ValueError("devices is empty")
        if Comm.launched():
            with suppress(Unavailable):  # which tells the other ranks, whose machines may have GPUs
                Comm.from_env()
        raise Unavailable('there is no GPU: to train without one, give devices=cb.devices("host")')
    count = len(choices) if workers is None else at_least(1, "workers", workers)
    rank, size, local_rank = Comm.launched() or (0, 1, 0)
    if size == 1:
        members = [choices[number % len(choices)] for number in range(count)]
        return list(range(count)), count, lambda timeout: join_threads(members, timeout)
    if choices[0].kind == "host":  # which processes do not compete for
        local_rank = local_rank or 0
    device = None if devices is None or local_rank is None else choices[local_rank % len(choices)]
    return [rank], size, lambda timeout: [Comm.from_env(device, timeout=timeout)]


def _build_in_turn(
    build: Callable[[Worker], _Model], worker: Worker, ranks: Sequence[int], stack: ExitStack
) -> _Model:
    """So that models which draw from a framework's one generator start as the program's seed has it."""
    for rank in ranks:
        if rank == worker.rank:
            model: Any = build(worker)
            if hasattr(model, "__exit__"):
                stack.push(model)
            elif isinstance(getattr(model, "parameters", None), Parameters):
                stack.callback(model.parameters.close)
        wait_for_workers(worker.comm)
    return cast(_Model, model)


def _for_rank(worker: Worker, first: int, callbacks: Iterable[Callback]) -> list[Callback]:
    """A snapshot takes every rank. This process's `first` has the caller's own, and the caller's history."""
    rank, own = worker.rank, list[Callback]()
    for each in callbacks:
        if isinstance(each, Snapshots):
            own.append(each if rank == first else copy.copy(each))
        elif isinstance(each, History):
            own += [each] * (rank == first)
        elif not rank:
            own.append(OnOneRank(each, worker.stream, has_peers=worker.size > 1))
    return own


def _for_tests(transform: Transforms) -> Transforms:
    tree = list(transform) if isinstance(transform, Sequence) else transform
    return cast(Transforms, map_leaves(lambda each: each and dataclasses.replace(each, training=False), tree))
