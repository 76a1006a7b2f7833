"""What a solver asks of a model. Only `Model` is required; the solver looks for the others."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from cudabind.core import Buffer, Graph, Stream
from cudabind.train.parameters import Parameters

Batch = Sequence[Buffer]


class Model(Protocol):
    """What a solver trains.

    It may also have these, which snapshots hold and which start as rank 0's:

    - `buffers`: a mapping of names to Buffers that steps change, such as batch norm's statistics.
    - `frozen`: the same, for weights that are not trained.

    And these:

    - `random_state`: a value that JSON can hold. Restoring a snapshot assigns to it.
    - `axes`: for a weight or buffer that lies in another order in memory, by name, the transposition that
      gives its usual one. Snapshots store the usual one.
    - `evaluate(stream, batch)`: enqueues a forward pass, and returns the batch's means by name, as
      one-element buffers.
    - `capture`, `needs_room` and `refresh`, all three: for a framework that must capture by itself, as
      `cudabind.torch.TorchModel` has them.
    """

    @property
    def parameters(self) -> Parameters:
        """The trained weights and their gradients, on the solver's device."""

    def forward_backward(self, stream: Stream, batch: Batch) -> Buffer:
        """Enqueue: add the batch's mean gradient into `parameters.grads`. Return a one-element loss."""


class Evaluating(Protocol):
    def evaluate(self, stream: Stream, batch: Batch) -> Mapping[str, Buffer]:
        """Enqueue a forward pass. Return the batch's means, such as its loss, as one-element buffers."""


class Capturing(Protocol):
    """A model whose framework must capture by itself. It has all three methods."""

    def capture(self, stream: Stream) -> AbstractContextManager[Graph]:
        """Stands in for `stream.capture()`."""

    def needs_room(self) -> bool:
        """Whether its graphs must be dropped before an eager pass, which would not fit beside them."""

    def refresh(self, *, thorough: bool, between_steps: bool, timeout: float | None) -> bool:
        """Take in what its user has changed, and return whether that outdates the graphs.

        It is called before every pass and snapshot, and is `thorough` once after the solver's caller has had
        control. `between_steps`, the gradient is meant to be clear.
        """


def require_batch(batch: Any) -> None:
    if not (isinstance(batch, tuple | list) and batch and all(isinstance(field, Buffer) for field in batch)):
        raise TypeError(
            "a batch must be a tuple of Buffers: put a Prefetcher between a source and the solver, "
            "without wrap="
        )


def require_scalar(value: object, what: str) -> Buffer:
    if not isinstance(value, Buffer) or value.size != 1 or value.dtype.char not in "fd":
        raise TypeError(f"{what} must be a one-element Buffer of float32 or float64, not {value!r}")
    return value
