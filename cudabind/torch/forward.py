"""The forward pass: the module, its loss and its metrics, each with what it counts."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from cudabind.torch.loss.counting import Counter, Hidden, count_from_autograd, is_bare, unless_empty
from cudabind.torch.loss.terms import (
    BY_ROWS,
    EvaluatedTerms,
    Term,
    Terms,
    described,
    plain_count,
    require_count,
    value_or_0,
)
from cudabind.torch.metrics import StatefulMetrics, is_stateful
from cudabind.train import Mean, Sum
from cudabind.train.batches import Batch, rows_of

Measure = Callable[[Any, Any], torch.Tensor | Mean | Sum]

_UNSPLIT = "unsplit"  # the name of a loss that has means, but was not seen to be made of them
_USUAL_TARGETS = "labels", "label", "targets", "target", "y"
_WHOLE_BATCHES = "batch", "inputs", "features", "data"  # as the name of a forward's one argument


class Forward:
    def __init__(
        self,
        module: torch.nn.Module,
        loss: Measure | None,
        metrics: Mapping[str, Measure],
        place: torch.device,
        autocast: torch.dtype | None,
        target: str | None,
    ) -> None:
        self.module, self.loss = module, loss
        self.metrics = {name: each for name, each in metrics.items() if not is_stateful(each)}
        self.stateful = StatefulMetrics({name: it for name, it in metrics.items() if is_stateful(it)}, place)
        self._targets = _USUAL_TARGETS if target is None else (target,)
        self._only_argument = _only_argument(module)
        self.modules = {"": module} | ({"loss": loss} if isinstance(loss, torch.nn.Module) else {})
        self._kind, self._autocast = place.type, autocast
        self._compiled = any(_is_compiled(each) for it in self.modules.values() for each in it.modules())
        # For the loss and each metric: the terms that have had a count, and whether ever beside the rest.
        self._beside_rest: dict[str, dict[str, bool]] = {}
        self._loops_over_rows: set[str] = set()
        self._evaluating = self._bare = False
        self._hidden = True  # whether autograd may not show the loss's count
        self._has_had_terms = False  # or means of the user's own, which only a Counter shows

    def _autocasting(self) -> Any:
        # Under a caller's own autocast, the cache of cast weights would outlive the step.
        wanted = self._autocast is not None
        if not (wanted or torch.is_autocast_enabled(self._kind)):
            return nullcontext()
        return torch.autocast(self._kind, self._autocast, enabled=wanted, cache_enabled=False)

    def _split(self, batch: Batch, for_loss: bool) -> tuple[Any, Any]:
        """The module's inputs, as a tuple or a mapping, and the target. Without a loss it gets them all."""
        if not isinstance(batch, Mapping):
            if for_loss and len(batch) < 2:
                raise ValueError(
                    "a batch of one field has no target: let the module return its loss, with loss=None"
                )
            return batch[:-1] if for_loss else batch, batch[-1]
        names = [name for name in self._targets if name in batch]
        if not names and (for_loss or self._targets != _USUAL_TARGETS):
            raise ValueError(
                f"the batch has {list(batch)}, and none of {list(self._targets)}: name its target with "
                "TorchModel(..., target=), or let the module return its loss, with loss=None"
            )
        if not for_loss:
            return batch, batch[names[0]] if names else batch
        return {name: each for name, each in batch.items() if name != names[0]}, batch[names[0]]

    def _call(self, inputs: Any) -> Any:
        if not isinstance(inputs, Mapping):
            if len(inputs) != 1 or not isinstance(inputs[0], Mapping):
                return self.module(*inputs)
            inputs = inputs[0]
        if self._only_argument is None or self._only_argument in inputs:
            return self.module(**inputs)
        # As `forward(self, x)` wants its one input under any name, and `forward(self, batch)` all of them.
        if self._only_argument in _WHOLE_BATCHES:
            return self.module(inputs)
        arrays = [each for each in inputs.values() if torch.is_tensor(each)]
        return self.module(arrays[0] if len(arrays) == 1 else inputs)

    def _loss(self, batch: Batch, counter: Counter | None) -> tuple[Any, Any, Mean]:
        inputs, target = self._split(batch, self.loss is not None)
        if self.loss is None:
            with counter or nullcontext():
                output = self._call(inputs)
            if isinstance(output, Mapping) and "loss" not in output:
                raise ValueError(f'the module returned {list(output)} and no "loss": has the batch labels?')
            loss = output["loss"] if isinstance(output, Mapping) else output
            return output, target, _mean(loss, "the loss")
        output = self._call(inputs)
        with counter or nullcontext():
            loss = self.loss(output, target)
        return output, target, _mean(loss, "the loss")

    def train(self, batch: Batch, splitting: bool) -> Terms:
        """The loss's terms that count different things. Unless `splitting`, they are given as one."""
        rows = rows_of(batch)
        counter = Counter(rows) if splitting or self._hidden or self._has_had_terms else None
        with self._autocasting():
            loss = self._loss(batch, counter)[2]
        # A compiled module would be compiled again, if it ran now with a Counter and now without.
        self._hidden = self._compiled and (self.loss is None or _is_compiled(self.loss))
        bare = is_bare(loss.value)
        self._hidden, self._bare = (
            self._hidden or (self._bare and not bare),
            bare,
        )  # it may have gained a term
        terms = self._terms(loss, counter) or self._unsplit(loss.value, counter, rows)
        terms = self._with_rows("loss", terms, rows)
        if loss.count is None and counter:
            self._has_had_terms |= len(terms) > 1 or counter.saw_own_mean
        if splitting or len(terms) == 1:
            return terms
        values, counts = zip(*((value_or_0(it), it.count) for it in terms.values()), strict=True)
        return {_UNSPLIT: Term(sum(values[1:], values[0]), sum(counts))}

    def _terms(self, mean: Mean, counter: Counter | None) -> Terms:
        if mean.count is not None:
            return {f"{counter and counter.site_of(mean.value)} 0": Term(mean.value, mean.count)}
        return counter.terms(mean.value, self._loops_over_rows) if counter else {}

    def _unsplit(self, loss: torch.Tensor, counter: Counter | None, rows: int) -> Terms:
        try:
            count = count_from_autograd(loss) if torch.is_grad_enabled() else counter and counter.count()
        except Hidden:
            count, self._hidden = counter and counter.count(), True
        if count is None:
            return {BY_ROWS: Term(loss, None)}
        return {_UNSPLIT: Term(loss, count if is_bare(loss) else unless_empty(loss, count, rows))}

    def _with_rows(self, name: str, terms: Terms, rows: int) -> Terms:
        """A pass without targets may leave a term out, and have a 0 in its place. That counts nothing."""
        beside_rest = self._beside_rest.setdefault(name, {})
        for each in terms.keys() - {BY_ROWS}:
            beside_rest[each] = beside_rest.get(each, False) or BY_ROWS in terms
        if BY_ROWS in terms:
            value = terms[BY_ROWS].value
            terms[BY_ROWS] = Term(
                value, rows if all(beside_rest.values()) else unless_empty(value, None, rows)
            )
        return {each: Term(term.value, plain_count(term)) for each, term in terms.items()}

    def evaluate(
        self, batch: Batch, tallies: EvaluatedTerms | None, capturing: bool = False
    ) -> dict[str, Mean | Sum]:
        """Gives each mean's first term, and adds the others to `tallies`. Without, nothing is counted."""
        counters = {name: Counter(rows_of(batch)) if tallies else None for name in ("loss", *self.metrics)}
        results: dict[str, Mean | Sum] = {}
        with self._autocasting():
            output, target, results["loss"] = self._loss(batch, counters["loss"])
        if self._autocast is not None and torch.is_tensor(output) and output.dtype == self._autocast:
            output = output.float()  # under autocast, a metric's counts would be rounded
        for name, metric in self.metrics.items():
            with counters[name] or nullcontext():
                given = metric(output, target)
            results[name] = _metric(given, name)
        self.stateful.update(output, target)
        for name, counter in counters.items():
            if tallies and isinstance(mean := results[name], Mean):
                rows = rows_of(batch)
                terms = self._terms(mean, counter) or self._unsplit(mean.value, counter, rows)
                terms = self._with_rows(f"evaluated {name}", terms, rows)
                if mean.value.numel() == 1:
                    results[name] = Mean(*tallies.add(name, terms, capturing) or (mean.value, 0))
                else:
                    results[name] = Mean(*terms.popitem()[1])
        return results

    def users_training(self, batch: Batch) -> object:
        """All of the user's Python that `train` runs, for tracing."""
        with self._autocasting():
            loss = self._loss(batch, None)[2]
        return loss.value, loss.count

    def users_evaluation(self, batch: Batch) -> object:
        return [(it.value, getattr(it, "count", 1)) for it in self.evaluate(batch, None).values()]

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        if self._evaluating:
            yield
            return
        modes = [(each, each.training) for module in self.modules.values() for each in module.modules()]
        try:
            self._evaluating = True
            for module in self.modules.values():
                module.eval()
            yield
        finally:
            self._evaluating = False
            for module, training in modes:  # parents first, and through `train`, which may do more
                if module.training != training:
                    module.train(training)


