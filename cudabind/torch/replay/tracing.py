"""Has `torch.compile`'s tracer read a pass, for its guards alone. Nothing that it makes is ever run."""

import re
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, TypedDict

import torch

from cudabind.torch.replay import tracer
from cudabind.torch.replay.effects import Unsafe, check_graph, explained, writes_weights
from cudabind.train.batches import Flat, unflatten
from cudabind.train.user_code import user_line


class _Reached(Exception):
    """Stands in for the traced graph, and has the tensors that it would have been given."""


def _stop(*inputs: torch.Tensor) -> NoReturn:
    raise _Reached(*inputs)


class Inputs:
    """Stands for batches of one layout, without their memory."""

    def __init__(self, batch: Flat) -> None:
        self.structure = batch.structure
        self.dtypes = tuple(getattr(torch, each.dtype.name) for each in batch.buffers)
        self.outlines = [torch.empty((), device="cpu").expand(each.shape) for each in batch.buffers]


def _traced(
    forward: Callable[..., object], inputs: Inputs, objects: Sequence[object], place: torch.device
) -> object:
    if not torch.compiler.is_dynamo_compiling():  # the user has turned the tracer off
        return None
    fields = [
        torch.empty(it.shape, dtype=inputs.dtypes[at], device=place) for at, it in enumerate(inputs.outlines)
    ]
    return forward(unflatten(inputs.structure, fields, objects))


class Call(TypedDict):
    """A pass, as `_traced` takes it. Of the batch's Python objects, only those that it reads are guarded."""

    forward: Callable[..., object]
    inputs: Inputs
    objects: Sequence[object]
    place: torch.device


class Trace:
    """Raises `Unsafe` if the pass does anything but enqueue work on the device.

    It may also hold for other extents of the `varying` axes, each given by its field's number and its own.
    """

    def __init__(self, call: Call, varying: Iterable[tuple[int, int]]) -> None:
        # A code object of its own, so that the guards go with it and count against no limit.
        self._code, scope = _traced.__code__.replace(), dict(globals())
        self.writes_weights = False
        self._read: list[int] = []  # which of the graph's inputs are tensors that the pass reads
        self.on_host: list[int] = []  # the inputs whose value a graph would freeze
        self._forwards: dict[Any, object] = {}  # by class, since torch's guards leave these out
        found: list[Unsafe] = []

        # torch keeps every back end for good, so this one must hold neither the trace nor the pass.
        backend = partial(_backend, weakref.ref(self), call["place"], found)
        with tracer.judging(found):
            function = types.FunctionType(self._code, scope)
            try:
                for field, axis in varying:
                    torch._dynamo.maybe_mark_dynamic(call["inputs"].outlines[field], axis)
                torch.compile(function, backend=backend, fullgraph=True)(**call)
                why = "torch.compile is turned off, so there are no guards"
            except _Reached:
                entry = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(self._code)[0]
                self._guards, self._load_inputs = entry.guard_manager, types.FunctionType(entry.code, scope)
                # Without the wrapper that hides it from the tracer, and takes as long as the guards.
                scope |= {name: _stop for name in scope if name.startswith("__compiled_fn")}
                why = ""
            except Exception as error:
                why = _untraceable(error)
        if found or why:
            raise Unsafe(str(found.pop(0)) if found else why)

    def _examine(self, graph: torch.fx.GraphModule, place: torch.device) -> None:
        traced = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        _check_python(traced)
        self._forwards = {kind: kind.forward for kind in _module_classes(traced)}
        self._read, self.on_host = check_graph(graph, place)
        self.writes_weights = writes_weights(graph)

    def inputs(self, call: Call) -> Sequence[torch.Tensor] | None:
        """The tensors that the pass reads now, or None if anything else that it reads has changed."""
        for kind, method in self._forwards.items():
            if kind.forward is not method:
                return None
        # The entry goes with `torch.compiler.reset()`, and with any object that is guarded by its address.
        if self._guards.cache_entry is not None and self._guards.root.check(call):
            try:
                self._load_inputs(**call)
            except _Reached as reached:
                return list(map(reached.args.__getitem__, self._read))
        return None

    def what_changed(self, call: Call) -> str:
        guards = self._guards
        if guards.cache_entry is not None and (parts := guards.check_verbose(call).verbose_code_parts):
            failed = parts[0]
            line = re.search(r"# (\S+:\d+) in ", failed)
            return f"`{_readable(failed.partition('  #')[0])}`" + (f", at {line[1]}" if line else "")
        return "something that its Python reads has changed"


def _backend(
    trace: Any, place: torch.device, found: list[Unsafe], graph: torch.fx.GraphModule, inputs: object
) -> Callable[..., object]:
    try:
        trace()._examine(graph, place)
    except Unsafe as unsafe:
        found.append(Unsafe(str(unsafe)))  # without the traceback
        raise
    return _stop


def _module_classes(traced: Any) -> set[Any]:
    values = (vars(each).get("value") for each in traced.side_effects.id_to_variable.values())
    return {type(each) for each in values if isinstance(each, torch.nn.Module)}


def _check_python(traced: Any) -> None:
    """Refuse the effects that the tracer would repeat around its graph."""
    effects = traced.side_effects
    for variable in effects._get_modified_vars():
        if type(variable.mutation_type).__name__.endswith("Existing") and not _is_restored(effects, variable):
            stacks = getattr(effects, "mutation_user_stacks", {}).get(variable) or [()]  # from torch 2.11 on
            raise explained("it changes Python state", user_line(stacks[0]))
    if traced.random_calls:
        raise Unsafe("it draws from a Python generator of its own")
    if effects.tensor_hooks or traced.backward_state:
        raise Unsafe("it has a hook that runs Python in the backward pass")
    for code in traced.traced_code:
        place = f"{code.co_filename}:{code.co_firstlineno}"
        if "lru_cache" in code.co_qualname:  # as Hugging Face's, which is left out when traced
            raise explained("it has a cache, whose contents cannot be guarded", place)
        if not (tracer.is_trusted(code) or {"getenv", "environ"}.isdisjoint(code.co_names)):
            raise explained("it reads the environment", place)


def _is_restored(effects: Any, variable: Any) -> bool:
    """Whether the pass leaves it as it was, as `self.buffer += 1` does, or a library's context variable."""
    if "original_items" in vars(variable):
        before = {key.as_python_constant(): value for key, value in variable.original_items.items()}
        after = {key.vt.as_python_constant(): value for key, value in variable.items.items()}
        return list(before) == list(after) and all(map(_is_same, before.values(), after.values()))
    owner, written = vars(variable).get("value"), effects.store_attr_mutations.get(variable)
    return bool(written and type(owner).__name__ == "CompileableContextVar") and all(
        value.is_python_constant() and value.as_python_constant() is getattr(owner, name)
        for name, value in written.items()
    )


def _is_same(first: Any, second: Any) -> bool:
    if first is second or not (first.is_realized() and first.is_tensor() and second.is_tensor()):
        return first is second
    return first.as_proxy().node.meta["example_value"] is second.as_proxy().node.meta["example_value"]


def _untraceable(error: Exception) -> str:
    summary = str(error).strip().partition("\n")[0]
    stack = getattr(error, "real_stack", None) or ()
    return str(explained(f"its Python cannot be guarded ({summary})", user_line(stack)))


def _readable(check: str) -> str:
    check = re.sub(r"L\['forward'\]\.(__self__\.)?", "", check.strip())
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", check)
