"""Where batches come from. Nothing here knows a device."""

from cudabind.train.sources.arrays import ArraySource
from cudabind.train.sources.datasets import DatasetSource, sample_random
from cudabind.train.sources.hdf5 import HDF5Source
from cudabind.train.sources.iterables import IterableSource
from cudabind.train.sources.npy import NpySource
from cudabind.train.sources.protocol import Field, Source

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
