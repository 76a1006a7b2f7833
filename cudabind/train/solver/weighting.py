"""Weights a step's passes, and its ranks, by counts that only the device knows."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Event, Kernel, Stream
from cudabind.train.distributed.exchanges.replica import ExchangeRunner, Marks, Readiness
from cudabind.train.distributed.peers import Peers
from cudabind.train.model import Model, framework_of
from cudabind.train.optim.parameters import UNTOUCHED, Parameters, for_each_real
from cudabind.train.optim.pooling import COUNTS, MOST_TERMS, POOL, TOLD
from cudabind.train.optim.tally import READ_SCALAR, typed
from cudabind.train.optim.update import Update

_THREADS, _MOST_BLOCKS = 256, 2048
_AHEAD = -1  # a priority, so that a group does not queue behind the backward pass

_FIRST = COUNTS * MOST_TERMS  # where a table has the count of the term that is in the flat buffer

# `counts` are those of the latest pass, and of what has been put aside. The step's last writes the rest.
_ADD_COUNT = f"""
__global__ void add_count(double* counts, const void* count, int type, const double* terms, double* told,
                          int rank) {{
    counts[0] = count ? scalar(count, type) : 0;
    double total = counts[0] + counts[1];
    counts[1] = told ? 0 : total;
    if (!told) return;
    double* table = told + 1 + rank * {TOLD};
    for (int k = 0; k < {TOLD}; k++) table[k] = terms ? terms[k] : 0;
    table[{_FIRST}] = total;
    for (int k = {_FIRST} + 1; k < {TOLD}; k++) total += table[k];
    told[0] = total;
}}
"""

# A pass that counts nothing is left out and not multiplied, since its gradient may be NaN.
_WEIGH = """
constexpr int LANES = 16 / sizeof(REAL);
struct alignas(16) Vector { REAL lane[LANES]; };

