"""What a callback is, and how a solver calls it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Protocol

from cudabind.errors import NonFiniteGradient
from cudabind.train.optim.results import StepResult
from cudabind.train.user_code import is_users

if TYPE_CHECKING:
    from cudabind.train.solver.solver import Solver

EACH_ITS_OWN = "give each worker its own, with callbacks=lambda worker: [...]"


class Callback:
    """The base of a solver's callbacks. Override the methods that you need.

    A solver calls its callbacks in their order, on its own thread, and outside any graph. `on_step_start`,
    `on_gradients_ready` and `on_step_end` are called as a step is enqueued. Work that they put on
    `solver.stream`, or do on a `TorchModel`'s module, runs at that point of the step.

    A callback with `state_dict()` and `load_state_dict(state)` has its state in snapshots. A resumed solver
    loads the state after every `on_attach`.
    """

    _change_watch: Watch | None = None  # which is attached before any callback is

    def on_attach(self, solver: Solver) -> None:
        """The solver has been built."""

    def on_step_start(self, solver: Solver) -> None:
        """The step has its first batch, but no rate yet."""

    def on_gradients_ready(self, solver: Solver) -> None:
        """`parameters.grads` is `iter_size` times the mean gradient: shared among ranks, but not clipped."""

    def on_step_end(self, solver: Solver) -> None:
        """`solver.iteration` now counts this step."""

    def on_result(self, solver: Solver, result: StepResult) -> None:
        """The device has finished a step. Called for each in turn, up to `run_ahead` steps late."""

    def on_metrics(self, solver: Solver, metrics: Mapping[str, float]) -> None:
        """`solver.report` was called, as it is after an evaluation."""

    def on_settle(self, solver: Solver) -> None:
        """The exchange has changed the weights outside a step, as a last average does."""

    def on_finish(self, solver: Solver) -> None:
        """`solve` is over, or a call was stopped, as `solver.stopped` tells. No step is pending."""

    def on_close(self, solver: Solver) -> None:
        """The solver is being closed."""

    def _common_settings(self) -> tuple[object, ...]:
        """What all ranks must have alike, since it makes collectives."""
        return ()

    def _is_quiet(self, solver: Solver, iteration: int) -> bool:
        """Whether its built-in hooks neither use a device nor run the user's code, after so many steps."""
        return True

    def _unwrapped(self) -> Callback:
        """The callback that the user gave."""
        return self


class Watch(Protocol):
    """Looks out for a callback's changes to the model, on a rank that alone has that callback."""

    def attach(self, solver: Solver) -> None: ...
    def paused(self, solver: Solver) -> AbstractContextManager[None]: ...
    def raise_if_changed(self, solver: Solver) -> None: ...


_NAMES = [name for name in vars(Callback) if name.startswith("on_")]
_OF_EVERY_STEP = ("on_step_start", "on_step_end", "on_result")
_MOST_ASKED = 3  # iterations ahead. To know of a snapshot further off, a rank would wait for its device.
_IsQuiet = Callable[["Solver", int], bool]


class Hooks:
    """For each hook, the methods that override it. The rest would only slow a step."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self.methods: dict[str, list[Callable[..., object]]] = {name: [] for name in _NAMES}
        # For those that are not always quiet: of any hook of a step, and of `on_step_start`.
        self._askers: tuple[list[_IsQuiet], list[_IsQuiet]] = [], []
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"a callback must be an instance of train.Callback, not {callback!r}")
            for name, method in overrides(callback).items():
                self.methods[name].append(method)
            own = callback._unwrapped()
            for askers, names in zip(self._askers, (_OF_EVERY_STEP, _OF_EVERY_STEP[:1]), strict=True):
                if any(is_users(getattr(own, name)) for name in names):
                    askers.append(lambda solver, iteration: False)
                elif type(own)._is_quiet is not Callback._is_quiet and overrides(own).keys() & set(names):
                    askers.append(own._is_quiet)
        self.watch_gradients = bool(self.methods["on_gradients_ready"])
        self.want_results = bool(self.methods["on_result"])

    def users_have(self, hook: str) -> bool:
        return any(getattr(method, "func", None) is call_users for method in self.methods[hook])

    def are_quiet(self, solver: Solver, iteration: int, at_start: bool = False) -> bool:
        """As `Callback._is_quiet`, of all."""
        askers = self._askers[at_start]
        return not askers or all(is_quiet(solver, iteration) for is_quiet in askers)

    def quiet_steps(self, solver: Solver, iteration: int, most: int) -> int:
        """For how many iterations from this one all are quiet."""
        if not self._askers[0]:
            return most
        # Snapshots are known only as far ahead as steps may be pending.
        most = min(most, solver._results.depth, _MOST_ASKED)
        return next((at for at in range(most) if not self.are_quiet(solver, iteration + at)), most)

    def call(self, hook: str, solver: Solver, *args: object) -> None:
        for method in self.methods[hook]:
            method(solver, *args)

    def call_all(self, hook: str, solver: Solver, first: int = 0) -> None:
        """One callback's failure must not cost a later one its snapshot, unless that would be a bad one."""
        for number, method in enumerate(self.methods[hook][first:], first + 1):
            try:
                method(solver)
            except Exception as error:
                if not isinstance(error, NonFiniteGradient):
                    self.call_all(hook, solver, number)
                raise

    def call_last(self, hook: str, callback: Callback) -> None:
        method = getattr(callback, hook)
        self.methods[hook].sort(key=lambda each: method in (each, *getattr(each, "args", ())))


def overrides(callback: Callback) -> dict[str, Callable[..., object]]:
    """By hook, as a solver calls them."""
    methods = {name: getattr(callback, name) for name in _NAMES}
    return {
        name: partial(call_users, method) if is_users(method) else method
        for name, method in methods.items()
        if getattr(method, "__func__", None) is not getattr(Callback, name)
    }


def call_users(method: Callable[..., object], solver: Solver, *args: object) -> None:
    segment = solver._segment
    segment.give_control()
    try:
        method(solver, *args)
    finally:  # it may have called the solver, and gone on after that
        segment.caller_had_control = True


def call_alone(method: Callable[..., object], solver: Solver, *args: object) -> None:
    was, solver._alone = solver._alone, True
    try:
        method(solver, *args)
    finally:
        solver._alone = was
