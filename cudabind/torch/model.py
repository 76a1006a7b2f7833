"""A torch module as a solver's model."""

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Final, Self

import torch

from cudabind.core import Buffer, Graph, Stream
from cudabind.errors import Closed, Error
from cudabind.torch import graphs, streams
from cudabind.torch.forward import Forward, Measure
from cudabind.torch.generators import OwnGenerator
from cudabind.torch.loss.donation import require_undonated, without_donation
from cudabind.torch.loss.terms import EvaluatedTerms, StepTerms, Term, as_tensor
from cudabind.torch.metrics import Gather, Outputs, is_stateful
from cudabind.torch.replay.guards import Guards, nodes_of
from cudabind.torch.replicas import require_replicable, settings_of_modules
from cudabind.torch.weights.binding import Binding
from cudabind.torch.weights.gradients import Gradients
from cudabind.torch.weights.layouts import Named, as_buffers, as_bytes
from cudabind.torch.weights.masters import HALVES
from cudabind.torch.weights.scaling import LossScale
from cudabind.train import Parameters
from cudabind.train.batches import Batch, Flat, flatten, unflatten
from cudabind.train.model import FrameworkModel
from cudabind.train.worker_group import this_thread, unhurried

_SECONDS_AFTER_A_FAILURE = 2.0
_SEVERAL_TERMS = (
    "The terms of this loss count different things, so each has a backward pass of its own. "
    "For one pass and one count, return train.Mean(loss, count)."
)


