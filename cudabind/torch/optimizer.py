"""torch's own optimizers and schedulers in a solver."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from cudabind.torch.model import TorchModel
from cudabind.torch.weights.binding import identity
from cudabind.train import Optimizer, Parameters, Solver
from cudabind.train.optim.kernels import STAMP
from cudabind.train.optim.parameters import UNTOUCHED
from cudabind.train.optim.update import Update
from cudabind.train.settings import settings_of

_CLIP_EPS = 1e-6  # as `clip_grad_norm_` adds it


class TorchOptimizer(Optimizer):
    """Has a `TorchModel` updated by `torch.optim`'s optimizers and schedulers, whose state is in snapshots.

    Every step waits for its gradient, and runs the optimizer eagerly. The passes may still be replayed.

    Building a solver refuses `LBFGS`, which runs the model again, and `ReduceLROnPlateau`, which needs a
    metric. It also refuses the model's `lr_mult` and `decay_mult`, for which torch has parameter groups, and
    any built-in exchange but `AverageGradients`.

    Args:
        make: Each solver calls this with its own module. It returns an optimizer, or a list of them.
        scheduler: Is called with each optimizer, and returns its scheduler, which steps after every step.
        clip_norm: The gradient of all parameters is first clipped to this L2 norm.

    Raises:
        TypeError: `make` is an optimizer or its class, and not a function of the module.

    Examples:
        >>> optimizer = TorchOptimizer(
        ...     lambda module: torch.optim.NAdam(module.parameters(), lr=0.5),
        ...     scheduler=lambda nadam: torch.optim.lr_scheduler.ExponentialLR(nadam, 0.5),
        ... )
        >>> def build(worker):
        ...     return TorchModel(torch.nn.Linear(1, 1), torch.nn.functional.mse_loss, worker.stream)
        >>> with train.fit(build, (torch.ones(3, 1),) * 2, optimizer, "host", batch_size=1) as fitted:
        ...     [step.rate for step in fitted.history.steps]
        [0.5, 0.25, 0.125]
    """

    _rule, _slots = "SGD", ()  # for the norm's kernel, which is all that it uses of a rule
    make: Callable[[Any], Any]
    scheduler: Callable[[Any], Any] | None

    def __init__(
        self,
        make: Callable[[Any], Any],
        scheduler: Callable[[Any], Any] | None = None,
        clip_norm: float | None = None,
    ) -> None:
        if not callable(make) or isinstance(make, type):
            raise TypeError(
                "TorchOptimizer takes a function of the module, such as "
                f"`lambda module: torch.optim.AdamW(module.parameters())`, not {make!r}"
            )
        if scheduler is not None and not callable(scheduler):
            raise TypeError(f"scheduler must be a function of an optimizer, not {scheduler!r}")
        super().__init__(0.0, clip_norm=clip_norm)
        vars(self).update(make=make, scheduler=scheduler)

    def __repr__(self) -> str:
        return f"TorchOptimizer({self.make!r}, {self.scheduler!r}, clip_norm={self.clip_norm})"

    __eq__, __hash__ = object.__eq__, object.__hash__

    def rate(self, iteration: int) -> float:
        """Raises `TypeError`, since only a solver's own optimizers know the rate. See `StepResult.rate`."""
        raise TypeError("a TorchOptimizer's rate is in its parameter groups: see `optimizers_of`")

    @staticmethod
    def optimizers_of(solver: Solver) -> list[Any]:
        """The torch optimizers that a solver has made, for a callback that changes their groups. Never waits.

        Raises:
            TypeError: The solver has no `TorchOptimizer`.
        """
        if not isinstance(update := solver._update, _TorchUpdate):
            raise TypeError("this solver has no TorchOptimizer")
        return list(update.optimizers)

    def _update_for(self, model: object) -> Callable[..., Update]:
        return partial(_TorchUpdate, model)


