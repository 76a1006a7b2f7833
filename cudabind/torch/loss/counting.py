"""Finds what a loss counts: the targets, or the user's own divisors, that its means were taken over."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cudabind.torch.loss.masking import STARTS, Counted, Masks
from cudabind.torch.loss.sites import COMPILED, call_site, may_span_rows
from cudabind.torch.loss.splitting import DIVISIONS, REST, Splitter
from cudabind.torch.loss.terms import BY_ROWS, Term, Terms, require_count, value_or_0
from cudabind.train.model import Mean
from cudabind.train.optim.pooling import MOST_TERMS

_NODES = ("NllLossBackward0", "NllLoss2DBackward0")
_FUSED = getattr(functional, "linear_cross_entropy", None)  # from torch 2.13 on
_STARTS = STARTS | {torch.Tensor.view_as}
_MEAN = 1  # as such a node holds its reduction
_MOST_KINDS = MOST_TERMS - 1  # beside the rest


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
    """Sees the calls themselves, without autograd and in compiled code too, but slows every other call.

    It takes a loss apart into terms. Means over the same targets are of one kind.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._splitter, self._masks, self._rows = Splitter(), Masks(rows), rows
        self._idle = True  # while there is nothing to follow, as in most of a network
        self._kinds: list[tuple[str, Any, Sequence[object]]] = []  # a site, a count, and what that counts
        self._means: list[tuple[torch.Tensor, Any]] = []  # each with its count
        self._targets: list[Any] = []  # the counts of the cross-entropies among them
        self._own_sites: list[str] = []
        self._stated: list[tuple[torch.Tensor, str]] = []  # the values of `train.Mean`s, and their sites
        self.saw_own_mean = False  # which autograd does not show

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        # What is made under `vmap` must not be kept.
        if (self._idle and func not in _STARTS) or torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs) if kwargs else func(*args)
        result = self._call(func, args, kwargs or {})
        self._idle = not (self._means or self._stated or self._masks.following)
        return result

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if func is torch.Tensor.view_as and len(args) == 2 and args[0] is args[1]:  # see `train.Mean`
            self._stated.append((args[0], call_site()))
            return func(*args)
        alpha = kwargs.get("alpha") if func is torch.Tensor.add else None
        if isinstance(alpha, int) and alpha == 0 and (site := self.site_of(args[0])) is not None:
            return self._stated_term(args[0], args[1], site)
        if len(args) == 2 and isinstance(mean := args[1], Mean):  # compiled code would not try its `__radd__`
            args = args[0], self._stated_term(mean.value, mean.count, self.site_of(mean.value) or call_site())
        if func in DIVISIONS and len(args) == 2 and not kwargs:
            if self._has_mean(args[0]):
                self._divide_again(*args)
            elif (counted := self._masks.divided(*args)) is not None:
                if self._masks.is_undivided(args[0]):
                    self._targets.append(counted[0])
                return self._note_own(func(args[0], _unless_0(*args)), counted, call_site())
        result = self._splitter.call(func, args, kwargs)
        if func is functional.cross_entropy or func is functional.nll_loss:
            if self._note_loss(result, *args, **kwargs):
                return result
        elif func is _FUSED and self._note_fused(result, *args, **kwargs):
            return result
        following = args and not self._has_mean(result)
        if following and (counted := self._masks.follow(func, result, args, kwargs)) is not None:
            self._note_own(result, counted, call_site())
        return result

    def _divide_again(self, dividend: torch.Tensor, divisor: object) -> None:
        """In `total / 2 / rows`, either may be the count. A constant factor changes no weight."""
        for kind in self._splitter.parts_of(dividend) or ():
            if kind != REST and isinstance(divisor, (int, float)) and divisor > 0:
                site, count, counted = self._kinds[kind]
                if isinstance(counted[-1], str):  # which is BY_NUMBER
                    self._kinds[kind] = site, count * divisor, counted

    def _has_mean(self, tensor: object) -> bool:
        return len(self._means) > 0 and self._splitter.parts_of(tensor) is not None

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
    ) -> bool:
        """Takes the losses' own arguments, and returns whether they count targets."""
        if target.is_floating_point():  # probabilities, of which none is ignored
            return False
        if reduction != "mean" or size_average is False or reduce is False:
            self._masks.note_undivided(result)
            return True
        counted = target != ignore_index
        weights = counted if weight is None else weight[(target * counted).long()] * counted
        mask = self._masks.mask_of(target)
        what = target if mask is None else mask, target, weight, ignore_index
        self._targets.append(weights.sum())
        self._note_mean(result, self._targets[-1], what, call_site())
        return True

    def _note_fused(self, result: Any, input: Any, linear_weight: Any, target: Any, **named: Any) -> bool:
        names = [name for name in ("weight", "reduction", "ignore_index") if named.get(name) is not None]
        return self._note_loss(result, input, target, **{name: named[name] for name in names})

    def _stated_term(self, value: torch.Tensor, count: Any, site: str) -> torch.Tensor:
        require_count(count, "a term")
        return self._note_own(value.clone(), (count, [count if torch.is_tensor(count) else value]), site)

    def _note_own(self, mean: torch.Tensor, counted: Counted, site: str) -> torch.Tensor:
        self.saw_own_mean = True
        self._own_sites.append(site)
        self._note_mean(mean, counted[0], counted[1], site)
        return mean

    def _note_mean(self, mean: torch.Tensor, count: Any, counted: Sequence[object], site: str) -> None:
        self._means.append((mean, count))
        kinds = [at for at, kind in enumerate(self._kinds) if _are_same(counted, kind[2])]
        if not kinds:
            self._kinds.append((site, count, counted))
            kinds = self._kinds_at(site)[:_MOST_KINDS][-1:]  # a long loop's will be merged anyway
        self._splitter.note(mean, {kinds[0]: mean})

    def _kinds_at(self, site: str) -> list[int]:
        return [at for at, kind in enumerate(self._kinds) if kind[0] == site]

    def site_of(self, value: object) -> str | None:
        """Where a `train.Mean` was made of it."""
        sites = [site for known, site in self._stated if known is value]
        return sites[-1] if sites else None

    def count(self) -> Any:
        """For a loss whose making was not seen. It is taken to be made of all the cross-entropies."""
        return _total(self._targets)

    def terms(self, loss: torch.Tensor, loops_over_rows: set[str]) -> Terms:
        """They add up to the loss. Empty if its making was not seen.

        One row cannot show that a site is in a loop over the rows, so the set remembers those.
        """
        terms: Terms = {}
        for kind, part in (self._splitter.parts_of(loss) or {}).items():
            name, count = (BY_ROWS, None) if kind == REST else self._named(kind, loops_over_rows)
            terms[name] = Term(terms[name].value + part if name in terms else part, count)
        counted = [name for name in terms if name != BY_ROWS]
        if len(counted) > _MOST_KINDS:
            values, counts = zip(*map(terms.pop, counted), strict=True)
            terms[counted[0]] = Term(_total(values), _total(counts))
        trained = [name for name, term in terms.items() if term.value.requires_grad]
        # Such as the zero that a sum began with.
        for name in [name for name in terms if trained and name not in trained]:
            first = terms[trained[0]]
            terms[trained[0]] = Term(first.value + value_or_0(terms.pop(name)), first.count)
        return terms

    def _named(self, kind: int, loops_over_rows: set[str]) -> tuple[str, Any]:
        site, count, _ = self._kinds[kind]
        kinds, rows = self._kinds_at(site), self._rows
        if len(kinds) > 1 and site != COMPILED:
            of_rows = len(kinds) == rows and site in self._own_sites
            if of_rows or not all(may_span_rows(self._kinds[at][2][0], rows) for at in kinds):
                loops_over_rows.add(site)
        if site in loops_over_rows:
            return BY_ROWS, None
        if len(kinds) > _MOST_KINDS:
            return f"{site} 0", _total([self._kinds[at][1] for at in kinds])
        return f"{site} {kinds.index(kind)}", count


