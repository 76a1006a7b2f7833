"""An optimizer at work on one model's flat buffers, with its state."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Stream
from cudabind.train.optim.kernels import (
    APPLY_RULE,
    FINITE,
    ITERATION,
    MEASURE,
    MOST_BLOCKS,
    RULES,
    THREADS,
    UNROLL,
    UPDATES,
)
from cudabind.train.optim.parameters import ALIGNMENT, UNTOUCHED, Parameters, for_each_real
from cudabind.train.optim.results import Results
from cudabind.train.optim.rules import Optimizer
from cudabind.train.optim.tally import ADD_MEAN, typed
from cudabind.train.settings import settings_of

STEPS = "steps"  # the slot, in snapshots, of each parameter's own count of updates

_RESCALE = """
__global__ void rescale(REAL* grads, size_t count, REAL factor) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < count) grads[i] *= factor;
}
"""


@np.errstate(all="ignore")
def _rescale(grads: NDArray[Any], count: int, factor: float) -> None:
    grads *= factor


RESCALE = for_each_real(_RESCALE, _rescale)


class Ranks(Protocol):
    rank: int
    size: int

    def all_reduce(self, buffer: Buffer, out: Buffer, scale: Buffer | None, stream: Stream) -> None: ...


class Update:
    """Everything that changes between steps is in buffers, so that one graph serves them all.

    With `sharded_over`, it has only this rank's part of the weights, but clips and skips as all ranks do.
    The other parts of a step take the solver's stream, results and timeout from here.
    """

    capturable = True

    def __init__(
        self,
        parameters: Parameters,
        optimizer: Optimizer,
        stream: Stream,
        iter_size: int,
        results: Results,
        sharded_over: Ranks | None,
        timeout: float | None,
    ) -> None:
        self.parameters, self.stream, self.iter_size, self.timeout = parameters, stream, iter_size, timeout
        self.rate: Callable[[int], float] = optimizer.rate  # of an iteration
        self._lr, self.results, self._ranks = optimizer.lr, results, sharded_over
        device, dtype = stream.device, parameters.dtype
        self.sharded = sharded_over is not None
        rank, size = (0, 1) if sharded_over is None else (sharded_over.rank, sharded_over.size)
        weights, grads = (each[rank] for each in parameters.in_parts(size))
        self.part = slice(rank * weights.size, (rank + 1) * weights.size)
        self._kernels = [each[dtype.name] for each in (MEASURE, APPLY_RULE, RESCALE)]
        for kernel in (*self._kernels, ADD_MEAN):
            kernel.load(device)  # now, since loading would deadlock with a pending collective
        self.rule = optimizer._rule
        self.state = {slot: device.zeros(weights.shape, dtype, stream) for slot in optimizer._state()}
        self.loss_tally = device.zeros(4, "float64", stream)
        self._counters = device.zeros(4, "int64", stream)
        self.iteration = self._counters[ITERATION : ITERATION + 1]
        self.updates = self._counters[UPDATES : UPDATES + 1]  # the steps that were not skipped

        names, vectors = list(parameters.shapes), weights.nbytes // 16
        chunks = [-(-math.prod(parameters.shapes[name]) * dtype.itemsize // ALIGNMENT) for name in names]
        chunks[-1] += size * weights.nbytes // ALIGNMENT - sum(chunks)
        owners = stream.upload(
            np.repeat(np.arange(len(names), dtype=np.int32), chunks).reshape(size, -1)[rank]
        )
        multipliers = [(parameters.lr_mult[name], parameters.decay_mult[name]) for name in names]
        stamps = device.zeros(len(names), "int64", stream)
        self._summary = device.empty(1 + len(names), "float64", stream) if self.sharded else None
        # Real numbers, as torch's are, so that an exchange can average them with the rest of the state.
        self.steps = steps = device.zeros(len(names), dtype, stream) if self.rule == "AdamW" else None
        self.steps_by_name = {
            f"{STEPS}/{name}": steps[at] for at, name in enumerate(names) if steps is not None
        }
        factors, corrections = (stream.upload(np.ones(shape, dtype)) for shape in (3, (len(names), 2)))
        blocks = 1 + min(-(-vectors // (THREADS * UNROLL)), MOST_BLOCKS)
        keep1, keep2, eps = optimizer._constants()
        betas = (keep1, keep2) if self.rule.startswith("Adam") else (0, 0)
        self._over_gradient, self._over_summary = (blocks, THREADS, grads, vectors), (1, THREADS, grads, 0)
        self._before_loss: tuple[Any, ...] = (
            *(owners, stamps, device.empty(blocks, "float64", stream)),
            *(self._counters, factors, results.rates, results.outcomes, results.depth),
        )
        self._after_loss = (
            *(self.loss_tally, iter_size, optimizer.clip_norm or math.inf),
            *(*betas, self.steps, corrections, self._summary, len(names)),
        )
        self._applying: tuple[Any, ...] = (
            *(-(-vectors // THREADS), THREADS, weights, grads, *[*self.state.values(), None, None][:2]),
            *(vectors, owners, stamps, stream.upload(np.array(multipliers, dtype)), self._counters, factors),
            *(corrections, RULES.index(self.rule), optimizer.weight_decay, optimizer.regularization == "L1"),
            *(keep1, 1 - keep1, keep2, 1 - keep2, eps),
        )
        self.finite, self._stamps = factors[FINITE : FINITE + 1], stamps
        self.common_settings: list[object] = []  # what all ranks must have alike, beside the optimizer

    def require_flat_state(self) -> None:
        """For an exchange that works on `state`."""

    def settings(self) -> dict[str, object]:
        """Those that a callback could change."""
        return settings_of({"lr": self._lr})

    def enqueue(self, loss: Buffer | None = None, count: Buffer | None = None) -> None:
        """Without `loss`, the step's is that of `loss_tally`. With a `count` of 0 there is no gradient."""
        measure, stream = self._kernels[0], self.stream
        rest = *self._before_loss, *typed(loss), *typed(count), *self._after_loss
        stream.launch(measure, *self._over_gradient, *rest)
        if self._ranks is not None and self._summary is not None:
            self._ranks.all_reduce(self._summary, self._summary, None, stream)
            stream.launch(measure, *self._over_summary, *rest)
        self._apply()

    def _apply(self) -> None:
        self.stream.launch(self._kernels[1], *self._applying)

    def rescale(self, factor: float) -> None:
        grads = self.parameters.grads
        self.stream.launch(self._kernels[2], -(-grads.size // THREADS), THREADS, grads, grads.size, factor)

    def start_afresh(self, iteration: int, updates: int | None = None) -> None:
        """Discard what has been added up, and set the device's counts."""
        self.stream.fill(self.parameters.grads, UNTOUCHED)
        self.stream.fill(self.loss_tally, 0)
        self.stream.fill(self.iteration, iteration)
        if updates is not None:
            self.stream.fill(self.updates, updates)
