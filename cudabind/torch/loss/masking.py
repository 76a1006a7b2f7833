"""Recognises the means that users take themselves: a sum that they divide, or a mean of selected rows."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from cudabind.torch.loss.splitting import CASTS, DIVISIONS, functions, listed

Counted = tuple[Any, Sequence[object]]  # a count, and what it is the count of
BY_NUMBER = "a number"  # as the last of those, if the count is the product of Python's numbers

_SUMS, _MEANS = functions("sum count_nonzero"), functions("mean")
_SELECTIONS = functions("getitem masked_select")
_SCATTERS = functions("index_add index_copy index_put masked_scatter scatter scatter_add scatter_reduce")
_MULTIPLES = CASTS | functions("neg mul rmul detach")
_ADDITIONS, _GUARDS = functions("add radd sub"), functions("add radd clamp clamp_min clip max maximum")
_READS = functions("item gt lt") | {torch.Tensor.__int__, torch.Tensor.__float__}
_LOSSES = frozenset(
    getattr(functional, name)
    for name in dir(functional)
    if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"
)
STARTS = _SUMS | _SELECTIONS | _LOSSES  # no other call matters before one of these
_MOST_SUMS = 32  # so that a penalty on each of many parameters does not make the search long


class Masks:
    def __init__(self, rows: int) -> None:
        self.following, self._rows = False, rows
        self._undivided: list[torch.Tensor] = []  # cross-entropies that are no means, and what they make
        self._sums: list[tuple[torch.Tensor, object]] = []  # scalars, each with what was added up
        self._guarded: list[tuple[torch.Tensor, torch.Tensor]] = []  # sums kept from 0, each with its sum
        self._read_a_sum = False  # so that a Python number may be a count
        # What is made of selected rows, with the mask. That may be a whole network, so none is kept alive.
        self._selected: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}

    def note_undivided(self, losses: torch.Tensor) -> None:
        self._undivided.append(losses)
        self.following = True

    def mask_of(self, tensor: object) -> torch.Tensor | None:
        if torch.compiler.is_dynamo_compiling() or (found := self._selected.get(id(tensor))) is None:
            return None
        return found[1] if found[0]() is tensor else None

    def is_undivided(self, tensor: object) -> bool:
        return any(tensor is known for known in self._undivided)

    def divided(self, dividend: Any, divisor: Any) -> Counted | None:
        """What a division counts, if it takes a mean."""
        undivided = self.is_undivided(dividend)
        if not (undivided or _find(self._sums, dividend) is not None) or dividend.ndim:
            return None
        if not isinstance(divisor, torch.Tensor):
            if not (undivided or self._read_a_sum or self.mask_of(dividend) is not None):
                return None
            # It may be `max(1, n)`. But one row with a wrong answer also gives 0 / 1.
            guarded = divisor <= 1 and (undivided or (self._rows > 1 and dividend.is_floating_point()))
            return (dividend != 0) * divisor if guarded else divisor, [dividend, BY_NUMBER]
        if divisor.numel() != 1 or divisor.requires_grad:
            return None
        count, unguarded = divisor.reshape(()), _find(self._guarded, divisor)
        if unguarded is not None:
            summed = _find(self._sums, unguarded)
            return count * (unguarded != 0), [divisor if summed is None else summed]
        if (summed := _find(self._sums, divisor)) is not None:
            return count.clone(), [summed]
        if not undivided or divisor.is_floating_point():  # a scale, such as a variance
            return None
        # It may have been guarded out of sight. Products, unlike `where`, take a scalar on the CPU as it is.
        return count * ~((dividend == 0) * (count <= 1)), [divisor]

    def follow(self, func: object, result: Any, args: Any, kwargs: Any) -> Counted | None:
        """Return what the call counts, if it takes a mean of what has been followed."""
        if func in _READS and _find(self._sums, args[0]) is not None:
            self._read_a_sum = True
        if not isinstance(result, torch.Tensor):
            return None
        mask = self._mask_for(func, args)
        undivided = len(self._undivided) > 0 and any(self.is_undivided(each) for each in args)
        if not result.ndim:
            summing = func in _SUMS or (func in _LOSSES and kwargs.get("reduction") == "sum")
            averaging = func in _MEANS or (func in _LOSSES and not summing)
            if averaging and (undivided or mask is not None):
                return args[0].numel(), [result if mask is None else mask, args[0].numel()]
            if summing:
                self._note_sum(result, args[0] if func in _SUMS else result)
            elif self._sums and func not in DIVISIONS:
                self._follow_scalar(func, result, args)
        elif func in _MEANS and result.shape[0] != args[0].shape[0]:  # what is left no longer tells the count
            return None
        if undivided:
            self._undivided.append(result)
        if mask is not None:
            self._selected[id(result)], self.following = (weakref.ref(result), mask), True
        return None

    def _mask_for(self, func: object, args: Any) -> torch.Tensor | None:
        if torch.compiler.is_dynamo_compiling() or func in _SCATTERS:
            return None
        if func in _SELECTIONS and len(args) > 1:
            for index in listed(args[1]):
                if isinstance(index, torch.Tensor) and index.dtype == torch.bool:
                    return index
        if self._selected:
            for each in args[:1] if func in CASTS else args:
                for tensor in listed(each):
                    if (mask := self.mask_of(tensor)) is not None:
                        return mask
        return None

    def _note_sum(self, total: torch.Tensor, summed: object) -> None:
        self._sums, self.following = [*self._sums[-_MOST_SUMS:], (total, summed)], True

    def _follow_scalar(self, func: object, result: torch.Tensor, args: Any) -> None:
        sums = [each for each in args if _find(self._sums, each) is not None]
        if func in CASTS:
            if (summed := _find(self._sums, args[0])) is not None:
                self._note_sum(result, summed)
        elif (func in _MULTIPLES and len(sums) == 1) or (func in _ADDITIONS and len(sums) == 2):
            self._note_sum(result, result)
        elif func in _ADDITIONS and sums and any(isinstance(each, int) and each == 0 for each in args):
            self._note_sum(result, result)  # as Python's `sum` begins
        elif func in _GUARDS and len(sums) == 1:
            if result is sums[0]:  # in place, so what it was is lost
                self._sums = [each for each in self._sums if each[0] is not result]
            else:
                self._guarded = [*self._guarded[-_MOST_SUMS:], (result, sums[0])]


def _find(pairs: Sequence[tuple[torch.Tensor, Any]], tensor: object) -> Any:
    if isinstance(tensor, torch.Tensor) and not tensor.ndim:
        for known, value in reversed(pairs):
            if known is tensor:
                return value
    return None
