"""Has `torch.compile`'s tracer read a pass, for its guards alone. Nothing that it makes is ever run.

This is the one file that uses its internals.
"""

import re
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NoReturn
from unittest import mock

import torch

from cudabind.torch.effects import Unsafe, check_graph, explained
from cudabind.train.model import user_line

Layout = tuple[tuple[tuple[int, ...], Any], ...]  # each field's shape and dtype


class _LoggedOnce(list[object]):
    """Hugging Face's calls that the eager passes have used up. Not a set, which torch would write as JSON."""

    def __contains__(self, function: object) -> bool:
        return getattr(function, "__name__", None) in ("warning_once", "info_once")


# Every number is a guarded constant, and none of the guards that a compiler can do without is left out.
_STRICT = {
    "specialize_int": True,
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_numpy_random_stream": True,
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": _LoggedOnce(),
    "side_effect_replay_policy": "info",
    "record_runtime_overhead": False,
    "suppress_errors": False,
    "allow_rnn": True,
}
_ASKING_IF_TRACED = {"is_compiling", "is_dynamo_compiling"}
# These ask only to leave out checks and shortcuts, which do not change a result.
_TRUSTED = re.compile(r"-packages/(torch|transformers|kernels)/")

_lock = threading.Lock()  # the tracer's settings are the process's


class _Reached(Exception):
    """Stands in for the traced graph, and has the tensors that it would have been given."""


def _stop(*inputs: torch.Tensor) -> NoReturn:
    raise _Reached(*inputs)


def _traced(forward: Callable[..., object], layout: Layout, place: torch.device) -> object:
    if not torch.compiler.is_dynamo_compiling():  # the user has turned the tracer off
        return None
    return forward([torch.empty(shape, dtype=dtype, device=place) for shape, dtype in layout])


class Trace:
    """Of `forward(fields)`. Raises `Unsafe` if the pass does anything but enqueue work on `place`."""

    def __init__(self, forward: Callable[..., object], layout: Layout, place: torch.device) -> None:
        import torch._dynamo  # which takes seconds

        self._entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list
        # A code object of its own, so that the guards go with it and count against no limit.
        self._code, scope = _traced.__code__.replace(), dict(globals())
        self._layout, self._place = layout, place
        self.on_host: list[int] = []  # the inputs whose value a graph would freeze
        found: list[Unsafe] = []

        def backend(graph: torch.fx.GraphModule, inputs: object) -> Callable[..., object]:
            try:
                _check_python(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output)
                self.on_host = check_graph(graph, place)
            except Unsafe as unsafe:
                found.append(unsafe)
                raise
            return _stop

        function = types.FunctionType(self._code, scope)
        settings = {name: each for name, each in _STRICT.items() if hasattr(torch._dynamo.config, name)}
        # Without a GPU, torch 2.11 would set a stand-in for one, and crash on it once this thread has ended.
        no_stand_in = mock.patch.object(torch._C, "_ensureCUDADeviceGuardSet", lambda: None, create=True)
        with (
            _lock,
            no_stand_in,
            torch._dynamo.config.patch(settings),
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(
                    forward, layout, place
                )
            except _Reached:
                self._load_inputs = types.FunctionType(self._entries(self._code)[0].code, scope)
                return
            except Exception as error:
                raise Unsafe(str(found.pop()) if found else _untraceable(error)) from None
        raise Unsafe("torch.compile is turned off, so there are no guards")

    def _arguments(self, forward: Callable[..., object]) -> dict[str, object]:
        return {"forward": forward, "layout": self._layout, "place": self._place}

    def inputs(self, forward: Callable[..., object]) -> Sequence[torch.Tensor] | None:
        """The tensors that the pass reads now, or None if anything else that it reads has changed."""
        arguments = self._arguments(forward)
        for entry in self._entries(self._code):  # none after `torch.compiler.reset()`
            if getattr(entry.guard_manager, "root", None) and entry.guard_manager.check(arguments):
                try:
                    self._load_inputs(**arguments)
                except _Reached as reached:
                    return reached.args
        return None

    def what_changed(self, forward: Callable[..., object]) -> str:
        with suppress(AttributeError, IndexError):  # what was guarded is gone, and the guards with it
            guards = self._entries(self._code)[0].guard_manager
            failed = guards.check_verbose(self._arguments(forward)).verbose_code_parts[0]
            line = re.search(r"# (\S+:\d+) in ", failed)
            return f"`{_readable(failed.partition('  #')[0])}`" + (f", at {line[1]}" if line else "")
        return "something that its Python reads has changed"


def _check_python(traced: Any) -> None:
    """Refuse the effects that the tracer would repeat around its graph."""
    effects = traced.side_effects
    for variable in effects._get_modified_vars():
        if type(variable.mutation_type).__name__.endswith("Existing") and not _is_restored(effects, variable):
            stacks = getattr(effects, "mutation_user_stacks", {}).get(variable) or [()]  # from torch 2.11 on
            raise explained("it changes Python state", user_line(stacks[0]))
    if traced.random_calls:
        raise Unsafe("it draws from Python's random generator")
    if effects.tensor_hooks or traced.backward_state:
        raise Unsafe("it has a hook that runs Python in the backward pass")
    for code in traced.traced_code:
        trusted = code.co_filename == __file__ or _TRUSTED.search(code.co_filename)
        if not trusted and _ASKING_IF_TRACED.intersection(code.co_names):
            raise explained("it acts otherwise when traced", f"{code.co_filename}:{code.co_firstlineno}")


def _is_restored(effects: Any, variable: Any) -> bool:
    """Whether the pass leaves it as it was, as `self.buffer += 1` does, or a library's context variable."""
    if hasattr(variable, "original_items"):
        before = {key.as_python_constant(): value for key, value in variable.original_items.items()}
        after = {key.vt.as_python_constant(): value for key, value in variable.items.items()}
        return list(before) == list(after) and all(map(_is_same, before.values(), after.values()))
    owner, written = getattr(variable, "value", None), effects.store_attr_mutations.get(variable)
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
    check = re.sub(r"L\['forward'\]\.(_|__self__\._?)?", "", check.strip())
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", check)
