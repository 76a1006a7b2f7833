"""Decides when a pass is traced, and tells before each pass whether its traces still hold."""

import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from cudabind.torch.replay.effects import Unsafe
from cudabind.torch.replay.tracing import Call, Inputs, Trace
from cudabind.torch.weights.binding import Binding, identity
from cudabind.train.batches import Flat, layout_of

Shapes = tuple[tuple[int, ...], ...]

# What tracing costs, in eager passes. One of n autograd nodes takes about n times 35 microseconds.
_PASSES_A_TRACE, _NODES_A_TRACE, _NODES_TO_IMPORT = 100, 5_000, 50_000
_EVALUATIONS_A_PASS = 3
_GENERAL_COST = 2  # of a trace that holds for any extents, against one that does not
_MOST_SHARE = 0.7  # of a family's passes, below which one case's shapes do not deserve a trace of their own
_WARM_UP = 2  # eager passes, in which a module may build what it caches
_STEADY = 8  # passes that a trace must have served, for its change to count as a rare one
_PAUSE_FACTOR = 16
_MOST_TRACES, _MOST_LAYOUTS = 4, 4096

_TOO_FEW = "too few are known to be coming to repay tracing them, by `max_iter` or the length of the data"
_ADVICE = "; tracing is put off while settings change this often, which a value in a buffer would not cause"

_address = torch.Tensor.data_ptr
_hooks = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
_GLOBAL_HOOKS = [
    getattr(torch.nn.modules.module, f"_global_{name}_hooks")
    for name in ("forward", "forward_pre", "backward", "backward_pre")
]
# The switches that choose kernels, and that torch's guards leave out.
_SWITCHES = [
    getattr(torch._C, f"_get_{name}")
    for name in (
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
        *("flash_sdp_enabled", "mem_efficient_sdp_enabled", "math_sdp_enabled", "cudnn_sdp_enabled"),
    )
] + [partial(torch._C._get_fp32_precision_getter, "cuda", name) for name in ("conv", "rnn")]


def nodes_of(*losses: torch.Tensor) -> set[torch.autograd.graph.Node]:
    seen, nodes = {None}, [loss.grad_fn for loss in losses]
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return seen - {None}


@dataclass
class _Family:
    """Training or evaluation on batches that differ only in their extents."""

    shapes: Shapes  # of its first batch
    passes: int = 0
    repeats: int = 0  # passes on shapes that had come before, and had no trace
    varying: set[tuple[int, int]] = field(default_factory=set)  # fields' axes whose extent has changed
    traces: list[Trace] = field(default_factory=list)  # that may hold for any extents of those
    static: bool = False  # whether making such a trace has failed
    resume_at: int = 0  # none of its cases is traced before so many passes
    why: str = ""


@dataclass
class _Case:
    """One family's batches of the same shapes."""

    family: _Family
    inputs: Inputs | None = None  # made when it is first needed
    passes: int = 0
    traces: list[Trace] = field(default_factory=list)  # the latest used first
    served: int = 0  # since the latest was made
    retries: int = 0  # in a row, after traces that did not repay themselves
    resume_at: int | None = _WARM_UP + 1  # None while a trace holds
    why: str = "the first passes on batches of these shapes warm up"


