"""The forward pass: the module, its loss and its metrics, each with what it counts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Real
from typing import Any

import torch

from cudabind.torch.counting import Counter, Hidden, count_from_autograd, is_bare, unless_empty
from cudabind.train import Mean

Measure = Callable[[Any, torch.Tensor], torch.Tensor | Mean]


class Forward:
    def __init__(
        self,
        module: torch.nn.Module,
        loss: Measure | None,
        metrics: Mapping[str, Measure],
        place: torch.device,
        autocast: torch.dtype | None,
    ) -> None:
        self.module, self.loss, self.metrics = module, loss, metrics
        self.modules = {"": module} | ({"loss": loss} if isinstance(loss, torch.nn.Module) else {})
        self._kind, self._autocast = place.type, autocast
        # A compiled module would be compiled again, if it ran now with a Counter and now without.
        self._compiled = any(_is_compiled(each) for it in self.modules.values() for each in it.modules())
        self._counts_targets: set[str] = set()  # the loss and the metrics that have been seen to
        self._evaluating = False
        self._hidden = True  # whether autograd may not show the loss's count

    def _autocasting(self) -> Any:
        # Under a caller's own autocast, the cache of cast weights would outlive the step.
        wanted = self._autocast is not None
        if not (wanted or torch.is_autocast_enabled(self._kind)):
            return nullcontext()
        return torch.autocast(self._kind, self._autocast, enabled=wanted, cache_enabled=False)

    def _loss(self, fields: list[torch.Tensor], counter: Counter | None) -> tuple[Any, Mean]:
        if self.loss is None:
            with counter or nullcontext():
                output = self.module(*fields)
            return output, _mean(output["loss"] if isinstance(output, Mapping) else output, "the loss")
        if len(fields) < 2:
            raise ValueError(
                "a batch of one field has no target: let the module return its loss, with loss=None"
            )
        output = self.module(*fields[:-1])
        with counter or nullcontext():
            return output, _mean(self.loss(output, fields[-1]), "the loss")

    def train(self, fields: list[torch.Tensor]) -> Mean:
        counter, rows = Counter() if self._hidden else None, len(fields[0])
        with self._autocasting():
            loss = self._loss(fields, counter)[1]
        if loss.count is not None:
            self._hidden = self._compiled
            return loss
        try:
            if (count := count_from_autograd(loss.value)) is None and counter and counter.saw_own_mean:
                raise Hidden
            self._hidden = self._compiled and (self.loss is None or _is_compiled(self.loss))
        except Hidden:
            count, self._hidden = counter.count(loss.value) if counter else None, True
        if count is not None and is_bare(loss.value):
            self._counts_targets.add("loss")
            return Mean(loss.value, count)
        return self._counted("loss", loss.value, count, rows)

    def _counted(self, name: str, value: torch.Tensor, count: torch.Tensor | None, rows: int) -> Mean:
        """A pass without targets may also leave the call out, and return 0."""
        if count is not None:
            self._counts_targets.add(name)
        return Mean(value, unless_empty(value, count, rows) if name in self._counts_targets else rows)

    def evaluate(self, fields: list[torch.Tensor], counting: bool = True) -> dict[str, Mean]:
        counters = {name: Counter() if counting else None for name in ("loss", *self.metrics)}
        means, rows = {}, len(fields[0])
        with self._autocasting():
            output, means["loss"] = self._loss(fields, counters["loss"])
            for name, metric in self.metrics.items():
                with counters[name] or nullcontext():
                    means[name] = _mean(metric(output, fields[-1]), name)
        for name, counter in counters.items():
            if counter and (mean := means[name]).count is None:
                means[name] = self._counted(name, mean.value, counter.count(mean.value), rows)
        return means

    def users_training(self, fields: list[torch.Tensor]) -> object:
        """All of the user's Python that `train` runs, for tracing."""
        with self._autocasting():
            loss = self._loss(fields, None)[1]
        return loss.value, loss.count

    def users_evaluation(self, fields: list[torch.Tensor]) -> object:
        return [(each.value, each.count) for each in self.evaluate(fields, counting=False).values()]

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


def _mean(given: object, what: str) -> Mean:
    value, count = (given.value, given.count) if isinstance(given, Mean) else (given, None)
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        raise TypeError(
            f"{what} must be the batch's mean, as a one-element tensor, but is {_described(value)}"
        )
    if isinstance(count, torch.Tensor):
        sound = count.numel() == 1
    else:
        sound = count is None or (isinstance(count, Real) and float(count) >= 0)
    if not sound:
        raise TypeError(
            f"the count of {what} must be a one-element tensor or a number from 0 up, "
            f"but is {_described(count)}"
        )
    return Mean(value, count)


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"of shape {tuple(value.shape)}"
    return str(value) if isinstance(value, Real) else f"a {type(value).__name__}"
