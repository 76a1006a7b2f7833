"""An optimizer at work on one model's flat buffers, with its state."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream
from cudabind.train.optimizers import Optimizer
from cudabind.train.parameters import ALIGNMENT, REALS, UNTOUCHED, Parameters
from cudabind.train.stepping import norm_kernel
from cudabind.train.stepping.norm_kernel import ITERATION, MEASURE, THREADS, UPDATES
from cudabind.train.stepping.results import Results
from cudabind.train.stepping.rule_kernel import APPLY_RULE, RULES
from cudabind.train.stepping.tally import ADD_MEAN

_RESCALE = """
__global__ void rescale(REAL* grads, size_t count, REAL factor) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < count) grads[i] *= factor;
}
"""


@np.errstate(all="ignore")
def _rescale(grads: NDArray[Any], count: int, factor: float) -> None:
    grads *= factor


RESCALE = {dtype: Kernel(_RESCALE.replace("REAL", real), twin=_rescale) for dtype, real in REALS.items()}


class Update:
    """Everything that changes between steps is in buffers, so that one graph serves them all."""

    def __init__(
        self, parameters: Parameters, optimizer: Optimizer, stream: Stream, iter_size: int, results: Results
    ) -> None:
        device, dtype, weights = stream.device, parameters.dtype, parameters.weights
        self._stream, self._grads = stream, parameters.grads
        self._kernels = [each[dtype.name] for each in (MEASURE, APPLY_RULE, RESCALE)]
        for kernel in (*self._kernels, ADD_MEAN):
            kernel.load(device)  # now, since loading would deadlock with a pending collective
        self.rule = optimizer._rule
        self.state = {slot: device.zeros(weights.shape, dtype, stream) for slot in optimizer._state()}
        self.loss_tally = device.zeros(3, "float64", stream)
        self._counters = device.zeros(4, "int64", stream)

        names, vectors = list(parameters.shapes), weights.nbytes // 16
        chunks = [-(-math.prod(parameters.shapes[name]) * dtype.itemsize // ALIGNMENT) for name in names]
        owners = stream.upload(np.repeat(np.arange(len(names), dtype=np.int32), chunks))
        multipliers = [(parameters.lr_mult[name], parameters.decay_mult[name]) for name in names]
        stamps = device.zeros(len(names), "int64", stream)
        factors = stream.upload(np.ones(5, dtype))
        blocks = 1 + min(-(-vectors // (THREADS * norm_kernel.UNROLL)), norm_kernel.MOST_BLOCKS)
        keep1, keep2, eps = optimizer._constants()
        betas = (keep1, keep2) if self.rule.startswith("Adam") else (0, 0)
        self._before_loss: tuple[Any, ...] = (
            *(blocks, THREADS, self._grads, vectors, owners, stamps, device.empty(blocks, "float64", stream)),
            *(self._counters, factors, results.rates, results.outcomes, results.depth),
        )
        self._after_loss = self.loss_tally, iter_size, optimizer.clip_norm or math.inf, *betas
        self._applying: tuple[Any, ...] = (
            *(-(-vectors // THREADS), THREADS, weights, self._grads, *[*self.state.values(), None, None][:2]),
            *(vectors, owners, stamps, stream.upload(np.array(multipliers, dtype)), self._counters, factors),
            *(RULES.index(self.rule), optimizer.weight_decay, optimizer.regularization == "L1"),
            *(keep1, 1 - keep1, keep2, 1 - keep2, eps),
        )

    def enqueue(self, loss: Buffer | None = None) -> None:
        """Without `loss`, the step's is that of `loss_tally`."""
        measure, apply_rule, _ = self._kernels
        self._stream.launch(measure, *self._before_loss, loss, loss.nbytes if loss else 0, *self._after_loss)
        self._stream.launch(apply_rule, *self._applying)

    def rescale(self, factor: float) -> None:
        grads = self._grads
        self._stream.launch(self._kernels[2], -(-grads.size // THREADS), THREADS, grads, grads.size, factor)

    def start_afresh(self, iteration: int, updates: int | None = None) -> None:
        """Discard what has been added up, and set the device's counts."""
        self._stream.fill(self._grads, UNTOUCHED)
        self._stream.fill(self.loss_tally, 0)
        self._stream.fill(self._counters[ITERATION], iteration)
        if updates is not None:
            self._stream.fill(self._counters[UPDATES], updates)

    def read_updates(self, timeout: float | None) -> int:
        """How many steps were not skipped."""
        return int(self._stream.download(self._counters, timeout)[UPDATES])