class _TorchUpdate(Update):
    capturable = False

    def __init__(self, model: object, parameters: Parameters, optimizer: Any, *rest: Any) -> None:
        super().__init__(parameters, optimizer, *rest)
        if not isinstance(model, TorchModel):
            raise TypeError(f"a TorchOptimizer needs a TorchModel, not {type(model).__name__}")
        if self.sharded:
            self.require_flat_state()
        factors = (*model.parameters.lr_mult.values(), *model.parameters.decay_mult.values())
        if set(factors) != {1}:
            raise ValueError("a TorchOptimizer has parameter groups in place of lr_mult and decay_mult")
        self._model, self._clip_norm = model, optimizer.clip_norm
        self._read = parameters.device.pinned(len(parameters.shapes) + 1, "int64")
        with self._on_masters():
            made = optimizer.make(model.module)
            self.optimizers = list(made) if isinstance(made, list | tuple) else [made]
            _require_steppable(self.optimizers, model._binding.trained)
            schedulers = map(optimizer.scheduler, self.optimizers) if optimizer.scheduler else ()
            self._schedulers = [each for each in schedulers if each is not None]
        for each in self._schedulers:
            if not hasattr(each, "state_dict") or isinstance(
                each, torch.optim.lr_scheduler.ReduceLROnPlateau
            ):
                raise TypeError(
                    f"scheduler must give one that steps without a metric, not {type(each).__name__}: "
                    "step that in a callback, on `TorchOptimizer.optimizers_of(solver)`"
                )
        first = self.optimizers[0]
        self.rate = lambda iteration: float(first.param_groups[0]["lr"])
        self._as_made = copy.deepcopy([*self._groups(), *(each.state_dict() for each in self._schedulers)])
        self.rule = "+".join(f"torch.{type(each).__name__}" for each in self.optimizers)
        self.common_settings = [self.rule, *(_common_settings(each) for each in self.optimizers)]
        self.common_settings += [type(each).__name__ for each in self._schedulers]

    @contextmanager
    def _on_masters(self) -> Iterator[None]:
        self._model._give_control(self.timeout)
        with self._model._solver_call(), self._model._binding.as_masters():
            yield

    def require_flat_state(self) -> None:
        raise ValueError(
            "this exchange splits the optimizer's state or lets it differ between ranks, which a "
            "TorchOptimizer's cannot: use AverageGradients, or one of cudabind's own rules"
        )

    def settings(self) -> dict[str, object]:
        return settings_of({f"group {at}": SimpleNamespace(**it) for at, it in enumerate(self._groups())})

    def _read_measures(self) -> tuple[float, list[bool]]:
        """Wait. Return the gradient's norm, and for each parameter whether it is to be updated."""
        self.stream.copy(self._read[:-1], self._stamps)
        self.stream.copy(self._read[-1], self._counters[STAMP])
        self.stream.synchronize(self.timeout)
        (*stamps, stamp), norm = self._read.numpy().tolist(), self.results.norm_under_way()
        return norm, [each == stamp and math.isfinite(norm) for each in stamps]

    def _apply(self) -> None:
        binding, (norm, used) = self._model._binding, self._read_measures()
        factor = 1 / self.iter_size
        if self._clip_norm is not None:
            factor *= min(self._clip_norm / (norm + _CLIP_EPS), 1)
        if factor != 1 and any(used):
            self.rescale(factor)
        with self._on_masters():
            try:
                for each, wanted in zip(binding.bound, used, strict=True):
                    if not wanted:
                        each.parameter.grad = None
                for optimizer in self.optimizers:
                    _step(optimizer)
                for scheduler in self._schedulers:
                    scheduler.step()
            finally:
                binding.show_gradients()
                binding.accept_gradients()
        self.stream.fill(self.parameters.grads, UNTOUCHED)

    def _groups(self) -> list[dict[str, Any]]:
        """The settings of each parameter group."""
        return [it | {"params": None} for each in self.optimizers for it in each.param_groups]

    @property
    def extra_state(self) -> dict[str, Any]:
        parts = {"optimizers": self.optimizers, "schedulers": self._schedulers}
        state = {name: [each.state_dict() for each in part] for name, part in parts.items()}
        return state | {"as made": self._as_made}

    @extra_state.setter
    def extra_state(self, state: dict[str, Any]) -> None:
        if len(state["schedulers"]) != len(self._schedulers):
            raise ValueError(f"it has {len(state['schedulers'])} scheduler(s), not {len(self._schedulers)}")
        saved = copy.deepcopy([*state["optimizers"], *state["schedulers"]])
        groups = [group for each in saved[: len(self.optimizers)] for group in each["param_groups"]]
        for settings in zip(
            [*groups, *saved[len(self.optimizers) :]], state["as made"], self._as_made, strict=False
        ):
            _keep_new_settings(*settings)
        with self._on_masters():
            for each, own in zip((*self.optimizers, *self._schedulers), saved, strict=True):
                each.load_state_dict(own)


def _keep_new_settings(saved: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> None:
    """A setting that the resuming program has changed is its own, as it is with cudabind's rules."""
    changed = {name: new[name] for name in old.keys() & new.keys() if repr(old[name]) != repr(new[name])}
    if "initial_lr" in old and "initial_lr" in new:  # the schedule has moved the rate since
        changed["lr"] = saved["lr"] * (new["initial_lr"] / old["initial_lr"] if old["initial_lr"] else 1)
    saved |= copy.deepcopy(changed)


def _step(optimizer: Any) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam):
        for each in _parameters_of(optimizer):
            each.grad = None if each.grad is None else each.grad.to_sparse(1)
    optimizer.step()


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _common_settings(optimizer: Any) -> list[object]:
    groups = optimizer.param_groups
    return [(name, len(value) if name == "params" else value) for it in groups for name, value in it.items()]


def _require_steppable(optimizers: Sequence[object], trained: set[int]) -> None:
    for each in optimizers or [None]:
        if not isinstance(each, torch.optim.Optimizer):
            raise TypeError(f"make must return a torch optimizer, or a list of them, not {each!r}")
        closure = inspect.signature(each.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise TypeError(f"{type(each).__name__} runs the model again in its step, which a solver cannot")
        if any(it.requires_grad and identity(it) not in trained for it in _parameters_of(each)):
            raise ValueError(
                f"{type(each).__name__} has parameters that are not the model's: make it of the module that "
                "`make` is given, since each worker has its own"
            )
