"""Matches the terms of a loss across passes and ranks, and finds what each is divided by.

A term is divided by its own count, and by those of the terms that no pass has had beside it: they are its
alternatives, as in `a if task else b`. Alternatives that come together stand in for it once, by their mean.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Kernel

MOST_TERMS = 9  # of a loss, that have counts of their own
# A rank's table has a column for each term. Companions are a bit for each column that it has come with.
SIGNATURES, COMPANIONS, COUNTS, SUMS = range(4)
TOLD = SUMS * MOST_TERMS  # how much of it other ranks need
_MOST_SIGNATURES = 32  # of all ranks. Any more are taken for the last.

# `told` and `heard` are a sum of counts, and then every rank's table. The results are that sum, and then the
# divisor of each of this rank's terms.
_POOL = f"""
constexpr int TERMS = {MOST_TERMS}, MOST = {_MOST_SIGNATURES};

__global__ void pool(const double* told, const double* heard, int ranks, int rank, double* own,
                     double* everyones) {{
    double signatures[MOST], ours[MOST], all[MOST];
    unsigned beside[MOST];
    int known = 0, mine[TERMS], my_terms = 0;
    for (int r = 0; r < ranks; r++) {{
        const double* table = heard + 1 + r * {TOLD};
        int at[TERMS], terms = 0;
        for (; terms < TERMS && (!terms || table[terms]); terms++) {{
            int k = 0;
            while (k < known && k < MOST - 1 && signatures[k] != table[terms]) k++;
            if (k == known) signatures[k] = table[terms], ours[k] = all[k] = 0, beside[k] = 0, known++;
            double count = table[{COUNTS} * TERMS + terms];
            at[terms] = k, all[k] += count;
            if (r == rank) mine[my_terms++] = k, ours[k] += count;
        }}
        for (int i = 0; i < terms; i++)
            for (int j = 0; j < terms; j++)
                if (((int)table[{COMPANIONS} * TERMS + i] >> j & 1) && at[i] != at[j])
                    beside[at[i]] |= 1u << at[j];
    }}
    own[0] = told[0], everyones[0] = heard[0];
    for (int i = 0; i < TERMS; i++) {{
        double of_ours = 0, of_all = 0;
        for (int k = 0; i < my_terms && k < known; k++) {{
            if (beside[mine[i]] >> k & 1) continue;
            int together = 1 + __popc(beside[k] & ~beside[mine[i]]);
            of_ours += ours[k] / together, of_all += all[k] / together;
        }}
        own[1 + i] = of_ours, everyones[1 + i] = of_all;
    }}
}}
"""


def divisors(tables: NDArray[Any], only: int | None = None) -> NDArray[Any]:
    """For each rank's table and each term in it. With `only`, just that rank's counts are added up."""
    known: dict[float, int] = {}
    counts, beside, places = [0.0] * _MOST_SIGNATURES, [0] * _MOST_SIGNATURES, []
    for rank, table in enumerate(tables.tolist()):
        signatures = [each for i, each in enumerate(table[SIGNATURES]) if each or not i]
        at = [known.setdefault(it, min(len(known), _MOST_SIGNATURES - 1)) for it in signatures]
        places.append(at)
        for k, companions, count in zip(at, table[COMPANIONS], table[COUNTS], strict=False):
            counts[k] += count if only in (None, rank) else 0
            for j, other in enumerate(at):
                beside[k] |= (int(companions) >> j & (other != k)) << other
    found = np.zeros((len(tables), MOST_TERMS))
    for rank, at in enumerate(places):
        for i, term in enumerate(at):
            found[rank, i] = sum(
                count / (1 + (beside[k] & ~beside[term]).bit_count())
                for k, count in enumerate(counts[: len(known)])
                if not beside[term] >> k & 1
            )
    return found


def _pool(told: Any, heard: Any, ranks: int, rank: int, own: Any, everyones: Any) -> None:
    tables = heard[1:].reshape(ranks, -1, MOST_TERMS)
    own[0], own[1:] = told[0], divisors(tables, rank)[rank]
    everyones[0], everyones[1:] = heard[0], divisors(tables)[rank]


POOL = Kernel(_POOL, twin=_pool)
