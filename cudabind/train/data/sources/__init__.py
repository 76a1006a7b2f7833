"""Where batches come from. Nothing here knows a device."""

from cudabind.train.data.sources.arrays import ArraySource
from cudabind.train.data.sources.datasets import DatasetSource, sample_random
from cudabind.train.data.sources.hdf5 import HDF5Source
from cudabind.train.data.sources.iterables import IterableSource
from cudabind.train.data.sources.npy import NpySource
from cudabind.train.data.sources.protocol import Field, Source

__all__ = [
    "ArraySource",
    "DatasetSource",
    "Field",
    "HDF5Source",
    "IterableSource",
    "NpySource",
    "Source",
    "sample_random",
]
