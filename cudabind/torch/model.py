"""A torch module as a solver's model."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Final, Self

import torch

from cudabind.core import Buffer, Graph, Stream
from cudabind.errors import Closed, Error
from cudabind.torch import graphs, streams
from cudabind.torch.binding import Binding, Named, in_memory_order
from cudabind.torch.forward import Forward, Measure
from cudabind.torch.generators import OwnGenerator
from cudabind.torch.gradients import Gradients
from cudabind.torch.guards import Guards, count_nodes
from cudabind.torch.replicas import require_replicable, settings_of_modules
from cudabind.torch.tracing import Trace
from cudabind.train import Mean
from cudabind.train.model import FrameworkModel
from cudabind.train.workers.crew import this_thread, unhurried

_SECONDS_AFTER_A_FAILURE = 2.0


class TorchModel(FrameworkModel):
    """Moves a module to `stream`'s device, and makes its trained parameters views of `parameters`. Waits.

    The loss is `loss(module(*inputs), target)`, where the target is a batch's last field. With `loss=None`
    it is `module(*batch)`, or that result's "loss". `metrics` are called as `loss` is, in evaluations. Each
    gives a mean over the batch. That counts the targets of the `cross_entropy` or `nll_loss` that it was made
    with, or else the rows, unless it is a `train.Mean`. `autocast` may be `torch.bfloat16`.

    The module draws from a generator of its own, whose `seed` is by default drawn from torch's. It is kept
    alive. What a callback does with it, or code between two calls of a solver, is in order with the steps.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        loss: Measure | None,
        stream: Stream,
        *,
        metrics: Mapping[str, Measure] | None = None,
        autocast: torch.dtype | None = None,
        lr_mult: Mapping[str, float] | None = None,
        decay_mult: Mapping[str, float] | None = None,
        seed: int | None = None,
    ) -> None:
        metrics = dict(metrics or {})
        _check(module, loss, stream, metrics, autocast)
        device = stream.device
        self.module: Final = module
        self._stream = device.wrap_stream(stream)  # which stays open, whatever becomes of the caller's
        self._on_gpu = device.kind == "cuda"
        self._place = torch.device("cuda", device.index) if self._on_gpu else torch.device("cpu")
        self._theirs = streams.as_torch_stream(stream, self._place) if self._on_gpu else None
        self._handover = torch.cuda.Event() if self._on_gpu else None
        if seed is None:  # processes that were seeded alike must not all drop the same units
            seed = int(torch.randint(2**62, ())) + (this_thread.comm.rank if this_thread.comm else 0)
        self._generator = OwnGenerator(self._place, seed)
        self._forward = Forward(module, loss, metrics, self._place, autocast)
        self._binding = Binding(self._forward.modules, device, self._place, lr_mult, decay_mult)
        self.parameters: Final = self._binding.parameters
        self._gradients = Gradients(self._binding, self._stream)
        self.loss_count: Final = self._gradients.count
        """What the latest training pass's loss counted."""
        self._guards = Guards(self._binding)
        self._totals = {name: device.empty(2, "float64") for name in ("loss", *metrics)}
        self._means = {name: Mean(each[0], each[1]) for name, each in self._totals.items()}
        self._wrapped: dict[str, Buffer] = {}
        self._closed = self._touched = self._writes_batches = False
        self._promised = True  # without guards, graphs need buffers to stay in place
        self._outline: object = None
        self._wait_for_torch()

    def _wait_for_torch(self) -> None:
        if self._on_gpu:
            self._stream.device.wrap_stream(torch.cuda.current_stream(self._place)).synchronize()

    def _require(self, stream: Stream | None = None) -> None:
        if self._closed:
            raise Closed("the TorchModel is closed")
        if stream is not None and stream.handle != self._stream.handle:
            raise ValueError(
                "a TorchModel runs on the stream that it was made with: give the solver that one"
            )

    def _on_stream(self) -> AbstractContextManager[object]:
        return streams.current(self._theirs) if self._on_gpu else nullcontext()

    def _solver_call(self) -> AbstractContextManager[object]:
        on_gpu = self._on_gpu and not self._closed
        return streams.current(self._theirs, self._handover) if on_gpu else nullcontext()

    def _give_control(self, timeout: float | None) -> None:
        if not self._on_gpu and not self._closed:
            self._stream.synchronize(timeout)

    @contextmanager
    def ordered(self) -> Iterator[Any]:
        """Yields the module, for work on it from another thread or torch stream than the solver's caller has.

        On a GPU it makes the solver's stream torch's current one. On a host device it waits for the stream.
        """
        self._require()
        self._give_control(None)
        try:
            with self._solver_call():
                yield self.module
        finally:
            self._touched = True

    def refresh(self, *, thorough: bool, between_steps: bool, timeout: float | None) -> bool:
        """Take in assignments to the module, refuse what cannot be, and say whether graphs are outdated.

        A solver calls it. On a host device it may wait for the stream, at most `timeout`.
        """
        self._require()
        if not (thorough or self._touched):
            return False
        self._give_control(timeout)
        with self._solver_call():
            self._binding.look_again()
            self._binding.take_gradients(wanted=not between_steps)
        self._touched = not between_steps
        if not self._promised:
            return False
        old, self._outline = self._outline, self._binding.outline()
        return old != self._outline

    def _use_graphs(self, promised: bool) -> None:
        self._promised, self._outline, self._touched = promised, None, True
        self._guards.start_afresh()

    def _gradients_count(self, wanted: bool) -> None:
        self._binding.gradients_count = wanted

    def _evaluating(self) -> AbstractContextManager[object]:
        return nullcontext() if self._promised else self._forward.evaluation_mode()

    def _judge(self, training: bool, batch: Sequence[Buffer], passes_ahead: Callable[[], float]) -> Hashable:
        layout, forward = tuple([(field.shape, field.dtype) for field in batch]), self._forward
        users = forward.users_training if training else forward.users_evaluation
        with torch.set_grad_enabled(training):
            return self._guards.judge(
                users, training, layout, passes_ahead, partial(self._trace, users, batch)
            )

    def _trace(self, users: Callable[..., object], batch: Sequence[Buffer]) -> Trace:
        layout = tuple((field.shape, self._as_tensor(field).dtype) for field in batch)
        # Another thread's pass on this device would find torch saying that it is compiling.
        with unhurried(), self._on_stream(), self._generator.held():
            return Trace(users, layout, self._place)

    def _join(self, ranks: int) -> None:
        require_replicable(self._binding.submodules, ranks)

    def _settings(self) -> dict[str, object]:
        return settings_of_modules(self._binding.submodules, self._forward.loss)

    def forward_backward(self, stream: Stream, batch: Sequence[Buffer]) -> Buffer:
        """Enqueue both passes, for a solver. The stream keeps the batch alive. The loss buffer is reused."""
        self._require(stream)
        flat, loss = self.parameters, self._gradients.loss
        written = flat.grads, loss, self.loss_count
        stream.submit(self._train, tuple(batch), reads=(*batch, flat.weights), writes=written)
        return loss

    def evaluate(self, stream: Stream, batch: Sequence[Buffer]) -> Mapping[str, Buffer]:
        """Enqueue the loss and the metrics, in evaluation mode and without gradients."""
        self._require(stream)
        stream.submit(self._measure, tuple(batch), self._totals, reads=(*batch, self.parameters.weights))
        return {name: mean.value for name, mean in self._means.items()}

    def _with_counts(self, means: Mapping[str, Any]) -> Mapping[str, Any]:
        ours = {id(each.value): each for each in self._means.values()}
        return {name: ours.get(id(mean), mean) for name, mean in means.items()}

    def _as_tensor(self, buffer: Buffer) -> torch.Tensor:
        """It is ready in the stream's order already, so the export need not wait for other streams."""
        return torch.from_dlpack(buffer if buffer.pinned else buffer.__dlpack__(stream=-1))

    def _is_capturing(self) -> bool:
        return self._on_gpu and self._stream.capturing

    @contextmanager
    def _pass(self, batch: Sequence[Buffer], training: bool, capturing: bool) -> Iterator[list[torch.Tensor]]:
        with self._on_stream(), self._generator.in_use(), torch.set_grad_enabled(training):
            binding = self._binding
            binding.put_back()
            places = binding.places() if self._promised or capturing else ()
            fields = list(map(self._as_tensor, batch))
            # An eager pass may keep a field, whose memory a prefetcher will fill again. Any may write to one.
            if not capturing or self._writes_batches:
                fields = [field.clone() for field in fields]
            try:
                yield fields
            except BaseException:
                if capturing:  # what was assigned has never been computed
                    binding.undo_assignments(places)
                raise
            self._writes_batches |= any(field._version for field in fields)
            if not binding.put_back(places):
                self._touched = True

    def _train(self, batch: Sequence[Buffer]) -> None:
        with self._pass(batch, True, capturing := self._is_capturing()) as fields:
            loss = self._forward.train(fields)
            self._guards.nodes = self._guards.nodes or count_nodes(loss.value)
            with self._binding.discarding_others() if capturing else nullcontext():
                self._gradients.backward(loss.value, loss.count)
            self._binding.accept_gradients()

    def _measure(self, batch: Sequence[Buffer], totals: Mapping[str, Buffer]) -> None:
        with self._forward.evaluation_mode(), self._pass(batch, False, self._is_capturing()) as fields:
            for name, mean in self._forward.evaluate(fields).items():
                for target, number in zip(
                    self._as_tensor(totals[name]), (mean.value, mean.count), strict=True
                ):
                    target.copy_(number.reshape(())) if torch.is_tensor(number) else target.fill_(number)

    @contextmanager
    def capture(self, stream: Stream) -> Iterator[Graph]:
        """As `stream.capture()`. On a host device, a replay runs the module's Python again."""
        self._require(stream)
        if not self._on_gpu:
            with stream.capture() as graph:
                yield graph
            return
        with self._on_stream():
            self._binding.put_back()  # now, or every replay would repeat the copy
            recorder = graphs.TorchRecorder(self._binding.places())
            with self._generator.in_use(), stream.capture(by=recorder, strict=True) as graph:
                yield graph

    def needs_room(self) -> bool:
        """Whether the GPU is too full for an eager pass beside the graphs."""
        return self._on_gpu and graphs.needs_room(self._theirs)

    def _untrained(self) -> dict[str, Buffer]:
        known, self._wrapped = self._wrapped, {}
        for name, tensor in self._binding.untrained().items():
            if (
                tensor.layout != torch.strided
                or tensor.device != self._place
                or tensor.is_conj()
                or tensor.is_neg()
            ):
                continue
            if (old := known.get(name)) and (old.ptr, old.nbytes) == (tensor.data_ptr(), tensor.nbytes):
                self._wrapped[name] = old
            elif (dense := in_memory_order(tensor)) is not None:
                self._wrapped[name] = self._stream.device.wrap(
                    dense.as_strided([dense.numel()], [1]).view(torch.uint8), self._stream
                )
        return self._wrapped

    def _as_buffers(self, tensors: Named) -> dict[str, Buffer]:
        self._require()
        buffers = {}
        for name, tensor in tensors.items():
            if (dense := in_memory_order(tensor)) is None:
                raise ValueError(
                    f"{name} is sparse or expanded, and cannot be saved or shared: make it contiguous, "
                    "or register it with persistent=False"
                )
            buffers[name] = self._stream.device.wrap(dense, self._stream)
        return buffers

    @property
    def buffers(self) -> dict[str, Buffer]:
        """The module's persistent buffers, with their axes in the order of memory."""
        return self._as_buffers(self._binding.buffers())

    @property
    def frozen(self) -> dict[str, Buffer]:
        """Likewise, the parameters that required no gradient. They stay outside the flat buffers."""
        return self._as_buffers(self._binding.frozen)

    @property
    def axes(self) -> dict[str, tuple[int, ...]]:
        """For tensors that are not contiguous, such as channels_last ones: how to transpose them back."""
        return self._binding.axes()

    @property
    def random_state(self) -> Mapping[str, str]:
        """Can be set. On a host device, read or set it only while the stream is idle."""
        return self._generator.save()

    @random_state.setter
    def random_state(self, state: Mapping[str, str]) -> None:
        self._generator.load(state)

    def close(self, timeout: float | None = None) -> None:
        """Wait for the stream, and leave an ordinary module, whose parameters have memory of their own."""
        if self._closed:
            return
        self._stream.synchronize(timeout)
        self._closed = True
        self._binding.release()
        self._wait_for_torch()
        self.loss_count.close()
        del self._gradients, self._totals, self._means, self._wrapped
        self._guards.start_afresh()
        self.parameters.close()
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is None:
            self.close()
        else:  # the stream may be what failed, or be stuck. The module then stays a view.
            with suppress(Error):
                self.close(_SECONDS_AFTER_A_FAILURE)


def _check(
    module: object, loss: object, stream: object, metrics: Mapping[str, object], autocast: object
) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")
    if not isinstance(stream, Stream):
        raise TypeError(f"stream must be a cudabind Stream, not {type(stream).__name__}. See wrap_stream.")
    if "loss" in metrics:
        raise ValueError('"loss" is always evaluated: give the metric another name')
    for name, each in (metrics if loss is None else {"loss": loss, **metrics}).items():
        if not callable(each) or isinstance(each, type):
            raise TypeError(f"{name} must be a function of the output and the target, not {each!r}")
    if autocast not in (None, torch.bfloat16):
        raise ValueError(f"autocast must be torch.bfloat16 or None, not {autocast}: there is no loss scaling")
