"""Sets `torch.compile`'s tracer up to judge a pass and leave the process as it was, not to compile."""

import random
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType
from typing import Any, NoReturn
from unittest import mock

import torch

from cudabind.torch.replay.effects import Unsafe, explained
from cudabind.train.user_code import user_line


class _LoggedOnce(list[object]):
    """Hugging Face's calls that the eager passes have used up. Not a set, which torch would write as JSON."""

    def __contains__(self, function: object) -> bool:
        return getattr(function, "__name__", None) in ("warning_once", "info_once")


# Every number is a guarded constant, and none of the guards that a compiler can do without is left out.
_STRICT = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "specialize_int": True,
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "use_numpy_random_stream": True,
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": _LoggedOnce(),
    "ignore_logger_methods": _LoggedOnce(),  # its name in torch 2.10
    "side_effect_replay_policy": "info",
    "record_runtime_overhead": False,
    "use_lamba_guard_for_object_aliasing": False,  # so spelled. The same guard in C++ is quicker.
    "suppress_errors": False,
    "allow_rnn": True,
}
# Their caches, and their asking whether they are traced, only save time and checks.
_TRUSTED = ("torch", "transformers", "kernels")
_ASKING = re.compile(r"_?is_(\w*compiling|tracing|in_optimized_module)")

_lock = threading.Lock()  # the tracer's settings are the process's


@contextmanager
def judging(found: list[Unsafe]) -> Iterator[None]:
    """A cause to refuse the pass is put in `found`, since the tracer wraps or swallows what is raised."""
    import torch._dynamo  # which takes seconds

    dynamo, distribution = torch._dynamo, torch.distributions.Distribution
    settings = {name: each for name, each in _STRICT.items() if hasattr(dynamo.config, name)}
    with _lock, dynamo.config.patch(settings), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        stack.callback(distribution.set_default_validate_args, distribution._validate_args)
        for owner, name, replacement in (
            # Setting the generators back afterwards would have a prefetch thread repeat its draws.
            (random, "setstate", _skip),
            (torch.random, "set_rng_state", _skip),
            (dynamo.variables.user_defined, "call_random_fn", partial(_refuse_draw, found)),
            (dynamo.variables.functions.WrapperUserFunctionVariable, "call_function", partial(_call, found)),
            (dynamo.variables.TorchInGraphFunctionVariable, "call_function", partial(_call_torch, found)),
            (dynamo.variables.functions, "invoke_and_store_as_constant", partial(_call_once, found)),
            (dynamo.variables.nn_module, "invoke_and_store_as_constant", partial(_call_once, found)),
            # Without a GPU, torch 2.11 sets a stand-in for one, and crashes on it once this thread has ended.
            (torch._C, "_ensureCUDADeviceGuardSet", _skip),
        ):
            on_this_thread = _on_this_thread(getattr(owner, name, None), replacement)
            stack.enter_context(mock.patch.object(owner, name, on_this_thread, create=True))
        yield


def is_trusted(code: CodeType) -> bool:
    packages = [sys.modules[name] for name in ("cudabind", *_TRUSTED) if name in sys.modules]
    return code.co_filename.startswith(tuple(f"{each.__path__[0]}/" for each in packages))


def _on_this_thread(original: Any, replacement: Callable[..., object]) -> Callable[..., object]:
    thread = threading.get_ident()
    return lambda *args, **named: (
        replacement(original, *args, **named) if threading.get_ident() == thread else original(*args, **named)
    )


def _skip(*arguments: object) -> None:
    pass


def _refuse(found: list[Unsafe], cause: str) -> NoReturn:
    found.append(explained(cause, user_line(torch._guards.TracingContext.extract_stack())))
    raise Unsafe(cause)


def _refuse_draw(found: list[Unsafe], *arguments: object) -> NoReturn:
    _refuse(found, "it draws from Python's random generator")


def _call_torch(
    found: list[Unsafe], call: Callable[..., Any], variable: Any, frame: Any, *args: object, **named: object
) -> Any:
    """By whatever name the function was imported, and through a library's own wrapper too."""
    if _ASKING.fullmatch(getattr(variable.value, "__name__", "")):
        asking = frame
        while is_trusted(asking.f_code) and _ASKING.fullmatch(asking.f_code.co_name):
            asking = asking.parent
        if not is_trusted(asking.f_code):
            _refuse(found, "it acts otherwise when traced")
    return call(variable, frame, *args, **named)


def _call_once(
    found: list[Unsafe], call: Callable[..., Any], frame: Any, function: Any, *args: object, **named: object
) -> Any:
    """`assume_constant_result` is a promise to the compiler, which a plain loop does not rely on."""
    if hasattr(function, "__code__") and not is_trusted(function.__code__):
        _refuse(found, f"the result of {function.__name__} is assumed to be constant, and is not guarded")
    return call(frame, function, *args, **named)


def _call(
    found: list[Unsafe], call: Callable[..., Any], variable: Any, *args: object, **named: object
) -> Any:
    """The tracer looks through `functools.cache`, so no guard covers what that returns."""
    result, function = call(variable, *args, **named), variable.wrapper_obj
    if hasattr(function, "cache_info"):
        parts: list[Any] = []
        result.visit(parts.append, result)
        trusted = function.__module__.partition(".")[0] in _TRUSTED
        if not trusted or any(isinstance(each, torch._dynamo.variables.TensorVariable) for each in parts):
            _refuse(found, f"{function.__name__} has a cache, whose contents cannot be guarded")
    return result
