"""A training step of an MLP 784-512-512-10, on shuffled batches of 256 float32 rows from host memory."""

import itertools
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from cudabind import train
from torch_loaders import shuffling_loader
from train_digits import MLP

WIDTHS, BATCH_SIZE, LR, MOMENTUM = [784, 512, 512, 10], 256, 0.01, 0.9
STEPS = 234  # a round is an epoch of a data set of MNIST's size
TARGET = 8


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    images = random.random((STEPS * BATCH_SIZE, WIDTHS[0]), "float32")
    return images, ((images - 0.5) @ random.normal(size=(WIDTHS[0], WIDTHS[-1]))).argmax(axis=1)


# A contender yields a function that takes STEPS steps, waits for them, and returns the last loss.


@contextmanager
def cudabind_solver(stream, data, resident=False):
    source = train.ArraySource((data[0], data[1].astype("int32")), BATCH_SIZE, shuffle=True)
    with train.Prefetcher(source, stream) as prefetcher:
        batches = itertools.repeat(next(prefetcher)) if resident else prefetcher
        model = MLP(stream, WIDTHS, BATCH_SIZE)
        with train.Solver(model, batches, train.SGD(LR, MOMENTUM), stream=stream) as solver:
            yield lambda: solver.step(STEPS) and solver.read_loss()


def torch_step():
    linears = [torch.nn.Linear(*pair) for pair in itertools.pairwise(WIDTHS)]
    layers = [layer for linear in linears for layer in (linear, torch.nn.ReLU(inplace=True))]
    model = torch.nn.Sequential(*layers[:-1]).cuda()
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


@contextmanager
def torch_loader(stream, data, whole_batches, workers):
    dataset, step = TensorDataset(*map(torch.from_numpy, data)), torch_step()
    loader = shuffling_loader(dataset, BATCH_SIZE, whole_batches, workers)

    def epoch():
        for x, y in loader:
            loss = step(x.cuda(non_blocking=True), y.cuda(non_blocking=True))
        return loss.item()

    yield epoch


@contextmanager
def torch_graph(stream, data):
    batch, step = [torch.from_numpy(array[:BATCH_SIZE]).cuda() for array in data], torch_step()
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(*batch)
    with torch.cuda.graph(graph, stream=side):
        loss = step(*batch)

    def epoch():
        for _ in range(STEPS):
            graph.replay()
        return loss.item()

    yield epoch


CONTENDERS = {
    "cudabind": cudabind_solver,
    "limit: cudabind, batch resident": partial(cudabind_solver, resident=True),
    "limit: torch graph, batch resident": torch_graph,
    "DataLoader": partial(torch_loader, whole_batches=False, workers=0),
    "DataLoader, 8 workers": partial(torch_loader, whole_batches=False, workers=8),
    "DataLoader, whole batches": partial(torch_loader, whole_batches=True, workers=0),
    "DataLoader, whole batches, 4 workers": partial(torch_loader, whole_batches=True, workers=4),
}


@pytest.fixture(scope="module")
def microseconds():
    return {}


@pytest.mark.parametrize("name", CONTENDERS)
def test_step(benchmark, stream, data, microseconds, name):
    with CONTENDERS[name](stream, data) as epoch:
        loss = benchmark.pedantic(epoch, rounds=5 if "DataLoader" in name else 31, warmup_rounds=1)
    assert loss < np.log(WIDTHS[-1])  # it has learned something
    microseconds[name] = benchmark.extra_info["us a step"] = benchmark.stats["median"] / STEPS * 1e6


def test_cudabind_meets_its_target_against_the_fastest_loader(microseconds, score):
    assert set(microseconds) == set(CONTENDERS), "every contender must have run"
    score.show("MLP step", microseconds, "us")
    fastest = min(time for name, time in microseconds.items() if "DataLoader" in name)
    score.hold(
        "MLP step: speed against the fastest DataLoader", fastest / microseconds["cudabind"], at_least=TARGET
    )
    score.require_all_met()