def _unless_0(dividend: torch.Tensor, divisor: Any) -> Any:
    """Where terms share a backward pass, the gradient of 0 / 0 would spoil the others'."""
    if not dividend.requires_grad:
        return divisor
    return divisor.masked_fill(divisor == 0, 1) if isinstance(divisor, torch.Tensor) else divisor or 1


def unless_empty(loss: torch.Tensor, count: Any, rows: int) -> Any:
    """For a loss that may have other terms: without a target, it counts its rows if it has a value."""
    by_rows = (loss.detach().reshape(()).abs() > 0) * rows
    return by_rows if count is None else count + by_rows * (count == 0)


def is_bare(loss: torch.Tensor) -> bool:
    return loss.grad_fn is not None and loss.grad_fn.name() in _NODES


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(_is_same(*pair) for pair in zip(first, second, strict=True))


def _is_same(first: Any, second: Any) -> bool:
    """Tensors are if they are views of the same elements, as `labels.view(-1)` is in each call."""
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return first is second or (isinstance(first, int) and isinstance(second, int) and first == second)
    if first is second or torch.compiler.is_compiling():
        return first is second
    # Empty ones may all be set to nothing.
    return first.device == second.device and first.numel() > 0 and bool(first.is_set_to(second))


def _total(counts: Sequence[Any]) -> Any:
    return sum(counts[1:], counts[0]) if counts else None
