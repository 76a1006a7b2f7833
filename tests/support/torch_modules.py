"""Awkward modules, and one training of them in the solver and in torch's own loop."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from cudabind import train
from cudabind.torch import TorchModel


def source(shape=(6,), dtype="float64", epochs=6, **settings):
    """Four batches an epoch, of which the last is short."""
    random = np.random.default_rng(0)
    arrays = random.normal(size=(29, *shape)).astype(dtype), random.integers(0, 3, 29)
    return train.ArraySource(arrays, 8, shuffle=True, epochs=epochs, **settings)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 10), *middle, nn.Tanh(), nn.Linear(10, 3)).double()


def solve(stream, module, batches, optimizer, loss=cross_entropy, graphs=True, callbacks=(), **settings):
    with (
        train.Prefetcher(batches, stream) as prefetcher,
        TorchModel(module, loss, stream, **{"seed": 5} | settings) as model,
        train.Solver(
            model, prefetcher, optimizer, stream=stream, graphs=graphs, callbacks=callbacks
        ) as solver,
    ):
        solver.solve()
    return module


def loop(place, module, batches, make_optimizer, loss=cross_entropy, clip=None, autocast=None, schedule=None):
    optimizer = make_optimizer(module.to(place).parameters())
    schedule = schedule and schedule(optimizer)
    torch.manual_seed(5)
    for batch in batches:
        x, y = (torch.from_numpy(array).to(place) for array in batch)
        optimizer.zero_grad()
        with torch.autocast(place, autocast, enabled=bool(autocast)):
            value = loss(module(x), y)
        value.backward()
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
        if schedule:
            schedule.step()
    return module


def assert_same(first, second, atol=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=atol)


DECAY = {"weight_decay": 0.1}


class Awkward(nn.Module):
    """Batch norm, dropout, and frozen, unused, tied, scalar and empty weights."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.first, self.tied, self.unused, self.last = (nn.Linear(6, n) for n in (6, 6, 2, 3))
        self.tied.weight = self.first.weight
        self.norm, self.dropout = nn.BatchNorm1d(6), nn.Dropout(0.3)
        self.gain, self.nothing = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0))

    def forward(self, x):
        hidden = self.dropout(self.norm(self.first(self.frozen(x))).relu())
        return self.last(self.tied(hidden)) * self.gain


class Assigning(nn.Linear):
    """Changes its state by assignment, which a graph would not repeat."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("mean", torch.zeros(6))
        for name in ("passes", "earlier", "total"):
            self.register_buffer(name, torch.zeros(()))
        self.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(dim=0)
        self.earlier, self.passes = self.passes, self.passes + 1
        self.total.data = self.total + self.earlier
        self.teacher.data = 0.9 * self.teacher + 0.1 * self.bias.data
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
        return super().forward(x - self.mean)


class Remembering(nn.Linear):
    """Has a buffer whose shape follows the batch's, and a sparse one."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("last", torch.zeros(1, 6))
        self.register_buffer("links", torch.eye(2).to_sparse(), persistent=False)

    def forward(self, x):
        output, self.last = super().forward(x + self.last.mean(dim=0)), x * 2
        return output


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x.view(-1, 3, 2))[0][:, -1]


def convolutional():
    layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1)
    module = nn.Sequential(*layers, nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(9, 3))
    return module.to(memory_format=torch.channels_last)


def transformer():
    block = nn.TransformerEncoderLayer(2, 1, 8, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), block, nn.Flatten(), nn.Linear(6, 3))


def many_and_large():
    """More parameters than one launch adds, and one that autograd adds."""
    small = [nn.Linear(6, 6) for _ in range(20)]
    return nn.Sequential(*small, nn.Linear(6, 1100), nn.Linear(1100, 1000), nn.Tanh(), nn.Linear(1000, 3))
