"""What a solver asks of a model. Only `Model` is required; the solver looks for the others."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from cudabind.core import Buffer, Graph, Stream
from cudabind.train.batches import Batch, Flat
from cudabind.train.optim.parameters import Parameters

DEFAULT_STREAM = 1  # the handle of CUDA's legacy default stream


@dataclass(frozen=True)
class Mean:
    """A mean with its count, such as the tokens that are not padding, or the sum of class weights.

    A model's `evaluate` may give one in place of a buffer, and a `TorchModel`'s loss and metrics in place of
    a tensor. A `Mean` of a torch tensor may be a term of a loss, as in `ce + 0.1 * Mean(value, count)`. The
    result is a tensor, in which a `TorchModel` gives the term this count.

    Args:
        value: A buffer or a tensor. A metric's may have any shape.
        count: A number, or one element on the device. With 0, `value` is ignored and may be NaN.
    """

    value: Any
    count: Any

    # A TorchModel watches torch's calls, in compiled code too. Two that change nothing tell it where a mean
    # is made, and that it has become a term.
    def __post_init__(self) -> None:
        if hasattr(self.value, "view_as"):
            self.value.view_as(self.value)

    def _term(self) -> Any:
        if not hasattr(self.value, "view_as"):
            raise TypeError(f"only a Mean of a torch tensor can be a term, not one of {self.value!r}")
        return self.value.add(self.count, alpha=0)

    def __add__(self, other: Any) -> Any:
        return self._term() + (other._term() if isinstance(other, Mean) else other)

    def __radd__(self, other: Any) -> Any:
        return other + self._term()

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return other - self._term()

    def __neg__(self) -> Any:
        return -self._term()

    def __mul__(self, factor: Any) -> Any:
        return self._term() * factor

    def __rmul__(self, factor: Any) -> Any:
        return factor * self._term()

    def __truediv__(self, divisor: Any) -> Any:
        return self._term() / divisor


@dataclass(frozen=True)
class Sum:
    """A batch's part of a metric that is added up and not averaged, such as a confusion matrix.

    Args:
        value: A buffer or, from a `TorchModel`'s metric, a tensor. Its shape is the same for every batch.
    """

    value: Any


class Model(Protocol):
    """What a solver trains. It needs `parameters` and `forward_backward`, and may have the members below.

    For training:

    - `evaluate(stream, batch)`: enqueues a forward pass, and returns the batch's means by name, as
      one-element buffers, or as `Mean`s or `Sum`s of any shape.
    - `replayable`: if True, the model's promise that every pass on a batch enqueues the same work, and that
      its Python has no other effect. Only then is it replayed under `graphs="auto"`.
    - `loss_count`: a one-element buffer of floats, int32 or int64, into which `forward_backward` writes what
      its mean counts, before any call of `parameters.ready`. Passes and ranks are then weighted by it.

    For snapshots:

    - `buffers`: a mapping of names to buffers that steps change, such as batch norm's statistics.
    - `frozen`: the same, for weights that are not trained. They are stored once, with the weights. All ranks
      start with rank 0's `buffers` and `frozen`.
    - `random_state`: any value that JSON can hold, such as a `Random`'s `position`. Restoring assigns to it.
    - `extra_state`: any value that a callback's state may be. Restoring assigns to it, and a setter that
      raises refuses the snapshot.
    - `axes`: for a weight or buffer that lies in another order in memory, by name, the transposition that
      gives its usual order, in which it is stored.
    - `aliases`, `dtypes` and `loss_prefix`: as a `Snapshot` has them. They are only stored, for
      `cudabind.torch.state_dict`.

    A framework that must capture graphs by itself has all three of these, as `TorchModel` does:

    - `capture(stream)`: stands in for `stream.capture()`.
    - `needs_room()`: whether the graphs must be dropped before an eager pass, which would not fit beside
      them.
    - `refresh(thorough=, between_steps=, timeout=)`: takes in what the model's user has changed, and returns
      whether that outdates the graphs. It comes before every pass and snapshot, and is `thorough` once after
      the solver's caller has had control. With `between_steps`, the gradient is meant to be clear.
    """

    @property
    def parameters(self) -> Parameters:
        """The trained weights and their gradients, on the solver's device."""

    def forward_backward(self, stream: Stream, batch: Batch) -> Buffer:
        """Enqueue the work that adds the batch's mean gradient into `parameters.grads`.

        Args:
            stream: The solver's. A model that waits for it cannot be captured in a graph.
            batch: A tuple or a mapping of buffers.

        Returns:
            The loss, as a one-element float32 or float64 buffer.
        """


