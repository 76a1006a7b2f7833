"""Ordinary torch programs, and one way to run each in the solver and in torch's own loop."""

import itertools
import random
import types
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from cudabind import train
from cudabind.torch import TorchModel

LR = 0.1
LONG = 10**6  # steps, of a run for which tracing pays

CONFIG = types.SimpleNamespace(scale=1.0)
SCALE = 1.0
LOG = []


class Net(nn.Module):
    """`extra(net, logits)` is the program's own Python."""

    temperature = 1.0

    def __init__(self, extra=None, middle=None):
        super().__init__()
        self.first, self.middle, self.last = (
            nn.Linear(6, 8),
            nn.Tanh() if middle is None else middle,
            nn.Linear(8, 3),
        )
        self.extra, self.count, self.carried, self.table = extra, 0, None, {"scales": [1.0]}
        self.register_buffer("gain", torch.ones(()))

    def scaled(self, logits, by=1.0):
        return logits * by

    def forward(self, x, y):
        logits = self.scaled(self.last(self.middle(self.first(x)))) * self.gain / self.temperature
        return cross_entropy(self.extra(self, logits) if self.extra else logits, y)


def pairs(count=2):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(8, 6, generator=generator), torch.arange(8) % 3) for _ in range(count)]


def seed():
    global SCALE
    torch.manual_seed(5)
    np.random.seed(5)
    random.seed(5)
    LOG.clear()
    CONFIG.scale = SCALE = 1.0


def loop(place, module, batches, steps, before_step=None):
    optimizer = torch.optim.SGD(module.to(place).parameters(), LR)
    seed()
    for step, batch in enumerate(itertools.islice(itertools.cycle(batches), steps)):
        if before_step:
            before_step(module, step)
        optimizer.zero_grad()
        module(*(field.to(place, copy=True) for field in batch)).backward()
        optimizer.step()
    return module


@contextmanager
def long_run(stream, module, batches, loss=None, **settings):
    resident = itertools.cycle([tuple(map(stream.upload, batch)) for batch in batches])
    with (
        TorchModel(module, loss, stream, seed=5) as model,
        train.Solver(model, resident, train.SGD(LR), stream=stream, max_iter=LONG, **settings) as solver,
    ):
        seed()
        yield solver


def replays(solver, steps, before_step=None):
    """For each step, whether it was replayed."""
    replayed = []
    for step in range(solver.iteration, solver.iteration + steps):
        if before_step:
            before_step(solver.model.module, step)
        solver.step()
        replayed.append(solver.replaying)
    return replayed


def assert_close(module, expected):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)
