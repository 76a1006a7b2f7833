"""Sources, the prefetcher, the solver and data-parallel workers, built on cudabind's public names alone.

The examples assume `import numpy as np`, `import cudabind as cb` and `from cudabind import train`.
"""

from cudabind.train import schedules
from cudabind.train.data.prefetch.prefetcher import Prefetcher
from cudabind.train.data.prefetch.statistics import PrefetchStats
from cudabind.train.data.sources.arrays import ArraySource
from cudabind.train.data.sources.datasets import DatasetSource, sample_random
from cudabind.train.data.sources.hdf5 import HDF5Source
from cudabind.train.data.sources.iterables import IterableSource
from cudabind.train.data.sources.npy import NpySource
from cudabind.train.data.sources.protocol import Field, Source
from cudabind.train.data.transform import Transform
from cudabind.train.distributed.exchanges.averaging import AverageParameters
from cudabind.train.distributed.exchanges.encoded import EncodedUpdates
from cudabind.train.distributed.exchanges.gradients import AverageGradients
from cudabind.train.distributed.exchanges.replica import Exchange, Replica, Sharing
from cudabind.train.distributed.exchanges.sharded import ShardedUpdate
from cudabind.train.model import Mean, Model, Sum
from cudabind.train.optim.parameters import Parameters
from cudabind.train.optim.results import StepResult
from cudabind.train.optim.rules import SGD, AdaDelta, AdaGrad, Adam, AdamW, Nesterov, Optimizer, RMSProp
from cudabind.train.snapshots.file import RankState, Snapshot
from cudabind.train.solver.callbacks import Evaluate, History, Log, Progress
from cudabind.train.solver.hooks import Callback
from cudabind.train.solver.snapshotting import Snapshots
from cudabind.train.solver.solver import Solver
from cudabind.train.workers.fit import Fitted, fit
from cudabind.train.workers.running import Worker, run_workers

__all__ = [
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "AdamW",
    "ArraySource",
    "AverageGradients",
    "AverageParameters",
    "Callback",
    "DatasetSource",
    "EncodedUpdates",
    "Evaluate",
    "Exchange",
    "Field",
    "Fitted",
    "HDF5Source",
    "History",
    "IterableSource",
    "Log",
    "Mean",
    "Model",
    "Nesterov",
    "NpySource",
    "Optimizer",
    "Parameters",
    "PrefetchStats",
    "Prefetcher",
    "Progress",
    "RMSProp",
    "RankState",
    "Replica",
    "ShardedUpdate",
    "Sharing",
    "Snapshot",
    "Snapshots",
    "Solver",
    "Source",
    "StepResult",
    "Sum",
    "Transform",
    "Worker",
    "fit",
    "run_workers",
    "sample_random",
    "schedules",
]