def _is_compiled(module: object) -> bool:
    return any(getattr(module, it, None) is not None for it in ("_orig_mod", "_compiled_call_impl"))


def _only_argument(module: torch.nn.Module) -> str | None:
    with suppress(ValueError):  # a scripted module has no signature, and a function may have another count
        [only] = inspect.signature(getattr(module, "_orig_mod", module).forward).parameters.values()
        return None if only.kind is only.VAR_KEYWORD else only.name
    return None


def _metric(given: object, name: str) -> Mean | Sum:
    if not isinstance(given, Sum):
        return _mean(given, name, any_shape=isinstance(given, Mean))
    if not isinstance(given.value, torch.Tensor):
        raise TypeError(f"{name} must be a Sum of a tensor, but that is {described(given.value)}")
    return given


def _mean(given: object, what: str, any_shape: bool = False) -> Mean:
    value, count = (given.value, given.count) if isinstance(given, Mean) else (given, None)
    if not isinstance(value, torch.Tensor) or not (any_shape or value.numel() == 1):
        raise TypeError(
            f"{what} must be the batch's mean, as a one-element tensor, but is {described(value)}"
            + (
                ""
                if what == "the loss"
                else ". Leave `.item()` out; for an array, see train.Sum and train.Mean."
            )
        )
    if count is not None:
        require_count(count, what)
    return Mean(value, count)
