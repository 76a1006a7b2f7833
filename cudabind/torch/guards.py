"""Decides when a pass is traced, and tells before each pass whether its traces still hold."""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import torch

from cudabind.torch.binding import Binding
from cudabind.torch.effects import Unsafe
from cudabind.torch.tracing import Layout, Trace

# What tracing costs, in eager passes. One of n autograd nodes takes about n times 35 microseconds.
_PASSES_A_TRACE, _NODES_A_TRACE, _NODES_TO_IMPORT = 100, 5_000, 50_000
_EVALUATIONS_A_PASS = 3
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
]


def count_nodes(loss: torch.Tensor) -> int:
    seen, nodes = {None}, [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return len(seen) - 1


@dataclass
class _Case:
    """Training or evaluation on batches of one layout."""

    passes: int = 0
    traces: list[Trace] = field(default_factory=list)  # the latest used first
    served: int = 0  # since the latest was made
    retries: int = 0  # in a row, after traces that did not repay themselves
    resume_at: int | None = _WARM_UP + 1  # None while a trace holds
    why: str = "the first passes on batches of these shapes warm up"


class Guards:
    """`trace` makes a `Trace` of a layout, and `forward` is what its guards are checked against."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self._cases: dict[tuple[bool, Layout], _Case] = {}
        self._steps = 0
        self.nodes = 0  # of a training pass's autograd graph

    def start_afresh(self) -> None:
        self._cases.clear()
        self._steps = 0

    def judge(
        self,
        forward: Callable[..., object],
        training: bool,
        layout: Layout,
        passes_ahead: Callable[[], float],
        trace: Callable[[], Trace],
    ) -> Hashable:
        """As `FrameworkModel._judge`."""
        if (case := self._cases.get((training, layout))) is None:
            if len(self._cases) >= _MOST_LAYOUTS:
                self._cases = {key: each for key, each in self._cases.items() if each.traces}
            case = self._cases[training, layout] = _Case()
        case.passes += 1
        self._steps += training
        for at, each in enumerate(case.traces):
            if (inputs := each.inputs(forward)) is not None:
                case.traces.insert(0, case.traces.pop(at))
                case.served += 1
                return self._state(each, inputs)
        cost = self._cost(training)
        if case.resume_at is None:
            case.why = f"a guard failed: {case.traces[0].what_changed(forward)}"
            self._pause(case, cost)
            case.why += _ADVICE * (case.retries > 1)
        elif case.passes >= case.resume_at:
            if self._expected(case, training, passes_ahead(), cost) < cost:
                return case.why if case.served or case.retries else _TOO_FEW
            return self._trace(case, forward, trace, cost)
        return case.why

    def _cost(self, training: bool) -> int:
        fixed = _NODES_A_TRACE + _NODES_TO_IMPORT * ("torch._dynamo" not in sys.modules)
        return (_PASSES_A_TRACE + fixed // max(self.nodes, 10)) * (1 if training else _EVALUATIONS_A_PASS)

    def _expected(self, case: _Case, training: bool, ahead: float, cost: int) -> float:
        """How often the case is likely to come yet. Evaluations may also go on without any step."""
        if training:
            return ahead * case.passes / self._steps
        return max(ahead * case.passes / max(self._steps, cost), case.passes)

    def _pause(self, case: _Case, cost: int) -> None:
        """Each trace that was in vain puts the next further off, so that tracing takes a falling share."""
        case.retries = 0 if case.served >= cost else case.retries + 1 + (case.served < _STEADY)
        wait = _WARM_UP if case.retries < 2 else _PAUSE_FACTOR * cost * 2 ** (case.retries - 2)
        case.resume_at = case.passes + wait

    def _trace(
        self, case: _Case, forward: Callable[..., object], trace: Callable[[], Trace], cost: int
    ) -> Hashable:
        case.served = 0
        try:
            made = trace()
            if (inputs := made.inputs(forward)) is None:
                raise Unsafe(f"a guard failed at once: {made.what_changed(forward)}")
        except Unsafe as unsafe:
            case.why = str(unsafe)
            self._pause(case, cost)
            return case.why
        case.traces, case.resume_at = [made, *case.traces[: _MOST_TRACES - 1]], None
        return self._state(made, inputs)

    def _state(self, trace: Trace, inputs: Sequence[torch.Tensor]) -> Hashable:
        """Guards know a tensor's shape, but not its address or what autograd will do with it."""
        if any(map(_hooks[0], inputs)) or any(map(_hooks[1], inputs)):
            return "a tensor has a hook, which runs Python in the backward pass"
        if any(_GLOBAL_HOOKS):
            return "there is a hook on all modules, which guards do not cover"
        if not self._binding.trained.issuperset(map(id, inputs)):
            for each in inputs:
                if (
                    each.requires_grad
                    and id(each) not in self._binding.trained
                    and not self._binding.is_anothers(each)
                ):
                    return f"it leaves a gradient in a tensor of shape {tuple(each.shape)} outside the module"
        addresses: list[object] = list(map(_address, inputs))
        for at in trace.on_host:
            addresses[at] = inputs[at].item()
        precision = torch._C._get_fp32_precision_getter
        tf32 = precision("cuda", "conv"), precision("cuda", "rnn")
        return trace, tuple(addresses), tuple([each() for each in _SWITCHES]), tf32
