"""What crosses between host and device in every step, through rings in pinned memory and without a copy."""

import math
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cudabind.core import PreparedSequence, Stream
from cudabind.errors import Timeout, WorkFailed

_OUTCOME = struct.Struct("3d8x")  # the loss, the gradient's norm, and what the loss counted


@dataclass(frozen=True, slots=True)
class StepResult:
    """One step, once the device has finished it."""

    iteration: int
    """How many steps came before it."""
    loss: float | None
    """This rank's, or None if its batches counted nothing."""
    smoothed_loss: float | None
    """The mean of the latest `average_loss` losses, without those of skipped steps."""
    rate: float
    """The learning rate."""
    gradient_norm: float
    """Before clipping and decay."""

    @property
    def skipped(self) -> bool:
        """Whether the gradient was not finite, so that the step changed no weight."""
        return not math.isfinite(self.gradient_norm)


class Results:
    """Step `i` has slot `i % depth`, from when its rate is posted until its result is collected."""

    def __init__(self, stream: Stream, depth: int, average_loss: int) -> None:
        device = stream.device
        self._stream, self.depth = stream, depth
        self.rates, self.outcomes = device.pinned(depth, "float64"), device.pinned((depth, 4), "float64")
        self._rates: Any = self.rates.numpy().data  # quicker than an array, for single numbers
        self._outcomes: Any = self.outcomes.numpy().data
        self._finished = [device.event() for _ in range(depth)]
        self._records = [PreparedSequence(stream.record, event) for event in self._finished]
        self._lookahead = max(depth // 2 - 1, 0)  # steps to a later one, whose query stands for those before
        self.window: deque[float] = deque(maxlen=average_loss)
        self.enqueued = self.collected = self._known_finished = 0

    def post(self, rate: float) -> None:
        self._rates[self.enqueued % self.depth] = rate

    def add(self) -> None:
        self._stream.record(self._finished[self.enqueued % self.depth])
        self.enqueued += 1

    def add_after(self, enqueue: Callable[..., None], step: PreparedSequence) -> None:
        """As `add`, in one call with the step, which also makes the query that `collect` needs next."""
        depth, oldest = self.depth, self.enqueued + 1 - self.depth
        poll = (self._finished[(oldest + self._lookahead) % depth],) if oldest >= self._known_finished else ()
        enqueue(step, self._records[self.enqueued % depth], poll=poll)
        self.enqueued += 1

    def _read(self, slot: int, window: deque[float]) -> tuple[float | None, float]:
        """The step's loss and norm. The loss also goes into `window`, unless the step was skipped."""
        loss, norm, counted = _OUTCOME.unpack_from(self._outcomes, slot * _OUTCOME.size)
        if counted and math.isfinite(norm):
            window.append(loss)
        return loss if counted else None, norm

    def norm_under_way(self) -> float:
        """Of the step that has yet to be added. The stream must be idle."""
        return float(self._outcomes[self.enqueued % self.depth, 1])

    def wait_for(self, iteration: int, timeout: float | None) -> None:
        try:
            if iteration >= self.collected:
                self._finished[iteration % self.depth].synchronize(timeout)
        except Timeout as error:
            error.add_note(f"The solver was waiting for {self._stream} to finish iteration {iteration}.")
            raise

    def collect(self, timeout: float | None, wanted: bool) -> StepResult | None:
        """Wait for the oldest pending step. Unless it is `wanted`, only a skipped one has a result."""
        iteration, window = self.collected, self.window
        slot, later = iteration % self.depth, iteration + self._lookahead
        if self._known_finished <= iteration < later < self.enqueued:
            try:
                if self._finished[later % self.depth].done():
                    self._known_finished = later + 1
            except WorkFailed:  # which must not hide the results of the steps before it
                pass
        if iteration >= self._known_finished and not self._finished[slot].done():  # which is quicker
            self.wait_for(iteration, timeout)
        self.collected += 1
        loss, norm = self._read(slot, window)
        if wanted or not math.isfinite(norm):
            return StepResult(iteration, loss, _mean(window), self._rates[slot], norm)
        return None

    def peek(self) -> float | None:
        """The smoothed loss of the steps that have finished. Changes nothing, and never waits."""
        pending, window = range(self.collected, self.enqueued), self.window.copy()
        for slot in (iteration % self.depth for iteration in pending):
            if not self._finished[slot].done():
                break
            self._read(slot, window)
        return _mean(window)

    def start_at(self, iteration: int, losses: list[float]) -> None:
        """The stream must be idle."""
        self.enqueued = self.collected = self._known_finished = iteration
        self.window.clear()
        self.window.extend(losses)

    def close(self) -> None:
        self.collected, self._records = self.enqueued, []
        for each in (self.rates, self.outcomes, *self._finished):
            each.close()
        self._rates.release()
        self._outcomes.release()


def _mean(window: deque[float]) -> float | None:
    return sum(window) / len(window) if window else None
