"""One rank's call, as the transports get it: checked, and holding its operands."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from cudabind._engine import Buffer, Collective, byte_view
from cudabind.comm.ranks import describe_ranks

if TYPE_CHECKING:
    from cudabind.comm.transport import Transport


class Call(Collective):
    __slots__ = ()

    transport: Transport

    @property
    def route(self) -> tuple[int, int] | None:
        """The sender and the receiver, or None for a collective. Each route numbers its own calls."""
        if self.peer is None:
            return None
        rank = self.transport.rank
        return (rank, self.peer) if self.name == "send" else (self.peer, rank)

    @property
    def topic(self) -> str:
        """The same on all ranks whose calls go together."""
        return f"call {self.number} of {self.route}"

    def signature(self) -> dict[str, str]:
        """What the ranks must agree on."""
        name = self.name if self.peer is None else "transfer"
        op = self.op if self.scale is None and self.factor is None else "scaled sum"
        fields = {"operation": name, "count": self.count, "dtype": self.dtype, "op": op, "root": self.root}
        return {field: str(value) for field, value in fields.items()}


def difference(call: Call, signatures: Mapping[int, Mapping[str, str]]) -> str | None:
    """Says how the ranks' signatures of this call differ, if they do."""
    differing = [
        field for field in call.signature() if len({each[field] for each in signatures.values()}) > 1
    ]
    if not differing:
        return None
    shown = differing[:1] if differing[0] == "operation" else differing
    said = {rank: ", ".join(f"{field} {each[field]}" for field in shown) for rank, each in signatures.items()}
    return f"the ranks disagree on {call.label}, so it was not run. {describe_ranks(said)}"


def refuse(differences: Iterable[str | None]) -> None:
    if found := [each for each in differences if each]:
        raise ValueError("\n".join(found))


def part(whole: Buffer, rank: int, size: int) -> Buffer:
    """One rank's share of a buffer, as bytes."""
    nbytes = whole.nbytes // size
    return byte_view(whole, rank * nbytes, nbytes)