class TorchModel(FrameworkModel):
    """A torch module and its loss, as a model for `train.Solver` and `train.fit`.

    Making one moves the module to `stream`'s device, turns its trained parameters into views of `parameters`,
    and waits for that. What a callback does with the module, or code between two calls of a solver, is in
    order with the steps.

    Args:
        module: It is kept alive. Its trained parameters are all float64, or any of float32, bfloat16 and
            float16. The last two get float32 masters in `parameters`.
        loss: Is called as `loss(module(*inputs), target)`, and returns a mean. With None, the module gets the
            whole batch, and returns the loss or a mapping with "loss". If this is a module, its parameters
            are trained too, as `loss.<name>`.
        stream: The solver's.
        metrics: Functions by name, which evaluations call as they do `loss`, or torchmetrics' objects.
        autocast: `torch.bfloat16` or `torch.float16`. With float16 here or in the module, the loss is scaled
            dynamically, and steps that overflow are skipped.
        lr_mult: Factors of the rate, by parameter name or pattern, as for `train.Parameters`.
        decay_mult: Factors of the weight decay, likewise.
        seed: For the generator of the module's own draws, such as dropout's. By default it is drawn from
            torch's generator, and the worker's rank is added.
        target: The key of the target in a batch that is a mapping. By default it is the first of "labels",
            "label", "targets", "target" and "y".

    Attributes:
        parameters: The trained weights and their gradients, in flat buffers.

    Raises:
        TypeError: An argument is of the wrong kind, or the parameters have other dtypes.
        ValueError: The module has nothing to train, is lazy or on the meta device, or has two Parameters over
            one memory. Or a metric is called "loss".

    Examples:
        >>> stream, module = cb.Device("host").stream(), torch.nn.Linear(1, 1, bias=False)
        >>> batches = [(stream.upload(torch.ones(4, 1)), stream.upload(torch.full((4, 1), 3.0)))] * 50
        >>> with TorchModel(module, torch.nn.functional.mse_loss, stream) as model:
        ...     with train.Solver(model, batches, train.SGD(0.1), stream=stream) as solver:
        ...         solver.solve()
        >>> round(module.weight.item(), 2)
        3.0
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
        target: str | None = None,
    ) -> None:
        metrics = dict(metrics or {})
        _check(module, loss, stream, metrics, autocast)
        device = stream.device
        self.module: Final[torch.nn.Module] = module
        self._stream = device.wrap_stream(stream)  # which stays open, whatever becomes of the caller's
        self._on_gpu = device.kind == "cuda"
        self._place = torch.device("cuda", device.index) if self._on_gpu else torch.device("cpu")
        self._theirs = streams.Current(streams.as_torch_stream(stream, self._place)) if self._on_gpu else None
        self._handover = torch.cuda.Event() if self._on_gpu else None
        if seed is None:  # processes that were seeded alike must not all drop the same units
            seed = int(torch.randint(2**62, ())) + (this_thread.comm.rank if this_thread.comm else 0)
        self._generator = OwnGenerator(self._place, seed)
        self._forward = Forward(module, loss, metrics, self._place, autocast, target)
        self.loss_prefix: Final[str] = "loss." if "loss" in self._forward.modules else ""
        """What the names of a loss module's own tensors start with, if there is such a module."""
        self._binding = Binding(self._forward.modules, device, self._place, lr_mult, decay_mult)
        self.parameters: Final[Parameters] = self._binding.parameters
        self._scales_loss = torch.float16 in (autocast, *self._binding.dtypes.values())
        self._scales_loss &= self.parameters.dtype.name == "float32"  # autocast leaves float64 alone
        self._scale = LossScale(self._stream) if self._scales_loss else None
        self._has_own_metrics = bool(self._forward.stateful)
        self._gradients = Gradients(self._binding, self._stream, self._scale.tensor if self._scale else None)
        self.loss_count: Final[Buffer] = self._gradients.count
        """What the latest training pass's loss counted."""
        self._terms = StepTerms(self.parameters, self._stream)
        self._evaluated_terms = EvaluatedTerms(("loss", *self._forward.metrics), self._place)
        self._term_table = self._terms.tallies
        self._reported_as: dict[str, str] = {}  # a subclass may rename what it evaluates
        self._guards = Guards(self._binding, self._place)
        self._outputs = Outputs(self._place)
        self._wrapped: dict[str, Buffer] = {}
        self._closed = self._touched = self._writes_batches = False
        self._promised = True  # without guards, graphs need buffers to stay in place
        self._outline: object = None
        self._wait_for_torch()
        if self._binding.masters:
            self._weights_changed()
            self._stream.synchronize()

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
        return nullcontext() if self._theirs is None else self._theirs.block()

    def _solver_call(self) -> AbstractContextManager[object]:
        return nullcontext() if self._theirs is None or self._closed else self._theirs.block(self._handover)

    def _give_control(self, timeout: float | None) -> None:
        if not self._on_gpu and not self._closed:
            self._stream.synchronize(timeout)

    @contextmanager
    def ordered(self) -> Iterator[Any]:
        """A block for work on the module from another thread or torch stream than the solver's caller has.

        On a GPU it makes the solver's stream torch's current one. On a host device it waits for the stream.

        Yields:
            The module.
        """
        self._require()
        self._give_control(None)
        try:
            with self._solver_call():
                yield self.module
        finally:
            self._touched = True

    def refresh(self, *, thorough: bool, between_steps: bool, timeout: float | None) -> bool:
        """For a solver, as `train.Model` describes it. On a host device it may wait, at most `timeout`.

        Returns:
            Whether a change to the module has outdated the graphs.

        Raises:
            ValueError: A parameter was replaced or added, or one that began frozen is now trained.
        """
        self._require()
        if not (thorough or self._touched):
            return False
        self._give_control(timeout)
        with self._solver_call():
            self._binding.look_again()
            self._binding.take_gradients(wanted=not between_steps)
        self._weights_changed()
        self._touched = not between_steps
        if not self._promised:
            return False
        old, self._outline = self._outline, self._binding.outline()
        return old != self._outline

    def _use_graphs(self, promised: bool) -> None:
        self._promised, self._outline, self._touched = promised, None, True
        self._guards.start_afresh()

    def _weights_changed(self, finite: Buffer | None = None) -> None:
        self._binding.masters.reconcile(self._stream, finite is None)  # an update follows a `refresh`
        if finite is not None and self._scale is not None:
            self._scale.adapt(finite)

    def _own_metrics(self, gather: Gather | None) -> dict[str, Any]:
        return self._forward.stateful.compute(gather)

    def _terms_of_metrics(self) -> dict[str, list[list[float]]]:
        tallies = self._evaluated_terms.read()
        return {theirs: tallies[ours] for theirs, ours in self._reported_as.items() if ours in tallies}

    @property
    def _has_terms(self) -> bool:
        return self._terms.seen

    def _merge_terms(self, own: Buffer, everyones: Buffer, loss_tally: Buffer, passes: int) -> None:
        self._on_terms(self._terms.merge, own, everyones, loss_tally, passes, reads=(own, everyones))

    def _discard_terms(self) -> None:
        self._on_terms(self._terms.discard)

    def _on_terms(self, run: Callable[..., None], *args: object, reads: Sequence[Buffer] = ()) -> None:
        if not self._closed and (self._terms.seen or not self._on_gpu):  # whose pass may have yet to run
            with self._on_stream():
                self._stream.submit(
                    run, *args, reads=reads, writes=(self.parameters.grads, self._terms.tallies)
                )

    def _gradients_count(self, wanted: bool) -> None:
        self._binding.gradients_count = wanted

    def _evaluating(self) -> AbstractContextManager[object]:
        self._forward.stateful.reset()
        self._evaluated_terms.reset()
        return nullcontext() if self._promised else self._forward.evaluation_mode()

    def _judge(self, training: bool, batch: Flat, passes_ahead: Callable[[], float]) -> Hashable:
        if torch.is_grad_enabled() != training:
            with torch.set_grad_enabled(training):
                return self._judge(training, batch, passes_ahead)
        users = self._forward.users_training if training else self._forward.users_evaluation
        return self._guards.judge(users, training, batch, passes_ahead, self._tracing)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        # Another thread's pass on this device would find torch saying that it is compiling.
        with (
            unhurried(),
            self._on_stream(),
            self._generator.held(),
            self._binding.hiding_wide_gradients(),
            self._binding.discarding_others(),
        ):
            yield

    def _join(self, ranks: int) -> None:
        if ranks > 1 and self._binding.is_taken():
            raise ValueError(
                "several workers were given the same module: make each its own, as with copy.deepcopy(module)"
            )
        require_replicable(self._binding.submodules, ranks)

    def _settings(self) -> dict[str, object]:
        return settings_of_modules(self._binding.submodules, self._forward.loss)

    def forward_backward(self, stream: Stream, batch: Batch) -> Buffer:
        """Enqueue both passes, for a solver. The stream keeps the batch alive.

        Returns:
            The loss, in a buffer that every pass reuses.

        Raises:
            ValueError: `stream` is not the one that the model was made with.
        """
        self._require(stream)
        writes = self.parameters.grads, self._gradients.loss, self.loss_count, self._terms.tallies
        self._submit(stream, self._train, batch, writes, self._splits_loss)
        if self._binding.masters and (self._promised or self._guards.writes_weights or not stream.capturing):
            self._weights_changed()  # before the update, which would otherwise be lost for what was written
        return self._gradients.loss

    def evaluate(self, stream: Stream, batch: Batch) -> Mapping[str, Buffer]:
        """Enqueue the loss and the metrics, in evaluation mode and without gradients.

        On a host device the first call waits, to learn their shapes.
        """
        self._require(stream)
        self._submit(stream, self._measure, batch, self._outputs.buffers)
        if not self._outputs.metrics:
            self._give_control(None)
            self._outputs.wrap(stream)
        return {name: each.value for name, each in self._outputs.metrics.items()}

    def _submit(
        self, stream: Stream, run: Callable[..., None], batch: Batch, writes: Sequence[Buffer], *more: object
    ) -> None:
        structure, buffers, objects = flatten(batch)
        nest = partial(unflatten, structure, objects=objects)
        stream.submit(
            run, tuple(buffers), nest, *more, reads=(*buffers, self.parameters.weights), writes=writes
        )

    def _with_counts(self, means: Mapping[str, Any]) -> Mapping[str, Any]:
        names = {id(each.value): name for name, each in self._outputs.metrics.items()}
        self._reported_as = {name: names[id(mean)] for name, mean in means.items() if id(mean) in names}
        return {**means, **{name: self._outputs.metrics[ours] for name, ours in self._reported_as.items()}}

    def _is_capturing(self) -> bool:
        return self._on_gpu and self._stream.capturing

    @contextmanager
    def _pass(self, batch: Sequence[Buffer], training: bool, capturing: bool) -> Iterator[list[torch.Tensor]]:
        with self._on_stream(), self._generator.in_use(), torch.set_grad_enabled(training):
            binding = self._binding
            binding.put_back()
            places = binding.places() if self._promised or capturing else ()
            fields = list(map(as_tensor, batch))
            # An eager pass may keep a field, whose memory a prefetcher will fill again. Any may write to one.
            if not capturing or self._writes_batches:
                fields = [field.clone() for field in fields]
            try:
                with binding.hiding_wide_gradients() if binding.masters else nullcontext():
                    yield fields
            except BaseException:
                if capturing:  # what was assigned has never been computed
                    binding.undo_assignments(places)
                raise
            self._writes_batches |= any(field._version for field in fields)
            if not binding.put_back(places):
                self._touched = True

    def _train(
        self, buffers: Sequence[Buffer], nest: Callable[[Sequence[object]], Batch], splitting: bool
    ) -> None:
        with (
            self._pass(buffers, True, capturing := self._is_capturing()) as fields,
            without_donation() if splitting else nullcontext(),
        ):
            found = self._forward.train(nest(fields), splitting)
            terms = self._terms.place(found, capturing) if splitting else dict(enumerate(found.values()))
            self._guards.nodes = self._guards.nodes or len(nodes_of(*(it.value for it in terms.values())))
            with self._binding.discarding_others() if capturing else nullcontext():
                self._backward(terms)
            self._binding.accept_gradients()

    def _backward(self, terms: Mapping[int, Term]) -> None:
        """The first column's term comes last, since its gradient stays in the flat buffer."""
        try:
            if len(terms) > 1 and "torch._dynamo" in sys.modules:
                require_undonated(nodes_of(*(term.value for term in terms.values())))
            for column in sorted(terms, reverse=True):
                term = terms[column]
                self._gradients.backward(term.value, None if column else term.count, column != min(terms))
                if column:
                    self._terms.put_aside(column, term)
        except Exception as error:
            if len(terms) > 1:
                error.add_note(_SEVERAL_TERMS)
            raise
        if 0 not in terms:
            self._gradients.count_nothing()

    def _measure(self, buffers: Sequence[Buffer], nest: Callable[[Sequence[object]], Batch]) -> None:
        capturing = self._is_capturing()
        with self._forward.evaluation_mode(), self._pass(buffers, False, capturing) as fields:
            self._outputs.write(self._forward.evaluate(nest(fields), self._evaluated_terms, capturing))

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
            with (
                self._generator.in_use(),
                stream.capture(by=graphs.TorchRecorder(self._binding.places()), strict=True) as graph,
            ):
                yield graph

    def needs_room(self) -> bool:
        """Whether the GPU is too full for an eager pass beside the graphs."""
        return self._theirs is not None and graphs.needs_room(self._theirs.stream)

    def _untrained(self) -> dict[str, Buffer]:
        self._wrapped = as_bytes(self._binding.untrained(), self._stream, self._place, self._wrapped)
        return self._wrapped

    def _as_buffers(self, tensors: Named) -> dict[str, Buffer]:
        self._require()
        return as_buffers(tensors, self._stream)

    @property
    def buffers(self) -> dict[str, Buffer]:
        """The module's persistent buffers, with their axes in the order of memory."""
        return self._as_buffers(self._binding.buffers())

    @property
    def frozen(self) -> dict[str, Buffer]:
        """The parameters that required no gradient, as `buffers` has them. They are not in `parameters`."""
        return self._as_buffers(self._binding.frozen)

    @property
    def axes(self) -> dict[str, tuple[int, ...]]:
        """For tensors that are not contiguous, such as channels_last ones: how to transpose them back."""
        return self._binding.axes()

    @property
    def aliases(self) -> dict[str, str]:
        """The further names of tied weights and buffers, each with the one that it is stored under."""
        return self._binding.aliases()

    @property
    def dtypes(self) -> dict[str, str]:
        """The module's dtype for each parameter that has a float32 master."""
        return {name: HALVES[each] for name, each in self._binding.dtypes.items() if each in HALVES}

    @property
    def extra_state(self) -> dict[str, Any]:
        """What the modules' `get_extra_state` gives, and the loss scale. Can be set, with the stream idle."""
        modules = {key: each.get_extra_state() for key, each in self._binding.with_extra_state().items()}
        return {"modules": modules, "loss scale": self._scale and self._scale.save()}

    @extra_state.setter
    def extra_state(self, state: Mapping[str, Any]) -> None:
        modules = self._binding.with_extra_state()
        if odd := modules.keys() ^ state["modules"].keys():
            raise ValueError(f"it {'lacks' if min(odd) in modules else 'has an extra'} {min(odd)!r}")
        self._touched = True
        for key, each in modules.items():
            each.set_extra_state(state["modules"][key])
        if self._scale is not None and state["loss scale"] is not None:
            self._scale.load(state["loss scale"])

    @property
    def random_state(self) -> Mapping[str, str]:
        """The state of the model's generator. Can be set. On a host device, the stream must be idle."""
        return self._generator.save()

    @random_state.setter
    def random_state(self, state: Mapping[str, str]) -> None:
        self._generator.load(state)

    def close(self, timeout: float | None = None) -> None:
        """Wait for the stream, and leave an ordinary module, whose parameters have memory of their own.

        Raises:
            Timeout: The stream took more than `timeout` seconds. The model is still open.
        """
        if self._closed:
            return
        self._stream.synchronize(timeout)
        self._closed = True
        self._binding.release()
        self._wait_for_torch()
        self.loss_count.close()
        self._scale = None
        self._terms.tallies.close()
        del self._terms, self._evaluated_terms, self._gradients, self._outputs, self._wrapped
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
        if not (callable(each) or is_stateful(each)) or isinstance(each, type):
            raise TypeError(f"{name} must be a function of the output and the target, not {each!r}")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast}")
