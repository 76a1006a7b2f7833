"""The step loop."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Protocol, Self

from cudabind.comm import Comm
from cudabind.core import Buffer, Stream
from cudabind.errors import Closed, Error
from cudabind.train.exchanges import AverageGradients, Exchange
from cudabind.train.optimizers import Optimizer
from cudabind.train.parameters import Parameters
from cudabind.train.prefetch import Prefetcher
from cudabind.train.segments import Segment


class Model(Protocol):
    @property
    def parameters(self) -> Parameters: ...

    def forward_backward(self, stream: Stream, batch: Sequence[Buffer]) -> Buffer:
        """Enqueue: add the batch's mean gradient into `parameters.grads`. Return a one-element loss."""


class Solver:
    """Trains a model on batches of buffers, such as a `Prefetcher` yields.

    A step is captured in a graph the second time that a batch has the same addresses and shapes, and is
    replayed from then on: the model's Python no longer runs. `graphs=False` keeps every step eager.
    A step waits for the device only if `run_ahead` earlier steps are still pending. `timeout` bounds the
    solver's waits for the device; a `Prefetcher` has its own for batches.

    With `comm`, every rank must build a solver. That broadcasts rank 0's weights, and waits for them.
    Steps then share through `exchange`, which is `AverageGradients` unless given.
    """

    def __init__(
        self,
        model: Model,
        batches: Iterable[Sequence[Buffer]],
        optimizer: Optimizer,
        *,
        stream: Stream,
        comm: Comm | None = None,
        exchange: Exchange | None = None,
        max_iter: int | None = None,
        graphs: bool = True,
        run_ahead: int = 8,
        timeout: float | None = None,
    ) -> None:
        parameters = model.parameters
        if not isinstance(stream, Stream):
            raise TypeError(f"stream must be a cudabind Stream, not {type(stream).__name__}")
        if parameters.device is not stream.device:
            raise ValueError(f"device mismatch: the parameters are on {parameters.device}, but not {stream}")
        if isinstance(batches, Prefetcher) and batches.stream is not stream:
            raise ValueError("the Prefetcher must deliver to the solver's own stream")
        if exchange is not None and comm is None:
            raise ValueError("an exchange needs comm=")
        if operator.index(run_ahead) < 1 or operator.index(max_iter or 0) < 0:
            raise ValueError(
                f"run_ahead must be at least 1 and max_iter at least 0, not {run_ahead} and {max_iter}"
            )
        self.model, self.optimizer, self.stream, self.comm = model, optimizer, stream, comm
        self.max_iter = max_iter
        self.iteration = 0
        self._batches = iter(batches)
        self._timeout = timeout
        self._closed = False
        self._state = optimizer.start(parameters.weights)
        self._rate = stream.device.empty(1, parameters.dtype)
        self._rate_on_device: float | None = None
        self._rows = stream.device.empty(1, "int64")
        self._loss: Buffer | None = None
        self._finished = [stream.device.event() for _ in range(run_ahead)]
        self._backward: Segment[Buffer | None] = Segment(stream, graphs)
        self._sharing: Segment[None] = Segment(stream, graphs and comm is not None and comm.capturable)
        self._share = None
        if comm is not None:
            if exchange is not None or comm.size > 1:
                self._share = (exchange or AverageGradients()).start(parameters, comm, stream)
            comm.broadcast(parameters.weights, stream=stream)
            # The model's kernels load in the first step, which would deadlock with a pending collective.
            stream.synchronize(timeout)

    def step(self, n: int = 1) -> int:
        """Enqueue `n` steps, or as many as there are batches. Return how many that was."""
        if operator.index(n) < 0:
            raise ValueError(f"cannot take {n} steps")
        return self._steps(range(n))

    def solve(self) -> None:
        """Step until `max_iter` or the end of the batches, and wait for the stream."""
        self._steps(itertools.count() if self.max_iter is None else range(self.iteration, self.max_iter))
        self.stream.synchronize(self._timeout)

    def read_loss(self, timeout: float | None = None) -> float:
        """Wait for the stream, and return this rank's loss on its latest batch that had rows."""
        self._require_open()
        if self._loss is None:
            raise ValueError("there is no loss before the first step")
        return float(self.stream.download(self._loss, self._timeout if timeout is None else timeout).item())

    def _require_open(self) -> None:
        if self._closed:
            raise Closed("the Solver is closed")

    def _steps(self, steps: Iterable[int]) -> int:
        self._require_open()
        first = self.iteration
        for _ in steps:
            # All that may raise comes before a batch is taken, so that none is lost.
            if self.comm is not None:
                self.comm.raise_if_failed()
            finished = self._finished[self.iteration % len(self._finished)]
            finished.synchronize(self._timeout)
            if (rate := self.optimizer.rate(self.iteration)) != self._rate_on_device:
                self.stream.fill(self._rate, rate)
                self._rate_on_device = rate
            if (batch := next(self._batches, None)) is None:
                break
            try:
                self._loss = self._backward.run(_key(batch), self._enqueue_backward, batch) or self._loss
                # A segment apart, since all ranks must capture a collective in the same step, whatever
                # their batches.
                if self._share is not None:
                    self._sharing.run(None, self._enqueue_sharing)
            except BaseException:
                self._discard_gradients()
                raise
            self.iteration += 1
            self.stream.record(finished)
        return self.iteration - first

    def _discard_gradients(self) -> None:
        """What a broken step left behind must not be added into the next."""
        with suppress(Error):
            self.stream.fill(self.model.parameters.grads, 0)

    def _enqueue_backward(self, batch: Sequence[Buffer]) -> Buffer | None:
        rows, loss = len(batch[0]), None
        if rows:
            loss = self.model.forward_backward(self.stream, batch)
            if not isinstance(loss, Buffer) or loss.size != 1:
                raise TypeError(
                    f"forward_backward must return the loss as a one-element Buffer, not {loss!r}"
                )
        if self._share is None:
            self._enqueue_update()
        else:
            self.stream.fill(self._rows, rows)
        return loss

    def _enqueue_sharing(self) -> None:
        assert self._share is not None
        self._share(self._rows)
        self._enqueue_update()

    def _enqueue_update(self) -> None:
        parameters = self.model.parameters
        self.optimizer.update(self.stream, parameters.weights, parameters.grads, self._state, self._rate)

    def close(self) -> None:
        """Release the graphs and the optimizer's state, but nothing that was passed in. Never waits."""
        self._closed = True
        self._loss = self._share = None
        self._backward.close()
        self._sharing.close()
        for buffer in (self._rate, self._rows, *self._state):
            buffer.close()
        for event in self._finished:
            event.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _key(batch: Sequence[Buffer]) -> tuple[object, ...]:
    """All that a graph freezes of a batch."""
    if not (isinstance(batch, tuple | list) and batch and all(isinstance(field, Buffer) for field in batch)):
        raise TypeError(
            "a batch must be a tuple of Buffers: put a Prefetcher between a source and the solver"
        )
    return tuple((field.ptr, field.shape, field.dtype) for field in batch)
