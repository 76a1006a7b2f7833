"""Tells from a traced graph whether all of a pass's work is on the device, alike on a GPU and on a host."""

import re
import traceback
from typing import Any

import torch

from cudabind.train.user_code import user_line

_TRANSFERS = {
    "cpu",
    "numpy",
    "tolist",
    "item",
    "nonzero",
    "masked_select",
    "pin_memory",
    "numpy_method_wrapper",
}
_FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}
_REPOINTING = {"set_", "resize_", "resize_as_", "setattr"}
# What may be done with one number on the host. A graph freezes the result, which is a function of guards.
_ARITHMETIC = {
    *_FROM_PYTHON,
    *("add", "sub", "mul", "truediv", "floordiv", "neg", "pow", "power", "sqrt", "rsqrt", "log", "exp"),
    *("to", "float", "double", "scalar_tensor", "to_numpy_helper", "numpy_to_tensor"),
}
_LIBRARIES = ("torch", "_operator", "operator", "builtins", "math")
_NAMESPACES = ("aten", "prims")
_WRAPPERS = re.compile(
    r"autograd_function_apply|tag_activation_checkpoint|triton_kernel_wrapper|flex_attention"
)


class Unsafe(Exception):
    """Why a pass cannot be replayed, as a clause."""


def explained(cause: str, line: str | None) -> Unsafe:
    return Unsafe(f"{cause}, at {line}" if line else cause)


def check_graph(graph: torch.fx.GraphModule, place: torch.device) -> tuple[list[int], list[int]]:
    """Return which of its inputs the pass reads, and which among those are single numbers on the host."""
    on_host: set[torch.fx.Node] = set()
    for part in graph.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if _is_shape(node):
                continue
            if _is_on_host(node, on_host, place):
                on_host.add(node)
            if cause := _fault_of(node, node in on_host):
                raise explained(cause, _line_of(node))
    read = {at: it for at, it in enumerate(graph.graph.find_nodes(op="placeholder")) if not _is_shape(it)}
    return list(read), [at for at, node in enumerate(read.values()) if node in on_host]


def writes_weights(graph: torch.fx.GraphModule) -> bool:
    """Whether it may. What goes through `.data` leaves no version behind."""
    inputs = (node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder"))
    written = any(isinstance(each, torch.Tensor) and each.requires_grad and each._version for each in inputs)
    return written or any(_name_of(node) == "_get_data_attr" or _renorms(node) for node in graph.graph.nodes)


def _renorms(node: torch.fx.Node) -> bool:
    max_norm = node.args[3] if len(node.args) > 3 else node.kwargs.get("max_norm")
    return _name_of(node).startswith("embedding") and max_norm is not None


def _is_shape(node: torch.fx.Node) -> bool:
    """An input that only tells the batch's extents."""
    extent = isinstance(node.meta.get("example_value"), torch.SymInt)
    return bool(node.op == "placeholder" and (extent or "inputs_outlines" in node.name))


def _name_of(node: torch.fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).removeprefix("wrapped_").partition(".")[0]


def _is_on_host(node: torch.fx.Node, on_host: set[torch.fx.Node], place: torch.device) -> bool:
    """On a host device all tensors are the CPU's, so it goes by where a GPU would have them."""
    if not isinstance(value := node.meta.get("example_value"), torch.Tensor):
        return False
    if node.op == "placeholder":
        source = getattr(node.meta.get("grapharg"), "source", None)
        return bool(value.device != place) or type(source).__name__ == "NumpyTensorSource"
    if place.type != "cpu":
        return bool(value.device != place)
    if node.kwargs.get("device") == "cpu":  # by name, and not as some tensor's device
        return True
    placed = node.kwargs.get("device") is not None or any(isinstance(it, torch.device) for it in node.args)
    return not placed and on_host.issuperset(filter(_has_tensors, node.all_input_nodes))


def _has_tensors(node: torch.fx.Node) -> bool:
    return not isinstance(node.meta.get("example_value"), torch.SymInt | torch.SymFloat | torch.Size | int)


def _fault_of(node: torch.fx.Node, on_host: bool) -> str | None:
    value, name = node.meta.get("example_value"), _name_of(node)
    if node.op == "placeholder":
        if not isinstance(value, torch.Tensor):
            return f"it uses a {type(value).__name__}, whose state cannot be guarded"
        if on_host and value.ndim:
            return "it reads an array that is not on the device"
        return "it reads a sparse tensor or a subclass" if not _is_plain(value) else None
    if node.op not in ("call_function", "call_method"):
        return None
    if name in _TRANSFERS or node.meta.get("unbacked_bindings"):
        return "it reads a result of the device's"
    if name in _REPOINTING:
        return "it gives a tensor other memory"
    if node.kwargs.get("generator") is not None:
        return "it draws from a generator of its own"
    if on_host and (name not in _ARITHMETIC or value.ndim):
        return f"it computes or draws on the host ({name})"
    if not on_host and _takes_python_values(node, name):
        return "it copies Python values to the device"
    return None if _is_torchs(node) else f"it calls {name}, whose effects cannot be seen"


def _takes_python_values(node: torch.fx.Node, name: str) -> bool:
    if name in ("getitem", "setitem") and isinstance(node.args[0].meta.get("example_value"), torch.Tensor):
        index = node.args[1]
        return any(isinstance(each, list) for each in (index if isinstance(index, tuple) else [index]))
    if name not in _FROM_PYTHON or not node.meta["example_value"].numel():
        return False
    return not (node.args and isinstance(node.args[-1], torch.fx.Node))


def _is_plain(value: torch.Tensor) -> bool:
    return value.layout == torch.strided and type(value).__name__ in ("FakeTensor", "Parameter")


def _is_torchs(node: torch.fx.Node) -> bool:
    target: Any = node.target
    if node.op == "call_method":
        return isinstance(node.args[0].meta.get("example_value"), torch.Tensor)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return bool(_WRAPPERS.match(target.name()))
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).partition(".")[0] in _NAMESPACES
    module = getattr(target, "__module__", None) or "torch"
    return module.partition(".")[0] in _LIBRARIES and not module.startswith(
        ("torch.cuda", "torch.distributed")
    )


def _line_of(node: torch.fx.Node) -> str | None:
    node = next(iter(node.users), node) if node.op == "placeholder" else node
    frames = re.findall(r'File "(.*)", line (\d+), in (.*)', node.meta.get("stack_trace") or "")
    return user_line(traceback.FrameSummary(file, int(line), name) for file, line, name in frames)
