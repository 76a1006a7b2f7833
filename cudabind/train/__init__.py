"""The prefetch thread, the solver loop and the worker threads, built on cudabind's public names alone."""

from cudabind.train.exchanges import AverageGradients
from cudabind.train.optimizers import SGD
from cudabind.train.parameters import Parameters
from cudabind.train.prefetch import Prefetcher
from cudabind.train.solver import Model, Solver
from cudabind.train.sources import ArraySource, Field, Source
from cudabind.train.workers import Worker, run_workers

__all__ = [
    "SGD",
    "ArraySource",
    "AverageGradients",
    "Field",
    "Model",
    "Parameters",
    "Prefetcher",
    "Solver",
    "Source",
    "Worker",
    "run_workers",
]
