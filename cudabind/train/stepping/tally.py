"""Means over batches, weighted by their rows and kept on the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Kernel, Stream


@np.errstate(all="ignore")
def _add_mean(tally: NDArray[Any], mean: NDArray[Any], mean_bytes: int, rows: float) -> None:
    tally[:2] += mean.item() * rows, rows


ADD_MEAN = Kernel(
    """
    __global__ void add_mean(double* tally, const void* mean, int mean_bytes, double rows) {
        tally[0] += rows * (mean_bytes == 4 ? *(float*)mean : *(double*)mean);
        tally[1] += rows;
    }
    """,
    twin=_add_mean,
)


def add_mean(stream: Stream, tally: Buffer, mean: Buffer, rows: int) -> None:
    """A tally starts with two float64s: the sum over rows, and the rows."""
    stream.launch(ADD_MEAN, 1, 1, tally, mean, mean.nbytes, rows)
