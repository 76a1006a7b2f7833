"""Callbacks that run on one rank of several, and so may neither wait for the others nor change the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from cudabind.core import Buffer, Stream
from cudabind.train.checksums import Checksums
from cudabind.train.model import FrameworkModel, untrained_of, weights_of
from cudabind.train.settings import differing, settings_of
from cudabind.train.solver.hooks import EACH_ITS_OWN, Callback, call_alone, overrides
from cudabind.train.solver.solver import Solver
from cudabind.train.user_code import is_users

# No step follows these, and `fit` broadcasts what the first has changed.
_AFTER_TRAINING = ("on_finish", "on_close")


class OnOneRank(Callback):
    """Runs a callback that the other ranks lack."""

    def __init__(self, callback: Callback, stream: Stream, has_peers: bool) -> None:
        self._callback, methods = callback, overrides(callback)
        users = [name for name in methods if is_users(getattr(callback, name))]
        self._change_watch = watch = ChangeWatch(callback, stream) if has_peers and users else None
        for name, method in methods.items():
            if watch is not None and name in users and name not in _AFTER_TRAINING:
                method = partial(watch.call, method)
            setattr(self, name, partial(call_alone, method))

    def _unwrapped(self) -> Callback:
        return self._callback


class ChangeWatch:
    """Compares the model before and after each call of one callback.

    Values are compared on the device, so the host does not wait, and hears of a change a few steps later.
    An attribute that the model's own passes write is no setting, since a callback may just have run a pass.
    """

    def __init__(self, callback: Callback, stream: Stream) -> None:
        self._name, self._checksums = type(callback).__name__, Checksums(stream)
        self._weights: dict[str, Buffer] = {}
        self._before: dict[str, object] | None = None  # while the callback runs
        # The iteration and the settings when it last ended.
        self._latest: tuple[int, dict[str, object]] = (0, {})
        self._suspects: set[str] = set()
        self._written_by_passes: set[str] = set()

    def attach(self, solver: Solver) -> None:
        self._latest = solver.iteration, self._look(solver)[0]

    def call(self, method: Callable[..., object], solver: Solver, *args: object) -> None:
        if self._before is not None:  # from within another of its methods
            method(solver, *args)
            return
        self._begin(solver)
        max_iter = solver.max_iter
        try:
            method(solver, *args)
            self._end(solver)
            if max_iter is not None and (solver.max_iter is None or solver.max_iter > max_iter):
                self._refuse("max_iter")  # a lower one stops all ranks
        finally:
            self._before = None

    @contextmanager
    def paused(self, solver: Solver) -> Iterator[None]:
        """For an evaluation, in which the model may change itself."""
        if running := self._before is not None:
            self._end(solver)
        try:
            yield
        finally:
            if running:
                self._begin(solver)

    def _look(self, solver: Solver) -> tuple[dict[str, object], dict[str, Buffer]]:
        solver._refresh_model()
        model = solver.model
        self._weights = self._weights or weights_of(model)
        untrained = untrained_of(model)
        own = model._settings() if isinstance(model, FrameworkModel) else settings_of({"": model})
        rest = solver._update.settings()
        return own | rest | dict.fromkeys(untrained, Buffer), self._weights | untrained

    def _begin(self, solver: Solver) -> None:
        self._before, buffers = self._look(solver)
        self._judge(solver, self._before)
        self._checksums.add(buffers)

    def _end(self, solver: Solver) -> None:
        before, (after, buffers) = self._before or {}, self._look(solver)
        self._suspects |= differing(before, after)
        self._latest = solver.iteration, after
        self._checksums.subtract(buffers)

    def raise_if_changed(self, solver: Solver) -> None:
        """With the stream idle, and no further step to come."""
        self._judge(solver, self._look(solver)[0], at_end=True)

    def _judge(self, solver: Solver, settings: dict[str, object], at_end: bool = False) -> None:
        iteration, earlier = self._latest
        if stepped := solver.iteration != iteration:
            self._written_by_passes |= differing(earlier, settings)
        self._suspects -= self._written_by_passes
        if self._suspects and (stepped or at_end):
            self._refuse(min(sorted(self._suspects), key=len))
        if (name := self._checksums.changed()) is not None:
            self._refuse(name)

    def _refuse(self, name: str) -> None:
        raise ValueError(
            f"the callback {self._name} changed {name!r}, but runs on rank 0 alone, so the ranks would "
            f"drift apart: {EACH_ITS_OWN}"
        )
