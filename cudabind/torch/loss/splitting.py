"""Follows the arithmetic that makes a loss of several means, so that each can have its own count."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

_SEQUENCES = list, tuple
REST = -1  # the kind of what is no known mean, and so counts rows
Parts = dict[int, torch.Tensor]  # by kind, in the order of the sum. They add up to the tensor.


def functions(names: str) -> frozenset[object]:
    """In all their spellings. Compiled code can compare functions, but not their names."""
    spellings = [form.format(it) for it in names.split() for form in ("{}", "{}_", "__{}__", "__i{}__")]
    return frozenset(
        getattr(at, it) for at in (torch, torch.Tensor) for it in spellings if callable(getattr(at, it, None))
    )


CASTS = functions("to type type_as float double half bfloat16 cpu cuda")  # a second tensor gives only a type
DIVISIONS = functions("div true_divide truediv")
# Calls that are linear in the arguments at these places together.
_LINEAR = {
    **dict.fromkeys(functions("add radd sub rsub lerp"), (0, 1)),
    **dict.fromkeys(functions("stack hstack vstack cat concat concatenate unbind split chunk"), (0,)),
    **dict.fromkeys(functions("sum mean neg getitem clone contiguous detach"), (0,)),
    **dict.fromkeys(functions("view reshape squeeze unsqueeze flatten") | CASTS | DIVISIONS, (0,)),
    torch.Tensor.__setitem__: (0, 2),
}
_PRODUCTS = functions("mul rmul dot matmul")  # which are linear in any one
_FACTORIES = functions("new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like full_like")


class Splitter:
    """Has the parts of each scalar or vector that was made of a mean. Tensors are compared by identity."""

    def __init__(self) -> None:
        self._known: list[tuple[torch.Tensor, int | None, Parts]] = []  # with its version
        self._grad_enabled = torch.is_grad_enabled()

    def note(self, tensor: torch.Tensor, parts: Parts) -> None:
        if len(parts) == 1:
            parts = dict.fromkeys(parts, tensor)
        self._known.append((tensor, _version_of(tensor), parts))

    def parts_of(self, tensor: Any, changed: bool = False) -> Parts | None:
        """One that has been written through a view is no longer known, unless it may have `changed`."""
        if not _is_vector(tensor):
            return None
        for known, version, parts in self._known[::-1]:
            if known is tensor:
                if not changed and version is not None and version != tensor._version:
                    return None
                return parts
        return None

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._known or func in _FACTORIES:
            return func(*args, **kwargs)
        assigning = func is torch.Tensor.__setitem__
        # `losses[0] += loss` writes through a view, and then assigns what it wrote.
        found = [[self.parts_of(it, assigning) for it in listed(each)] for each in args]
        known = [at for at, some in enumerate(found) if any(parts is not None for parts in some)]
        if not known or (func in CASTS and known[0]):
            return func(*args, **kwargs)
        split: dict[int, Any] = {}
        kinds = [kind for some in found for each in some for kind in each or ()]
        places = _linear_in(func, known[:1] if func in CASTS else known, args, kwargs)
        if places is not None and torch.is_grad_enabled() == self._grad_enabled:
            kinds = _kinds(args, found, places)
            if len(kinds) > 1:
                with _apart_from_checkpoints():
                    for kind in kinds:
                        own = _arguments_for(kind, kind == kinds[0], args, found, places)
                        result = func(*own, **kwargs)
                        split[kind] = listed(own[0] if assigning else result)
        if places is None and any(map(_is_unknown_array, args, found)):  # such as a loss of pooled values
            kinds = [REST]
        version = _version_of(args[0]) if isinstance(args[0], torch.Tensor) else None
        result = func(*args, **kwargs)
        if result is args[0] and version is not None and version == result._version:
            return result  # such as a cast to the type that it has
        for at, made in enumerate(
            listed(args[0] if assigning or func is torch.Tensor.register_hook else result)
        ):
            if _is_vector(made):
                parts = {kind: each[at] for kind, each in split.items()}
                # No batch's value tells what any other function of several means is for a larger batch.
                self.note(made, parts or {kinds[0] if min(kinds) == max(kinds) else REST: made})
        return result


def _is_unknown_array(argument: object, found: Any) -> bool:
    return isinstance(argument, torch.Tensor) and argument.ndim > 0 and found[0] is None


def _is_vector(tensor: object) -> bool:
    """Or a scalar, or a column, as a stack of one-element losses is."""
    return isinstance(tensor, torch.Tensor) and (tensor.ndim <= 1 or tensor.shape[1:] == (1,))


def _version_of(tensor: torch.Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version


def listed(argument: object) -> Any:
    return argument if isinstance(argument, _SEQUENCES) else [argument]


def _linear_in(func: object, known: list[int], args: Any, kwargs: Any) -> tuple[int, ...] | None:
    """The places of the arguments that may be taken apart, if the `known` ones are all among them."""
    if "out" in kwargs or kwargs.get("rounding_mode"):
        return None
    places = (known[0],) if func in _PRODUCTS else _LINEAR.get(func, ())
    if not all(at in places for at in known) or max(places) >= len(args):
        return None
    # A mean that is taken off an activation is no term.
    return None if any(torch.is_tensor(args[at]) and not _is_vector(args[at]) for at in places) else places


def _kinds(args: Any, found: list[list[Parts | None]], places: tuple[int, ...]) -> list[int]:
    kinds: list[int] = []
    for at in places:
        for each, parts in zip(listed(args[at]), found[at], strict=True):
            own = parts or ([REST] if isinstance(each, torch.Tensor) else [])
            kinds += [kind for kind in own if kind not in kinds]
    return kinds


def _arguments_for(
    kind: int, first: bool, args: Any, found: list[list[Parts | None]], places: tuple[int, ...]
) -> list[Any]:
    """Copies, since the call or a later one may write to them. Plain numbers go with the first kind."""

    def part(whole: Any, parts: Any) -> Any:
        if not isinstance(whole, torch.Tensor):
            return whole if first else 0
        parts = parts or {REST: whole}
        return parts[kind].clone() if kind in parts else torch.zeros_like(whole)

    own = list(args)
    for at in places:
        some = [part(*pair) for pair in zip(listed(args[at]), found[at], strict=True)]
        own[at] = some if isinstance(args[at], _SEQUENCES) else some[0]
    return own


def _apart_from_checkpoints() -> Any:
    """A checkpoint recomputes without a Splitter, and must then save the same tensors."""
    if torch.compiler.is_compiling():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
