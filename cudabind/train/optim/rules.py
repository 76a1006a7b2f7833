"""Update rules. An optimizer is settings only: its state belongs to the solver.

In the formulas, `a` is the rate times the parameter's `lr_mult`, and `g` the clipped gradient with its decay.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from cudabind.train.checks import within
from cudabind.train.schedules import Schedule

_LEAST_EPS = float(np.finfo(np.float32).tiny)  # less would round to 0, and 0 / 0 would reach the weights
_RATE_LIMIT = float(np.finfo(np.float32).max)  # more would round to infinity, and reach the weights too


@dataclass(frozen=True)
class Optimizer:
    """The base of the update rules, with the settings that they share. Its state belongs to the solver.

    In the rules' formulas, `w` is a weight, `g` its clipped gradient with the decay added, and `a` the rate
    times the parameter's `lr_mult`. All state starts at zero.

    Args:
        lr: The rate, or a function of the number of completed steps that gives it.
        weight_decay: This, times the parameter's `decay_mult`, times `w`, is added to the clipped gradient.
        regularization: With "L1", the decay uses `sign(w)` in place of `w`.
        clip_norm: A gradient whose L2 norm over all parameters exceeds this is scaled down to it.

    Raises:
        ValueError: A setting is out of range.
    """

    lr: float | Schedule
    _: KW_ONLY
    weight_decay: float = 0.0
    regularization: Literal["L1", "L2"] = "L2"
    clip_norm: float | None = None

    _rule: ClassVar[str]
    _slots: ClassVar[tuple[str, ...]]  # names of the state, as snapshots have them
    # How much of itself each of two slots keeps in a step: a number, or the name of a setting.
    _keeps: ClassVar[tuple[float | str, float | str]] = 0, 0

    def __post_init__(self) -> None:
        if not hasattr(self, "_rule"):
            raise TypeError("Optimizer is only the base of the rules: take SGD, Adam or another")
        if not callable(self.lr):
            within(0, _RATE_LIMIT, "lr", self.lr)
        within(0, math.inf, "weight_decay", self.weight_decay)
        if self.regularization not in ("L1", "L2"):
            raise ValueError(f'regularization must be "L1" or "L2", not {self.regularization!r}')
        if self.clip_norm is not None and not within(0, math.inf, "clip_norm", self.clip_norm):
            raise ValueError("clip_norm must be above 0, or None for no clipping")
        for name in ("momentum", "rho", "beta1", "beta2"):
            within(0, 1, name, getattr(self, name, 0))
        within(_LEAST_EPS, math.inf, "eps", self._constants()[2])

    def rate(self, iteration: int) -> float:
        """The learning rate after `iteration` completed steps.

        Raises:
            ValueError: The schedule gave no number, or one that is negative or not finite as a float32.
        """
        rate = self.lr(iteration) if callable(self.lr) else self.lr
        if not (hasattr(rate, "__float__") and 0 <= (number := float(rate)) < _RATE_LIMIT):
            raise ValueError(f"lr must be in [0, {_RATE_LIMIT:g}), but is {rate!r} at iteration {iteration}")
        return number

    def _update_for(self, model: object) -> Any:
        """What a solver calls in place of `Update`, if anything."""

    def _state(self) -> tuple[str, ...]:
        return self._slots

    def _constants(self) -> tuple[float, float, float]:
        """The values of `_keeps`, and `eps`."""
        first, second = (getattr(self, it) if isinstance(it, str) else it for it in self._keeps)
        return first, second, getattr(self, "eps", 1)


@dataclass(frozen=True)
class SGD(Optimizer):
    """`h = momentum * h + a * g`, then `w -= h`. The shared settings are `Optimizer`'s.

    Args:
        momentum: How much of `h` a step keeps. With 0, the rule has no state.
    """

    momentum: float = 0.0

    _rule, _slots, _keeps = "SGD", ("history",), ("momentum", 0)

    def _state(self) -> tuple[str, ...]:
        return self._slots if self.momentum else ()


@dataclass(frozen=True)
class Nesterov(SGD):
    """`h = momentum * h + a * g`, then `w -= momentum * h + a * g`. The shared settings are `Optimizer`'s.

    Args:
        momentum: How much of `h` a step keeps.
    """

    momentum: float = 0.9

    _rule = "Nesterov"


@dataclass(frozen=True)
class AdaGrad(Optimizer):
    """`h += g * g`, then `w -= a * g / (sqrt(h) + eps)`. The shared settings are `Optimizer`'s.

    Args:
        eps: Keeps the divisor above 0.
    """

    _: KW_ONLY
    eps: float = 1e-8

    _rule, _slots, _keeps = "AdaGrad", ("squares",), (1, 0)


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """`h = rho * h + (1 - rho) * g * g`, then `w -= a * g / (sqrt(h) + eps)`.

    The shared settings are `Optimizer`'s.

    Args:
        rho: How much of `h` a step keeps.
        eps: Keeps the divisor above 0.
    """

    rho: float = 0.99
    _: KW_ONLY
    eps: float = 1e-8

    _rule, _slots, _keeps = "RMSProp", ("squares",), ("rho", 0)


@dataclass(frozen=True)
class AdaDelta(Optimizer):
    """`d = g * sqrt((s + eps) / (h + eps))`, then `w -= a * d`. The shared settings are `Optimizer`'s.

    `h` is a running mean of `g * g` that includes this step, and `s` one of `d * d` that does not.

    Args:
        rho: How much of `h` and `s` a step keeps.
        eps: Keeps both sides of the quotient above 0.
    """

    lr: float | Schedule = 1.0
    rho: float = 0.9
    _: KW_ONLY
    eps: float = 1e-6

    _rule, _slots, _keeps = "AdaDelta", ("squares", "deltas"), ("rho", "rho")


@dataclass(frozen=True)
class Adam(Optimizer):
    """`w -= a * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)`, as in Caffe.

    `m` and `v` are running means of `g` and `g * g`, and `t` counts the updates from 1. The shared settings
    are `Optimizer`'s.

    Args:
        beta1: How much of `m` a step keeps.
        beta2: How much of `v` a step keeps.
        eps: Keeps the divisor above 0.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    _: KW_ONLY
    eps: float = 1e-8

    _rule, _slots, _keeps = "Adam", ("mean", "squares"), ("beta1", "beta2")


@dataclass(frozen=True)
class AdamW(Adam):
    """torch's AdamW. The other settings are `Adam`'s.

    Unlike in `Adam`, `eps` is added after the correction of `v`, and `t` counts each parameter's own updates.

    Args:
        weight_decay: The decay, times `a`, is taken from the weights, and never enters `g`.

    Examples:
        >>> train.AdamW(train.schedules.Cosine(0.5, max_iter=100), clip_norm=1.0).rate(50)
        0.25
    """

    _: KW_ONLY
    weight_decay: float = 0.01

    _rule = "AdamW"