class Guards:
    def __init__(self, binding: Binding, place: torch.device) -> None:
        self._binding, self._place = binding, place
        self._cases: dict[Hashable, _Case] = {}
        self._families: dict[Hashable, _Family] = {}
        self._steps = 0
        self._accumulators = Accumulators()
        self.writes_weights = False  # whether any pass that was traced may
        self.nodes = 0  # of a training pass's autograd graph

    def start_afresh(self) -> None:
        self._cases.clear()
        self._families.clear()
        self._steps = 0

    def judge(
        self,
        forward: Callable[..., object],
        training: bool,
        batch: Flat,
        passes_ahead: Callable[[], float],
        tracing: Callable[[], AbstractContextManager[None]],
    ) -> Hashable:
        """As `FrameworkModel._judge`, for `forward(batch)`. A trace is made inside `tracing()`."""
        case = self._count(training, batch)
        family = case.family
        if case.passes == 1:  # shapes that never come again must cost nothing
            return case.why
        case.inputs = case.inputs or Inputs(batch)
        call: Call = {
            "forward": forward,
            "inputs": case.inputs,
            "objects": batch.objects,
            "place": self._place,
        }
        for each in dict.fromkeys(case.traces + family.traces) if family.traces else case.traces:
            if (inputs := each.inputs(call)) is not None:
                _put_first(case.traces, each)
                case.served, case.resume_at = case.served + 1, None
                return self._state(each, inputs)
        cost = self._cost(training)
        if case.resume_at is None:
            self._pause(case, cost, f"a guard failed: {case.traces[0].what_changed(call)}", _ADVICE)
        elif family.passes < family.resume_at:
            return family.why
        elif case.passes >= case.resume_at:
            general = not family.static and case.passes < _MOST_SHARE * family.passes
            passes, cost = (
                (max(family.repeats, case.passes), _GENERAL_COST * cost) if general else (case.passes, cost)
            )
            if self._expected(passes, training, passes_ahead(), cost) < cost:
                return case.why if case.served or case.retries else _TOO_FEW
            with tracing():
                return self._trace(case, call, Inputs(batch), general, cost)
        return case.why

    def _count(self, training: bool, batch: Flat) -> _Case:
        key = training, batch.structure, tuple(map(layout_of, batch.buffers))
        if (case := self._cases.get(key)) is None:
            if len(self._cases) >= _MOST_LAYOUTS:
                self._cases = {key: each for key, each in self._cases.items() if each.served > _STEADY}
                self._families = {key: each for key, each in self._families.items() if each.repeats}
            shapes = tuple(each.shape for each in batch.buffers)
            kind = training, batch.structure, tuple((len(each.shape), each.dtype) for each in batch.buffers)
            family = self._families.setdefault(kind, _Family(shapes))
            for number, pair in enumerate(zip(family.shapes, shapes, strict=True)):
                family.varying |= {
                    (number, at) for at, (a, b) in enumerate(zip(*pair, strict=True)) if a != b
                }
            case = self._cases[key] = _Case(family)
        case.family.passes += 1
        case.family.repeats += case.passes > 0 and not case.traces
        case.passes += 1
        self._steps += training
        return case

    def _cost(self, training: bool) -> int:
        fixed = _NODES_A_TRACE + _NODES_TO_IMPORT * ("torch._dynamo" not in sys.modules)
        return (_PASSES_A_TRACE + fixed // max(self.nodes, 10)) * (1 if training else _EVALUATIONS_A_PASS)

    def _expected(self, passes: int, training: bool, ahead: float, cost: int) -> float:
        """How often what has come so often is likely to come yet. Evaluations may go on without any step."""
        if training:
            return ahead * passes / self._steps
        return max(ahead * passes / max(self._steps, cost), passes)

    def _pause(self, case: _Case, cost: int, why: str, advice: str = "") -> None:
        """Each trace that was in vain puts the next further off, so that tracing takes a falling share."""
        case.retries = 0 if case.served >= cost else case.retries + 1 + (case.served < _STEADY)
        case.resume_at, case.why = case.passes + _WARM_UP, why
        if case.retries > 1:  # other shapes would fare no better
            family, case.why = case.family, why + advice
            wait = _PAUSE_FACTOR * cost * 2 ** (case.retries - 2)
            family.resume_at, family.why = family.passes + wait, case.why

    def _trace(self, case: _Case, call: Call, unshared: Inputs, general: bool, cost: int) -> Hashable:
        """Tracing marks the `unshared` inputs, which must not reach a later trace."""
        case.served = 0
        try:
            made = Trace(call | {"inputs": unshared}, case.family.varying if general else ())
            if (inputs := made.inputs(call)) is None:
                raise Unsafe(f"a guard failed at once: {made.what_changed(call)}")
        except Unsafe as unsafe:
            if general:
                case.family.static, case.why = True, str(unsafe)
            else:
                self._pause(case, cost, str(unsafe))
            return case.why
        for traces in (case.traces, *[case.family.traces] * general):
            _put_first(traces, made)
        case.resume_at = None
        self.writes_weights |= made.writes_weights
        return self._state(made, inputs)

    def _state(self, trace: Trace, inputs: Sequence[torch.Tensor]) -> Hashable:
        """Guards know a tensor's shape, but not its address or what autograd will do with it."""
        if any(map(_hooks[0], inputs)) or any(map(_hooks[1], inputs)):
            return "a tensor has a hook, which runs Python in the backward pass"
        if torch.is_grad_enabled() and self._accumulators.have_hooks(self._binding.tensors):
            return "a parameter's autograd node has a hook, which runs Python in the backward pass"
        if any(_GLOBAL_HOOKS):
            return "there is a hook on all modules, which guards do not cover"
        if not self._binding.trained.issuperset(map(identity, inputs)):
            for each in inputs:
                if (
                    each.requires_grad
                    and identity(each) not in self._binding.trained
                    and not self._binding.is_anothers(each)
                ):
                    return f"it leaves a gradient in a tensor of shape {tuple(each.shape)} outside the module"
        addresses: list[object] = list(map(_address, inputs))
        for at in trace.on_host:
            addresses[at] = inputs[at].item()
        return trace, *addresses, *map(operator.call, _SWITCHES)


def _put_first(traces: list[Trace], trace: Trace) -> None:
    if not traces or traces[0] is not trace:
        traces[:] = [trace, *(each for each in traces if each is not trace)][:_MOST_TRACES]


class Accumulators:
    """Finds hooks on the autograd nodes that accumulate parameters' gradients, which no attribute shows.

    Such a node lives only while something holds it, and it then counts as a user of its parameter.
    """

    def __init__(self) -> None:
        self._users: list[int] = []
        self._hooks: list[Callable[[], Any]] = []  # weak references, to the dicts of the nodes that are held

    def have_hooks(self, parameters: Sequence[torch.Tensor]) -> bool:
        users = list(map(torch.Tensor._use_count, parameters))
        if users != self._users or None in map(operator.call, self._hooks):
            held = [it for it, count in zip(parameters, users, strict=True) if count > 1 and it.requires_grad]
            self._users = users
            self._hooks = [hooks for each in held for hooks in _hooks_of(each) if hooks() is not None]
        return any(map(operator.call, self._hooks))


def _hooks_of(parameter: torch.Tensor) -> list[Callable[[], Any]]:
    """A handle refers to the dict in which its node has all such hooks."""
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return [before.hooks_dict_ref, after.hooks_dict_ref]
