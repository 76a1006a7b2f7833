"""Tells of the steps that were skipped, since their gradient was not finite."""

import math
from collections.abc import Callable

from cudabind.errors import NonFiniteGradient
from cudabind.train.optim.results import StepResult
from cudabind.train.user_code import warn

_MOST_OVERFLOWS = 24  # in a row, under loss scaling, by when the scale has fallen too far to be their cause


class Skips:
    """`spoiled_buffer` names a buffer of the model's that holds NaN. That is raised, even with "warn"."""

    def __init__(self, nonfinite: str, scaled: bool) -> None:
        if nonfinite not in ("raise", "warn"):
            raise ValueError(f'nonfinite must be "raise" or "warn", not {nonfinite!r}')
        self._raises = nonfinite == "raise"
        self.unnoted: list[StepResult] = []  # skipped steps, while other workers count on this one's next
        self.pending: list[int] = []  # iterations that have yet to be raised
        self._scaled, self._run = scaled, range(0)  # the latest skipped iterations in a row

    def note(self, result: StepResult, spoiled_buffer: Callable[[], str | None]) -> None:
        iteration, run = result.iteration, self._run
        self._run = range(run.start if run.stop == iteration else iteration, iteration + 1)
        overflow = self._scaled and len(self._run) <= _MOST_OVERFLOWS
        if overflow and math.isfinite(result.loss or 0):
            return
        # No scale causes a bad loss. But float16 may, now and then, and torch's scaler goes on after that.
        if (self._raises and not overflow) or spoiled_buffer():
            self.pending.append(iteration)
        else:
            warn(_skipping([iteration]))

    def raise_pending(self, spoiled_buffer: Callable[[], str | None]) -> None:
        skipped, self.pending = self.pending, []
        advice = 'To skip such steps and go on, give the solver or fit nonfinite="warn".'
        if spoiled := spoiled_buffer():
            advice = f"But the model's buffer {spoiled!r} now holds NaN: restore a snapshot, or reset it."
        raise NonFiniteGradient(f"{_skipping(skipped)}. {advice}", skipped[0])


def _skipping(iterations: list[int]) -> str:
    first, *later = iterations
    also = f"; nor was that of {', '.join(map(str, later))}" if later else ""
    return f"the gradient of iteration {first} was not finite, and did not reach the weights{also}"
