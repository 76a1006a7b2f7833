"""Adds up the terms of a loss that count different things, each by its own count, on the device."""

import hashlib
from collections.abc import Collection
from numbers import Real
from typing import Any, NamedTuple

import torch

from cudabind.core import Buffer, Stream
from cudabind.errors import CaptureError
from cudabind.train import Parameters
from cudabind.train.optim.parameters import UNTOUCHED
from cudabind.train.optim.pooling import COMPANIONS, COUNTS, MOST_TERMS, SIGNATURES, SUMS

BY_ROWS = "rows"  # the name of the term that is no known mean
_TABLE = SUMS + 1, MOST_TERMS


class Term(NamedTuple):
    value: torch.Tensor
    count: Any


Terms = dict[str, Term]  # by a name that is the same in every pass and rank


def as_tensor(buffer: Buffer) -> torch.Tensor:
    """It is ready in the stream's order already, so the export need not wait for other streams."""
    return torch.from_dlpack(buffer if buffer.pinned else buffer.__dlpack__(stream=-1))


def described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"of shape {tuple(value.shape)}"
    return str(value) if isinstance(value, Real) else f"a {type(value).__name__}"


def require_count(count: object, what: str) -> None:
    if isinstance(count, torch.Tensor):
        sound = count.numel() == 1
    else:
        sound = isinstance(count, Real) and float(count) >= 0
    if not sound:
        raise TypeError(
            f"the count of {what} must be a one-element tensor or a number from 0 up, "
            f"but is {described(count)}"
        )


def plain_count(term: Term) -> Any:
    """A scalar beside the value, or a number: a kernel takes that as it is, and a graph cannot copy one."""
    if not isinstance(count := term.count, torch.Tensor):
        return count
    return count.item() if count.is_cpu and not term.value.is_cpu else count.detach().reshape(())


def value_or_0(term: Term) -> torch.Tensor:
    """The mean of nothing may be NaN."""
    if isinstance(count := plain_count(term), torch.Tensor):
        return term.value.masked_fill(count == 0, 0)
    return (
        term.value if count != 0 else term.value.masked_fill(torch.ones_like(term.value, dtype=torch.bool), 0)
    )


class Table:
    """Gives each term a column for good, so that graphs stay right. The solver tallies the first."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.columns: dict[str, int] = {}
        self._companions = [0] * MOST_TERMS

    def place(self, terms: Terms, capturing: bool) -> dict[int, Term]:
        """Once the table is full, a new term borrows a column that this pass leaves free."""
        known = {self.columns[name] for name in terms if name in self.columns}
        unused = range(len(self.columns), MOST_TERMS)
        free = iter([*unused, *(at for at in reversed(range(len(self.columns))) if at not in known)])
        columns = {name: self.columns[name] if name in self.columns else next(free) for name in terms}
        bits = sum(1 << at for at in columns.values())
        for name, at in columns.items():
            if (companions := self._companions[at] | bits) == self._companions[at]:
                continue
            if capturing:  # its buffer would be the graph's, and a replay would undo later entries
                raise CaptureError("the loss has other terms than in the passes before")
            if at in unused:
                digest = hashlib.blake2b(name.encode(), digest_size=6).digest()  # which a float64 can hold
                self.tensor[SIGNATURES, at].fill_(1 + int.from_bytes(digest))
                self.columns[name] = at
            self.tensor[COMPANIONS, at].fill_(companions)
            self._companions[at] = companions
        return {at: terms[name] for name, at in columns.items()}

    def add(self, column: int, term: Term) -> torch.Tensor:
        """Returns the count."""
        count = term.count if torch.is_tensor(term.count) else self.tensor.new_full((), term.count)
        weighted = term.value.detach().reshape(()).double() * count
        self.tensor[SUMS, column].add_(weighted.masked_fill_(count == 0, 0))
        self.tensor[COUNTS, column].add_(count)
        return count

    def reset(self) -> None:
        self.tensor[COUNTS:].zero_()


class StepTerms:
    """The terms after the first, until the step's counts are known. Each has a gradient of its own."""

    def __init__(self, parameters: Parameters, stream: Stream) -> None:
        self.tallies = stream.device.zeros(_TABLE, "float64", stream)
        self._table, self._grads = Table(as_tensor(self.tallies)), as_tensor(parameters.grads)
        self._gradients: list[torch.Tensor] = []

    @property
    def seen(self) -> bool:
        return bool(self._gradients)

    def place(self, terms: Terms, capturing: bool) -> dict[int, Term]:
        placed = self._table.place(terms, capturing)
        while len(self._gradients) < max(placed):
            self._gradients.append(torch.full_like(self._grads, UNTOUCHED))
        return placed

    def put_aside(self, column: int, term: Term) -> None:
        """Take the term's gradient out of the flat buffer."""
        count = self._table.add(column, term).to(self._grads.dtype)
        self._gradients[column - 1].addcmul_(self._grads.masked_fill_(count == 0, UNTOUCHED), count)
        self._grads.fill_(UNTOUCHED)

    def merge(self, own: Buffer, everyones: Buffer, loss_tally: Buffer, passes: int) -> None:
        """As `FrameworkModel._merge_terms`."""
        if not self.seen:
            return
        ours, totals, tally = as_tensor(own), as_tensor(everyones), as_tensor(loss_tally)
        counted, divisors = ours[0], ours[1:]
        factors = (passes * totals[0] / (counted * totals[2:])).nan_to_num(0, 0).to(self._grads.dtype)
        for gradient, factor in zip(self._gradients, factors, strict=False):
            self._grads.addcmul_(gradient, factor)
        sums = torch.cat([tally[:1], self._table.tensor[SUMS, 1:]])
        tally[0], tally[1] = torch.where(divisors != 0, sums / divisors, 0).sum() * counted, counted
        self.discard()

    def discard(self) -> None:
        self._table.reset()
        for gradient in self._gradients:
            gradient.fill_(UNTOUCHED)


class EvaluatedTerms:
    """For each metric, the weighted sums and the counts of its terms over an evaluation."""

    def __init__(self, names: Collection[str], place: torch.device) -> None:
        self._tables = {name: Table(torch.zeros(_TABLE, dtype=torch.float64, device=place)) for name in names}

    def reset(self) -> None:
        for table in self._tables.values():
            if len(table.columns) > 1:
                table.reset()

    def add(self, name: str, terms: Terms, capturing: bool) -> Term | None:
        """Returns the one that is the solver's to tally, if this pass has it."""
        table = self._tables[name]
        placed = table.place(terms, capturing)
        for column, term in placed.items():
            if column:
                table.add(column, term)
        return placed.get(0)

    def read(self) -> dict[str, list[list[float]]]:
        return {name: table.tensor.tolist() for name, table in self._tables.items()}
