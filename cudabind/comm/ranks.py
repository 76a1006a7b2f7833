"""Checks ranks, and names them in messages that stay short however many there are."""

import operator
from collections.abc import Iterable, Mapping
from itertools import groupby

_MOST_NAMED = 12


def as_rank(rank: int, size: int, role: str = "rank") -> int:
    if isinstance(rank, str) or isinstance(size, str):  # as from the environment
        raise TypeError(f"{role} and size must be integers, not {rank!r} and {size!r}")
    if not 0 <= (rank := operator.index(rank)) < operator.index(size):
        raise ValueError(f"{role} {rank} is outside a communicator of size {size}")
    return rank


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 2", or "ranks 1, 4-7"."""
    ranks, names = sorted(ranks), []
    for _, pairs in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        names += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else list(map(str, run))
    more = f" and more, {len(ranks)} in all" * (len(names) > _MOST_NAMED)
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(names[:_MOST_NAMED])}{more}"


def describe_ranks(said: Mapping[int, str]) -> str:
    """A sentence for each thing that is said of some ranks. The rarest come first, as the likeliest cause."""
    groups: dict[str, list[int]] = {}
    for rank, text in sorted(said.items()):
        groups.setdefault(text, []).append(rank)
    rarest = sorted(groups.items(), key=lambda group: len(group[1]))[:_MOST_NAMED]
    return " ".join(f"{name_ranks(ranks).capitalize()}: {text}." for text, ranks in rarest)
