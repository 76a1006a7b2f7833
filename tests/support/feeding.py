"""Sources whose batches say which they are, and ways to look at what a prefetcher delivered."""

import threading

import numpy as np

from cudabind import train


class Counting:
    """Batch i is filled with i. `before` runs ahead of each read."""

    fields = (train.Field((256,), np.dtype("int32")),)

    def __init__(self, before=lambda index: None):
        self.before = before

    def read(self, index, out):
        self.before(index)
        out[0][:] = index
        return 256


def downloaded(stream, batches):
    return [tuple(map(stream.download, batch)) for batch in batches]


def assert_same_batches(batches, expected):
    for batch, arrays in zip(batches, expected, strict=True):
        for got, array in zip(batch, arrays, strict=True):
            np.testing.assert_array_equal(got, array, strict=True)


def as_indexed(arrays, batch_size, **order):
    """The batches that a source over these arrays must give, by NumPy's indexing."""
    numbers = train.ArraySource(np.arange(len(arrays[0])), batch_size, **order)
    return [tuple(it[rows].astype(it.dtype.newbyteorder("=")) for it in arrays) for (rows,) in numbers]


def our_threads():
    return [it for it in threading.enumerate() if it.name in ("cudabind prefetch", "cudabind loader")]
