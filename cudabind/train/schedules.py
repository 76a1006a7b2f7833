"""Learning-rate schedules, which are functions of `i`, the number of completed steps.

Each raises `ValueError` when it is made with a setting that is out of range.

Examples:
    >>> rate = train.schedules.Warmup(train.schedules.Step(1.0, 0.5, stepsize=4), steps=2)
    >>> [rate(i) for i in range(6)]
    [0.0, 0.5, 1.0, 1.0, 0.5, 0.5]
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from cudabind.train.checks import at_least, finite, within

__all__ = ["Cosine", "Exp", "Fixed", "Inv", "MultiStep", "Poly", "Schedule", "Sigmoid", "Step", "Warmup"]

Schedule = Callable[[int], float]


@dataclass(frozen=True)
class Fixed:
    """A constant rate.

    Args:
        lr: The rate.
    """

    lr: float

    def __post_init__(self) -> None:
        within(0, math.inf, "lr", self.lr)

    def __call__(self, i: int, /) -> float:
        return self.lr


@dataclass(frozen=True)
class _Geometric:
    lr: float
    gamma: float

    def __post_init__(self) -> None:
        within(0, math.inf, "lr", self.lr)
        within(0, math.inf, "gamma", self.gamma)


@dataclass(frozen=True)
class Step(_Geometric):
    """`lr * gamma ** (i // stepsize)`.

    Args:
        lr: The first rate.
        gamma: The factor of each change.
        stepsize: The steps between two changes.
    """

    stepsize: int

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, "stepsize", self.stepsize)

    def __call__(self, i: int, /) -> float:
        return self.lr * self.gamma ** (i // self.stepsize)


@dataclass(frozen=True)
class Exp(_Geometric):
    """`lr * gamma ** i`.

    Args:
        lr: The first rate.
        gamma: The factor of each step.
    """

    def __call__(self, i: int, /) -> float:
        return self.lr * self.gamma**i


@dataclass(frozen=True)
class Inv(_Geometric):
    """`lr * (1 + gamma * i) ** -power`.

    Args:
        lr: The first rate.
        gamma: How much the base grows in each step.
        power: The exponent of the decay.
    """

    power: float

    def __post_init__(self) -> None:
        super().__post_init__()
        finite("power", self.power)

    def __call__(self, i: int, /) -> float:
        return self.lr * math.pow(1 + self.gamma * i, -self.power)


@dataclass(frozen=True)
class MultiStep(_Geometric):
    """`lr * gamma ** k`, where `k` counts the milestones that `i` has reached.

    Args:
        lr: The first rate.
        gamma: The factor of each change.
        milestones: The iterations at which the rate changes, in rising order.
    """

    milestones: Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        milestones = tuple(at_least(0, "a milestone", each) for each in self.milestones)
        if any(earlier >= later for earlier, later in itertools.pairwise(milestones)):
            raise ValueError(f"milestones must rise, but are {milestones}")
        object.__setattr__(self, "milestones", milestones)

    def __call__(self, i: int, /) -> float:
        return self.lr * self.gamma ** bisect.bisect_right(self.milestones, i)


@dataclass(frozen=True)
class Poly:
    """`lr * (1 - i / max_iter) ** power`.

    Args:
        lr: The first rate.
        power: The exponent of the decay. With 1 it is linear.
        max_iter: The iteration from which the rate stays at its last value.
    """

    lr: float
    power: float
    max_iter: int

    def __post_init__(self) -> None:
        within(0, math.inf, "lr", self.lr)
        within(0, math.inf, "power", self.power)
        at_least(1, "max_iter", self.max_iter)

    def __call__(self, i: int, /) -> float:
        return self.lr * math.pow(max(1 - i / self.max_iter, 0), self.power)


@dataclass(frozen=True)
class Sigmoid:
    """`lr / (1 + exp(-gamma * (i - stepsize)))`.

    Args:
        lr: The highest rate.
        gamma: The steepness. The rate rises if this is positive, and falls if it is negative.
        stepsize: The iteration at which the rate is half of `lr`.
    """

    lr: float
    gamma: float
    stepsize: int

    def __post_init__(self) -> None:
        within(0, math.inf, "lr", self.lr)
        finite("gamma", self.gamma)
        at_least(1, "stepsize", self.stepsize)

    def __call__(self, i: int, /) -> float:
        x = self.gamma * (i - self.stepsize)
        return self.lr * math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))  # in which nothing overflows


@dataclass(frozen=True)
class Cosine:
    """Half a cosine, from `lr` down to `final_lr`.

    Args:
        lr: The first rate.
        max_iter: The iteration from which the rate stays at `final_lr`.
        final_lr: The last rate.
    """

    lr: float
    max_iter: int
    _: KW_ONLY
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        within(0, math.inf, "lr", self.lr)
        within(0, math.inf, "final_lr", self.final_lr)
        at_least(1, "max_iter", self.max_iter)

    def __call__(self, i: int, /) -> float:
        left = (1 + math.cos(math.pi * min(i / self.max_iter, 1))) / 2
        return self.final_lr + (self.lr - self.final_lr) * left


@dataclass(frozen=True)
class Warmup:
    """A rate or a schedule, times a factor that rises linearly to 1.

    Args:
        lr: A number, or a schedule, which is called with the same `i`.
        steps: The iteration at which the factor reaches 1.
        start: The factor in the first step.
    """

    lr: float | Schedule
    steps: int
    _: KW_ONLY
    start: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.lr):
            within(0, math.inf, "lr", self.lr)
        at_least(0, "steps", self.steps)
        within(0, 1, "start", self.start)

    def __call__(self, i: int, /) -> float:
        rate = self.lr(i) if callable(self.lr) else self.lr
        return rate if i >= self.steps else rate * (self.start + (1 - self.start) * i / self.steps)