class Evaluating(Protocol):
    def evaluate(self, stream: Stream, batch: Batch) -> Mapping[str, Buffer | Mean | Sum]:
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


class FrameworkModel:
    """A model of cudabind's own over a framework's module, which its user's code may touch at any time.

    The base class does nothing, and so stands in for the framework of a model that has none.
    """

    _scales_loss = False  # so that some steps overflow as a matter of course
    _has_own_metrics = False  # which a graph would not update
    # While set, a pass gives only the first term that its loss ever had, and keeps the others for itself.
    _splits_loss = False
    _term_table: Buffer | None = None  # as `pooling` has it, with the step's counts so far of the kept terms

    @property
    def _has_terms(self) -> bool:
        """Whether a pass that has run has ever kept any."""
        return False

    def _merge_terms(self, own: Buffer, everyones: Buffer, loss_tally: Buffer, passes: int) -> None:
        """Enqueue: add them to the gradient and the loss. The counts are as `Weighting` has them."""

    def _discard_terms(self) -> None:
        """Enqueue: forget them."""

    def _terms_of_metrics(self) -> dict[str, list[list[float]]]:
        """After an evaluation, each one's table as in `pooling`. The solver tallies the first term."""
        return {}

    def _use_graphs(self, promised: bool) -> None:
        """A solver starts afresh. If replaying is `promised` to be right, it does not call `_judge`."""

    def _judge(self, training: bool, batch: Flat, passes_ahead: Callable[[], float]) -> Hashable:
        """Equal results stand for passes that enqueue the same work. A string says why there is none."""
        raise NotImplementedError

    def _solver_call(self) -> AbstractContextManager[object]:
        """The framework's work before, in and after the block is in the order of the solver's stream."""
        return nullcontext()

    def _give_control(self, timeout: float | None) -> None:
        """Wait, if the framework's work cannot be put behind the stream's in another way."""

    def _gradients_count(self, wanted: bool) -> None:
        """Whether what is added to the gradients from now on is part of a step, and not to be discarded."""

    def _evaluating(self) -> AbstractContextManager[object]:
        """For around all passes of an evaluation, until they have run."""
        return nullcontext()

    def _with_counts(self, means: Mapping[str, Any]) -> Mapping[str, Any]:
        """Turn the buffers that `evaluate` has returned into `Mean`s."""
        return means

    def _own_metrics(self, gather: Callable[[object], list[Any]] | None) -> dict[str, Any]:
        """After an evaluation, those that keep their own state. With `gather`, over all ranks."""
        return {}

    def _weights_changed(self, finite: Buffer | None = None) -> None:
        """The solver has enqueued a change. If that is an update, `finite` tells whether it was made."""

    def _join(self, ranks: int) -> None:
        """Refuse to be one of so many replicas, if that would be wrong."""

    def _settings(self) -> dict[str, object]:
        """Its Python values by name, for comparing."""
        raise NotImplementedError

    def _untrained(self) -> dict[str, Buffer]:
        """As `frozen` and `buffers` together, with those that are not saved, and quick to ask again."""
        raise NotImplementedError


def framework_of(model: object) -> FrameworkModel:
    return model if isinstance(model, FrameworkModel) else FrameworkModel()


def weights_of(model: Model) -> dict[str, Buffer]:
    return {name: model.parameters.weight(name) for name in model.parameters.shapes}


def untrained_of(model: Model) -> dict[str, Buffer]:
    if isinstance(model, FrameworkModel):
        return model._untrained()
    return {**getattr(model, "frozen", {}), **getattr(model, "buffers", {})}
