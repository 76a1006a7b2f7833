"""A model that reports its gradients, and each exchange in plain NumPy, as references."""

import itertools

import numpy as np

from cudabind import train
from support.rules import FEATURES, FIT, START, Regression, samples, uploaded

RATE, MOMENTUM = 0.02, 0.5
SGD = train.SGD(RATE, MOMENTUM)
ADAM = train.Adam(0.01, weight_decay=0.1, clip_norm=3)
ADAM_BY_HAND = {"rule": "Adam", "rate": 0.01, "mu": 0.9, "decay": 0.1, "clip": 3}
STEP = 2.0**-7  # a threshold that needs no rounding

EXCHANGES = {
    "gradients": train.AverageGradients(bucket_bytes=1),
    "averaging": train.AverageParameters(3),
    "encoded": train.EncodedUpdates(STEP, density=(0.01, 0.05)),
    "sharded": train.ShardedUpdate(),
}


class Layered(Regression):
    """The gradient of b is complete before that of w is begun. No step uses `idle`."""

    def __init__(self, stream, dtype="float64", between=lambda stream: None):
        device = stream.device
        self.parameters = train.Parameters(device, {"w": FEATURES, "idle": 700, "b": 1}, dtype=dtype)
        for name, value in (START | {"idle": np.ones(700)}).items():
            stream.copy(self.parameters.weight(name), value.astype(dtype))
        self.loss, self.kernel = device.empty(1, dtype), FIT[dtype]
        self.kernel.load(device)
        self.scratch, self.between = device.zeros(FEATURES, dtype, stream), between

    def forward_backward(self, stream, batch):
        self._launch(stream, batch, (self.scratch, self.parameters.grad("b")))
        self.parameters.ready("b")
        self.between(stream)
        return self._launch(stream, batch, (self.parameters.grad("w"), self.scratch[:1]))

    def weights(self, stream):
        assert (stream.download(self.parameters.weight("idle")) == 1).all()
        return super().weights(stream)


def shares_of(rows):
    """For each rank, a batch for each of its numbers of rows."""
    x, y = samples(1 + sum(map(sum, rows)))
    ends = iter(np.cumsum([count for own in rows for count in own]))
    return [[(x[(end := next(ends)) - count : end], y[end - count : end]) for count in own] for own in rows]


def steps_of(shares, iter_size=1):
    """For each step, each rank's rows."""
    empty = np.empty((0, FEATURES)), np.empty(0)
    return [
        [joined([empty, *own[first : first + iter_size]]) for own in shares]
        for first in range(0, max(map(len, shares)), iter_size)
    ]


def joined(batches):
    return tuple(map(np.concatenate, zip(*batches, strict=True)))


def trained(comm, stream, batches, optimizer, exchange, **settings):
    """Its weights, iteration and bytes sent. The batches take turns in one buffer, so that graphs replay."""
    model = Layered(stream)
    with (
        train.Prefetcher(train.IterableSource(batches, 16), stream, 1) as fetched,
        train.Solver(
            model, fetched, optimizer, stream=stream, comm=comm, exchange=exchange, **settings
        ) as solver,
    ):
        solver.solve()
    return model.weights(stream), solver.iteration, solver.bytes_sent


def resident(stream, rows=8, count=1000):
    return uploaded(stream, [samples(rows)]) * count


def solve(worker, batches=None, callbacks=(), **settings):
    stream = worker.stream
    batches = itertools.repeat(resident(stream)[0]) if batches is None else batches
    with train.Solver(
        Layered(stream), batches, SGD, stream=stream, comm=worker.comm, callbacks=callbacks, **settings
    ) as solver:
        solver.solve()
    return solver.iteration, solver.stopped


class At(train.Callback):
    def __init__(self, iteration, action):
        self.iteration, self.action = iteration, action

    def on_step_end(self, solver):
        if solver.iteration == self.iteration:
            self.action()


def _sgd(w, history, x, y):
    """A rank without rows keeps its history."""
    if not len(x):
        return 0, history
    error = x @ w[:-1] + w[-1] - y
    history = MOMENTUM * history + RATE * np.append(x.T @ error, error.sum()) / len(x)
    return -history, history


def _start(size):
    return np.concatenate(list(START.values())), np.zeros((size, FEATURES + 1))


def averaged(steps, every, optimizer_state):
    w, histories = _start(size := len(steps[0]))
    weights, rows = np.array([w] * size), np.zeros(size)
    for number, step in enumerate(steps, 1):
        for rank, batch in enumerate(step):
            change, histories[rank] = _sgd(weights[rank], histories[rank], *batch)
            weights[rank] += change
            rows[rank] += len(batch[0])
        if (number % every == 0 or number == len(steps)) and rows.any():
            for each in (weights, histories)[: 1 + optimizer_state]:
                each[:] = np.average(each, axis=0, weights=rows)
            rows[:] = 0
    return weights[0]


def encoded(steps, threshold):
    """With a fixed threshold, and room for all that reaches it."""
    w, histories = _start(len(steps[0]))
    residuals = np.zeros_like(histories)
    for step in steps:
        for rank, batch in enumerate(step):
            change, histories[rank] = _sgd(w, histories[rank], *batch)
            residuals[rank] += change * len(batch[0]) / max(len(joined(step)[0]), 1)
        sent = np.where(abs(residuals) >= threshold, np.sign(residuals) * threshold, 0)
        w, residuals = w + sent.sum(axis=0), residuals - sent
    return w
