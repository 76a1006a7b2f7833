"""Finds what a loss counts: the targets that `cross_entropy` and `nll_loss` took their mean over."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_NODES = ("NllLossBackward0", "NllLoss2DBackward0")
_FUSED = getattr(functional, "linear_cross_entropy", None)  # from torch 2.13 on
_DIVISIONS = ("div", "div_", "true_divide", "__truediv__", "__itruediv__")
_MEAN = 1  # as such a node holds its reduction


class Hidden(Exception):
    """The loss came out of something that autograd cannot see into, such as a compiled function."""


def count_from_autograd(loss: torch.Tensor) -> torch.Tensor | None:
    """Follows the loss back through scalars and stacks of them, to torch's own divisors. Launches nothing."""
    counts, seen, nodes = [], set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            if any(not each.shape for each in node._input_metadata):
                raise Hidden
        elif node.name() in _NODES:
            # The user divides a sum. And reading what a checkpoint has saved would recompute it.
            if node._saved_reduction != _MEAN or node._raw_saved_total_weight.unpack_hook:
                raise Hidden
            counts.append(node._saved_total_weight.detach())
        elif sum(extent != 1 for extent in node._input_metadata[0].shape) <= 1:
            nodes += [each for each, _ in node.next_functions]
    return _total(counts)


class Counter(TorchFunctionMode):  # type: ignore[misc]
    """Sees the calls themselves, without autograd and in compiled code too, but slows every other call."""

    def __init__(self) -> None:
        super().__init__()
        self._means: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with its count
        self._undivided: list[torch.Tensor] = []  # losses of another reduction, and what is made of them

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is functional.cross_entropy or func is functional.nll_loss:
            self._note_loss(result, *args, **(kwargs or {}))
        elif func is _FUSED:
            self._note_fused(result, *args, **(kwargs or {}))
        elif self._undivided and isinstance(result, torch.Tensor) and args:
            self._follow(getattr(func, "__name__", ""), result, args)
        return result

    def _note_loss(
        self,
        result: torch.Tensor,
        input: torch.Tensor,
        target: torch.Tensor,
        weight: torch.Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        """Takes the losses' own arguments."""
        if target.is_floating_point():  # probabilities, of which none is ignored
            return
        if reduction != "mean" or size_average is False or reduce is False:
            self._undivided.append(result)
            return
        counted = target != ignore_index
        weights = counted if weight is None else weight[(target * counted).long()] * counted
        self._means.append((result, weights.sum()))

    def _note_fused(self, result: Any, input: Any, linear_weight: Any, target: Any, **named: Any) -> None:
        names = [name for name in ("weight", "reduction", "ignore_index") if named.get(name) is not None]
        self._note_loss(result, input, target, **{name: named[name] for name in names})

    def _follow(self, name: str, result: torch.Tensor, args: Any) -> None:
        """As far as the user's own mean, such as `(losses * mask).sum() / mask.sum()`."""
        if not any(each is known for each in args for known in self._undivided):
            return
        if result.ndim or name not in ("mean", *_DIVISIONS):
            self._undivided.append(result)
        elif isinstance(count := args[0].numel() if name == "mean" else args[1], torch.Tensor):
            self._means.append((result, count.detach()))
        else:
            self._means.append((result, result.new_full((), count)))

    def count(self, loss: object) -> torch.Tensor | None:
        """A loss that is none of the means is taken to be made of them all."""
        own = [count for result, count in self._means if result is loss]
        return _total(own or [count for _, count in self._means])

    @property
    def saw_own_mean(self) -> bool:
        return bool(self._undivided and self._means)


def unless_empty(loss: torch.Tensor, count: torch.Tensor | None, rows: int) -> torch.Tensor:
    """For a loss that may have other terms: without a target, it counts its rows if it has a value."""
    by_rows = (loss.detach().reshape(()).abs() > 0) * rows
    return by_rows if count is None else torch.where(count > 0, count, by_rows)


def is_bare(loss: torch.Tensor) -> bool:
    return loss.grad_fn is not None and loss.grad_fn.name() in _NODES


def _total(counts: list[torch.Tensor]) -> torch.Tensor | None:
    return sum(counts[1:], counts[0]) if counts else None