__global__ void weigh(REAL* grads, REAL* sums, size_t vectors, const double* counts, const double* own,
                      const double* everyones, int passes) {
    REAL count = counts[0], factor = passes && own[1] ? passes / own[0] * (everyones[0] / everyones[1]) : 0;
    if (!sums && count && everyones[0] == everyones[1]) return;
    Vector untouched;
    for (int k = 0; k < LANES; k++) untouched.lane[k] = -0.0;
    size_t stride = gridDim.x * (size_t)blockDim.x;
    for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < vectors; i += stride) {
        Vector g = ((Vector*)grads)[i], sum = sums ? ((Vector*)sums)[i] : untouched;
        for (int k = 0; k < LANES; k++) {
            if (count) sum.lane[k] += count * g.lane[k];
            if (passes) sum.lane[k] *= factor;
        }
        ((Vector*)grads)[i] = passes ? sum : untouched;
        if (sums) ((Vector*)sums)[i] = passes ? untouched : sum;
    }
}
"""


def _add_count(counts: NDArray[Any], count: Any, type: int, terms: Any, told: Any, rank: int) -> None:
    latest = 0 if count is None else count.item()
    total = latest + counts[1]
    counts[:] = latest, total if told is None else 0
    if told is not None:
        table = told[1 + rank * TOLD :][:TOLD]
        table[:] = 0 if terms is None else terms.ravel()[:TOLD]
        table[_FIRST] = total
        told[0] = sum(table[_FIRST:].tolist())


@np.errstate(all="ignore")
def _weigh(grads: Any, sums: Any, vectors: int, counts: Any, own: Any, everyones: Any, passes: int) -> None:
    count = float(counts[0])
    if sums is None:
        if count and everyones[0] == everyones[1]:
            return
        sums = np.full_like(grads, UNTOUCHED)
    if count:
        sums += count * grads
    grads[...] = UNTOUCHED
    if passes:
        factor = float(passes / own[0] * (everyones[0] / everyones[1])) if own[1] else 0
        grads[...], sums[...] = sums * factor, UNTOUCHED


ADD_COUNT = Kernel(READ_SCALAR + _ADD_COUNT, twin=_add_count)
WEIGH = for_each_real(_WEIGH, _weigh)


class Weighting:
    """A pass adds its mean gradient before its count is known, so earlier passes wait in a second buffer.

    It leaves `iter_size` times the mean over all that the step's passes count, as weighting by rows does.
    Ranks have one share each. So where a loss has several terms, each is divided by all ranks' count of it,
    and by this rank's share of the sum of the counts.
    """

    def __init__(
        self, count: Buffer, model: Model, update: Update, peers: Peers, runner: ExchangeRunner | None
    ) -> None:
        stream, parameters, iter_size = update.stream, model.parameters, update.iter_size
        device = stream.device
        self._count, self._grads, self._stream, self._iter_size = count, parameters.grads, stream, iter_size
        self._control = None if runner is None else runner.control
        self._counts = device.empty(2, "float64", stream)
        self._ranks, self._rank = peers.size, peers.rank
        self._told = device.zeros(1 + TOLD, "float64", stream) if runner is None else runner.control.counts
        self._heard = self._told if runner is None else runner.control.all_counts
        self._own, self._everyones = (device.zeros(1 + MOST_TERMS, "float64", stream) for _ in range(2))
        self.splitting = framework_of(model if iter_size > 1 or self._ranks > 1 else None)
        self._sums = device.empty(self._grads.shape, parameters.dtype, stream) if iter_size > 1 else None
        self._kernel = WEIGH[parameters.dtype.name]
        for kernel in (ADD_COUNT, POOL, self._kernel):
            kernel.load(device)
        self._spans = _spans_by_group(parameters, runner.readiness.group_of if runner else {})
        self._weighed: dict[int, Event] = {it: device.event() for it in sorted(self._spans) if it >= 0}
        self._side = device.stream(_AHEAD, name="weighting") if self._weighed else stream
        self.discard()

    def discard(self) -> None:
        self._stream.fill(self._counts, 0)
        if self._sums is not None:
            self._stream.fill(self._sums, UNTOUCHED)
        self.splitting._discard_terms()

    def put_aside(self) -> None:
        """After a pass that is not the step's last."""
        self._stream.launch(ADD_COUNT, 1, 1, self._counts, *typed(self._count), None, None, 0)
        self._weigh(self._stream, slice(None), 0)

    def finish(self, had_last_pass: bool, readiness: Readiness, loss_tally: Buffer) -> None:
        """Groups of gradients are weighted as they come, and their marks are moved behind that."""
        model = self.splitting
        if model._has_terms:  # which are added last
            readiness.marks = {}
        stream, side, control, marks = self._stream, self._side, self._control, readiness.marks
        if side is not stream:
            side.wait(marks.get(min(self._weighed), stream))
        count = typed(self._count if had_last_pass else None)
        side.launch(ADD_COUNT, 1, 1, self._counts, *count, model._term_table, self._told, self._rank)
        if control is not None:
            control.share_by_counts(side)
        side.launch(POOL, 1, 1, self._told, self._heard, self._ranks, self._rank, self._own, self._everyones)
        if side is not stream:
            readiness.marks = self._weigh_groups(marks)
        for span in self._spans.get(-1, ()):
            self._weigh(stream, span, self._iter_size)
        model._merge_terms(self._own, self._everyones, loss_tally, self._iter_size)

    def _weigh_groups(self, marks: Marks) -> Marks:
        stream, side = self._stream, self._side
        for group, weighed in self._weighed.items():
            side.wait(marks.get(group, stream))
            for span in self._spans[group]:
                self._weigh(side, span, self._iter_size)
            side.record(weighed)
        stream.wait(weighed)
        return {group: event for group, event in self._weighed.items() if group in marks}

    def _weigh(self, stream: Stream, span: slice, passes: int) -> None:
        grads, sums = self._grads[span], None if self._sums is None else self._sums[span]
        vectors = grads.nbytes // 16
        has_work = sums is not None or self.splitting._has_terms
        blocks = min(-(-vectors // _THREADS), _MOST_BLOCKS if has_work else 32)
        counts = self._counts, self._own, self._everyones
        stream.launch(self._kernel, blocks, _THREADS, grads, sums, vectors, *counts, passes)

    def close(self) -> None:
        for event in self._weighed.values():
            event.close()
        if self._side is not self._stream:
            self._side.close()


def _spans_by_group(parameters: Parameters, group_of: Mapping[str, int]) -> dict[int, list[slice]]:
    """Runs of neighbours in the flat buffers, with their padding. Those of no group are under -1."""
    runs = itertools.groupby(parameters.shapes, lambda name: group_of.get(name, -1))
    starts = [(group, parameters.span(next(names)).start) for group, names in runs]
    spans: dict[int, list[slice]] = {}
    for (group, start), (_, end) in itertools.pairwise([*starts, (-1, parameters.grads.size)]):
        spans.setdefault(group, []).append(slice(start, end))
    return spans
