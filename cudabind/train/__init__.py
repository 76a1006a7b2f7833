"""The prefetch thread, the solver loop and the worker threads, built on cudabind's public names alone."""

from cudabind.train import schedules
from cudabind.train.callbacks import Evaluate, History, Log, Progress
from cudabind.train.exchanges import (
    AverageGradients,
    AverageParameters,
    EncodedUpdates,
    Exchange,
    Replica,
    ShardedUpdate,
    Sharing,
)
from cudabind.train.hooks import Callback
from cudabind.train.model import Mean, Model, Sum
from cudabind.train.optimizers import SGD, AdaDelta, AdaGrad, Adam, AdamW, Nesterov, Optimizer, RMSProp
from cudabind.train.parameters import Parameters
from cudabind.train.prefetch import Prefetcher, PrefetchStats
from cudabind.train.snapshots.callback import Snapshots
from cudabind.train.snapshots.file import RankState, Snapshot
from cudabind.train.solver import Solver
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
from cudabind.train.stepping.results import StepResult
from cudabind.train.transform import Transform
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
