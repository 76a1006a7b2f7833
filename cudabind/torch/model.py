"""A torch module as a solver's model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Final, Self

import torch

from cudabind.core import Buffer, Graph, Stream
from cudabind.errors import Closed, Error
from cudabind.torch import graphs
from cudabind.torch.binding import Binding, Named, memory_order
from cudabind.torch.generators import OwnGenerator
from cudabind.torch.gradients import Gradients
from cudabind.train.workers.crew import this_thread

Measure = Callable[[Any, torch.Tensor], torch.Tensor]

_SECONDS_AFTER_A_FAILURE = 2.0


class TorchModel:
    """Moves a module to `stream`'s device, and makes its trained parameters views of `parameters`. Waits.

    The loss is `loss(module(*inputs), target)`, where the target is a batch's last field. With `loss=None`
    it is `module(*batch)`, or that result's "loss". `metrics` are called as `loss` is, in evaluations. All
    give means over the batch. `autocast` may be `torch.bfloat16`.

    The module draws from a generator of its own, whose `seed` is by default drawn from torch's. Touch the
    module only after `solver.solve()`, after `close`, or inside `ordered`. It is kept alive.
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
        self._metrics = dict(metrics or {})
        _check(module, loss, stream, self._metrics, autocast)
        device = stream.device
        self.module: Final = module
        self._loss, self._autocast = loss, autocast
        self._stream = device.wrap_stream(stream)  # which stays open, whatever becomes of the caller's
        self._on_gpu = device.kind == "cuda"
        self._place = torch.device("cuda", device.index) if self._on_gpu else torch.device("cpu")
        self._theirs: Any = torch.cuda.ExternalStream(stream.handle, self._place) if self._on_gpu else None
        if seed is None:  # processes that were seeded alike must not all drop the same units
            seed = int(torch.randint(2**62, ())) + (this_thread.comm.rank if this_thread.comm else 0)
        self._generator = OwnGenerator(self._place, seed)
        self._modules = {"": module} | ({"loss": loss} if isinstance(loss, torch.nn.Module) else {})
        self._binding = Binding(self._modules, device, self._place, lr_mult, decay_mult)
        self.parameters: Final = self._binding.parameters
        self._gradients = Gradients(self._binding.bound, self.parameters, self._stream)
        self._means = {name: device.empty(1, "float64") for name in ("loss", *self._metrics)}
        self._closed = self._touched = False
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
        return torch.cuda.stream(self._theirs) if self._on_gpu else nullcontext()

    @contextmanager
    def ordered(self) -> Iterator[Any]:
        """For your own work on the module between steps, such as a callback's. Yields the module.

        On a GPU it makes the solver's stream torch's current one. On a host device it waits for the stream.
        """
        self._require()
        if not self._on_gpu:
            self._stream.synchronize()
        try:
            with self._on_stream():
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
        binding, copies = self._binding, self._binding.copies
        if self._on_gpu:
            self._theirs.wait_stream(torch.cuda.current_stream(self._place))
        else:
            self._stream.synchronize(timeout)
        with self._on_stream():
            outdated = binding.look_again()
            binding.take_gradients(wanted=not between_steps)
        if self._on_gpu and binding.copies != copies:  # their sources' memory is free for that stream now
            torch.cuda.current_stream(self._place).wait_stream(self._theirs)
        self._touched = not between_steps
        return outdated

    def forward_backward(self, stream: Stream, batch: Sequence[Buffer]) -> Buffer:
        """Enqueue both passes, for a solver. The stream keeps the batch alive. The loss buffer is reused."""
        self._require(stream)
        flat, loss = self.parameters, self._gradients.loss
        stream.submit(self._train, tuple(batch), reads=(*batch, flat.weights), writes=(flat.grads, loss))
        return loss

    def evaluate(self, stream: Stream, batch: Sequence[Buffer]) -> Mapping[str, Buffer]:
        """Enqueue the loss and the metrics, in evaluation mode and without gradients."""
        self._require(stream)
        stream.submit(self._measure, tuple(batch), self._means, reads=(*batch, self.parameters.weights))
        return self._means

    @contextmanager
    def _pass(self, batch: Sequence[Buffer], training: bool) -> Iterator[list[torch.Tensor]]:
        with self._on_stream(), self._generator.in_use(), torch.set_grad_enabled(training):
            self._binding.put_back()
            places = self._binding.places()
            try:
                yield [torch.from_dlpack(field) for field in batch]
            except BaseException:
                if self._on_gpu and self._stream.capturing:  # what was assigned has never been computed
                    self._binding.undo_assignments(places)
                raise
            if not self._binding.put_back(places):
                self._touched = True

    def _autocasting(self) -> Any:
        # Under a caller's own autocast, the cache of cast weights would outlive the step.
        wanted = self._autocast is not None
        return torch.autocast(self._place.type, self._autocast, enabled=wanted, cache_enabled=False)

    def _forward(self, fields: list[torch.Tensor]) -> tuple[Any, torch.Tensor]:
        if self._loss is None:
            output = self.module(*fields)
            return output, _mean(output["loss"] if isinstance(output, Mapping) else output, "the loss")
        if len(fields) < 2:
            raise ValueError(
                "a batch of one field has no target: let the module return its loss, with loss=None"
            )
        output = self.module(*fields[:-1])
        return output, _mean(self._loss(output, fields[-1]), "the loss")

    def _train(self, batch: Sequence[Buffer]) -> None:
        with self._pass(batch, training=True) as fields:
            with self._autocasting():
                loss = self._forward(fields)[1]
            self._gradients.backward(loss)
            self._binding.accept_gradients()

    def _measure(self, batch: Sequence[Buffer], means: Mapping[str, Buffer]) -> None:
        modes = [(each, each.training) for module in self._modules.values() for each in module.modules()]
        try:
            for module in self._modules.values():
                module.eval()
            with self._pass(batch, training=False) as fields, self._autocasting():
                output, loss = self._forward(fields)
                values = {name: _mean(fn(output, fields[-1]), name) for name, fn in self._metrics.items()}
                for name, value in (values | {"loss": loss}).items():
                    torch.from_dlpack(means[name]).copy_(value.reshape(1))
        finally:
            for module, training in modes:  # parents first, and through `train`, which may do more
                if module.training != training:
                    module.train(training)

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
            kept = self._binding.places()
            with self._generator.in_use(), stream.capture(by=graphs.TorchRecorder(kept)) as graph:
                yield graph

    def needs_room(self) -> bool:
        """Whether the GPU is too full for an eager pass beside the graphs."""
        return self._on_gpu and graphs.needs_room(self._theirs)

    def _as_buffers(self, tensors: Named) -> dict[str, Buffer]:
        self._require()
        buffers = {}
        for name, tensor in tensors.items():
            if (
                tensor.layout != torch.strided
                or not (ordered := tensor.permute(memory_order(tensor))).is_contiguous()
            ):
                raise ValueError(
                    f"{name} is sparse or expanded, and cannot be saved or shared: make it contiguous, "
                    "or register it with persistent=False"
                )
            buffers[name] = self._stream.device.wrap(ordered.detach(), self._stream)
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
        self._binding.bound.clear()
        del self._gradients, self._means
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


def _mean(value: object, what: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        found = (
            f"of shape {tuple(value.shape)}"
            if isinstance(value, torch.Tensor)
            else f"a {type(value).__name__}"
        )
        raise TypeError(f"{what} must be the batch's mean, as a one-element tensor, but is {found}")
    return value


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
