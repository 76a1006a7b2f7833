"""Update rules. An optimizer is settings only: its state belongs to the solver."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream
from cudabind.train.parameters import REALS


class Optimizer(Protocol):
    def rate(self, iteration: int) -> float:
        """The learning rate after `iteration` completed steps. Called every step, outside any graph."""

    def start(self, weights: Buffer) -> Sequence[Buffer]:
        """Load the kernels, and return new state for `weights`, ready for any stream."""

    def update(
        self, stream: Stream, weights: Buffer, grads: Buffer, state: Sequence[Buffer], rate: Buffer
    ) -> None:
        """Enqueue the update, and zero `grads`. `rate` has one element. Any aligned slice will do."""


_VECTOR_BYTES = 16
_SGD = """
constexpr int LANES = 16 / sizeof(REAL);
struct alignas(16) Vector { REAL lane[LANES]; };

__global__ void sgd(REAL* weights, REAL* grads, REAL* history, const REAL* rate, REAL momentum,
                    size_t vectors) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i >= vectors) return;
    Vector w = ((Vector*)weights)[i], g = ((Vector*)grads)[i], h = {};
    if (history) h = ((Vector*)history)[i];
    for (int k = 0; k < LANES; k++) {
        h.lane[k] = momentum * h.lane[k] + *rate * g.lane[k];
        w.lane[k] -= h.lane[k];
    }
    ((Vector*)weights)[i] = w;
    ((Vector*)grads)[i] = Vector{};
    if (history) ((Vector*)history)[i] = h;
}
"""


def _sgd(
    weights: NDArray[Any],
    grads: NDArray[Any],
    history: NDArray[Any] | None,
    rate: NDArray[Any],
    momentum: float,
    vectors: int,
) -> None:
    grads *= rate.item()
    if history is not None:
        history *= momentum
        history += grads
    weights -= grads if history is None else history
    grads[...] = 0


SGD_KERNELS = {dtype: Kernel(_SGD.replace("REAL", real), twin=_sgd) for dtype, real in REALS.items()}


@dataclass(frozen=True)
class SGD:
    """`h = momentum * h + lr * g`, then `w -= h` and `g = 0`, in one kernel.

    `lr` is a number, or a function of the number of completed steps.
    """

    lr: float | Callable[[int], float]
    momentum: float = 0.0

    def __post_init__(self) -> None:
        if not callable(self.lr):
            self.rate(0)
        if not 0 <= self.momentum < 1:
            raise ValueError(f"momentum must be in [0, 1), not {self.momentum}")

    def rate(self, iteration: int) -> float:
        rate = self.lr(iteration) if callable(self.lr) else self.lr
        if not 0 <= rate < math.inf:
            raise ValueError(f"lr must be finite and not negative, but is {rate} at iteration {iteration}")
        return float(rate)

    def start(self, weights: Buffer) -> Sequence[Buffer]:
        _kernel_for(weights).load(weights.device)
        return [weights.device.zeros(weights.shape, weights.dtype)] if self.momentum else []

    def update(
        self, stream: Stream, weights: Buffer, grads: Buffer, state: Sequence[Buffer], rate: Buffer
    ) -> None:
        if len(state) != bool(self.momentum) or rate.size != 1:
            raise ValueError("state must be what `start` returned, or slices of it, and rate one element")
        for buffer in (weights, grads, *state):
            if buffer.shape != weights.shape:
                raise ValueError(f"size mismatch: {weights} and {buffer}")
            if (buffer.ptr | buffer.nbytes) % _VECTOR_BYTES:
                raise ValueError(f"{buffer} must start and end on a multiple of {_VECTOR_BYTES} bytes")
        vectors, history = weights.nbytes // _VECTOR_BYTES, state[0] if state else None
        stream.launch(
            _kernel_for(weights),
            -(-vectors // 256),
            256,
            weights,
            grads,
            history,
            rate,
            self.momentum,
            vectors,
        )


def _kernel_for(weights: Buffer) -> Kernel:
    if weights.dtype.name not in SGD_KERNELS:
        raise TypeError(f"weights must be {' or '.join(REALS)}, not {weights.dtype}")
    return SGD_KERNELS[weights.dtype.name]
