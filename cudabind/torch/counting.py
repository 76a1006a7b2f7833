"""Finds what a loss counts: the targets that `cross_entropy` and `nll_loss` took their mean over."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_NODES = ("NllLossBackward0", "NllLoss2DBackward0")
_MEAN = 1  # as such a node holds its reduction


class Hidden(Exception):
    """The loss came out of something that autograd cannot see into, such as a compiled function."""


def count_from_autograd(loss: torch.Tensor) -> torch.Tensor | None:
    """Follows the loss back through scalars, to the divisors that torch kept. That launches nothing."""
    counts, seen, nodes = [], set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        seen.add(node)
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            if any(not each.shape for each in node._input_metadata):
                raise Hidden
        elif node.name() in _NODES:
            if node._saved_reduction == _MEAN:
                if node._raw_saved_total_weight.unpack_hook:  # reading it would recompute a checkpoint
                    raise Hidden
                counts.append(node._saved_total_weight.detach())
        elif all(extent == 1 for extent in node._input_metadata[0].shape):
            nodes += [each for each, _ in node.next_functions]
    return _total(counts)


class Counter(TorchFunctionMode):  # type: ignore[misc]
    """Sees the calls themselves, without autograd and in compiled code too, but slows every other call."""

    def __init__(self) -> None:
        super().__init__()
        self._found: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_loss = func is functional.cross_entropy or func is functional.nll_loss
        if is_loss and (count := _count_of(*args, **(kwargs or {}))) is not None:
            self._found.append((result, count))
        return result

    def count(self, loss: object) -> torch.Tensor | None:
        """A loss that is none of the results is taken to be made of them all."""
        own = [count for result, count in self._found if result is loss]
        return _total(own or [count for _, count in self._found])


def _count_of(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> torch.Tensor | None:
    """Takes the losses' own arguments. None unless it is a mean over class indices."""
    if reduction != "mean" or size_average is False or reduce is False or target.is_floating_point():
        return None
    counted = target != ignore_index
    return counted.sum() if weight is None else (weight[(target * counted).long()] * counted).sum()


def _total(counts: list[torch.Tensor]) -> torch.Tensor | None:
    return sum(counts[1:], counts[0]) if counts else None
