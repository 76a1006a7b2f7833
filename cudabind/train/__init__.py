"""The prefetch thread, the solver loop and the worker threads, built on cudabind's public names alone."""

from cudabind.train.exchanges import AverageGradients
from cudabind.train.optimizers import SGD
from cudabind.train.parameters import Parameters
from cudabind.train.prefetch import Prefetcher, PrefetchStats
from cudabind.train.solver import Model, Solver
from cudabind.train.sources import (
    ArraySource,
    DatasetSource,
    Field,
    HDF5Source,
    IterableSource,
    NpySource,
    Source,
    sample_random,
)
from cudabind.train.transform import Transform
from cudabind.train.workers import Worker, run_workers

__all__ = [
    "SGD",
    "ArraySource",
    "AverageGradients",
    "DatasetSource",
    "Field",
    "HDF5Source",
    "IterableSource",
    "Model",
    "NpySource",
    "Parameters",
    "PrefetchStats",
    "Prefetcher",
    "Solver",
    "Source",
    "Transform",
    "Worker",
    "run_workers",
    "sample_random",
]
