"""A run of `fit` into which a test can break at each of its stages."""

import itertools
import threading

from cudabind import train
from support.rules import samples
from support.sharing import SGD, Layered

STAGES = ["set-up", "before broadcast", "source", "step", "snapshot"]
PROMISE = 2  # seconds


def workers_alive():
    return [thread for thread in threading.enumerate() if "cudabind worker" in thread.name]


def fit_with(devices, act, folder, exchange=None, **settings):
    """Calls `act(stage, worker)` once in each of the stages, on each worker."""

    def build(worker):
        act("set-up", worker)
        passes = itertools.count()

        class Model(Layered):
            @property
            def random_state(self):
                act("snapshot", worker)

        return Model(worker.stream, between=lambda _: next(passes) == 4 and act("step", worker))

    def batches(worker):
        for number in itertools.count():
            if number == 9:
                act("source", worker)
            yield samples(8)

    def callbacks(worker):
        act("before broadcast", worker)
        return [train.Snapshots(folder, 15)]

    return train.fit(build, batches, SGD, devices, exchange=exchange, callbacks=callbacks, **settings)
