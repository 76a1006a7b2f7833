"""Torch models on several workers."""

import gc
import itertools
import multiprocessing
import threading
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from cudabind import train
from cudabind.torch import TorchModel
from support.running import PATIENCE

pytestmark = pytest.mark.usefixtures("traced_early")

RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(100, 8)), RANDOM.normal(size=(100, 2))


class Net(nn.Module):
    """Large and small gradients, one that never comes, and with `again` one that comes twice."""

    def __init__(self, again=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.wide, self.idle = nn.Linear(8, 1100), nn.Linear(1100, 1000), nn.Linear(3, 3)
        self.narrow, self.twice, self.last = nn.Linear(1000, 400), nn.Linear(400, 400), nn.Linear(400, 2)
        self.again = again
        self.double()

    def forward(self, x):
        x = self.narrow(self.wide(self.first(x).tanh()).tanh())
        for _ in range(2):
            x = (
                checkpoint(self.twice, x, use_reentrant=True, preserve_rng_state=False)
                if self.again
                else self.twice(x)
            )
        return self.last(x.tanh())


def flat(module):
    return torch.cat([each.detach().flatten() for each in module.parameters()]).cpu().numpy()


def by_torch(module, batches):
    optimizer = torch.optim.AdamW(module.parameters(), 1e-3)
    for x, y in batches:
        optimizer.zero_grad()
        mse_loss(module(torch.as_tensor(x)), torch.as_tensor(y)).backward()
        optimizer.step()
    return flat(module)


@pytest.mark.parametrize(
    ("exchange", "iter_size", "again"),
    [
        (train.AverageGradients(bucket_bytes=1), 1, False),
        (train.AverageGradients(bucket_bytes=1 << 20), 2, True),
        (train.ShardedUpdate(), 1, False),
    ],
)
def test_workers_match_torch_on_the_combined_batch(threaded, exchange, iter_size, again):
    def work(devices):
        settings = {
            "exchange": exchange,
            "batch_size": 12 // iter_size,
            "iter_size": iter_size,
            "shuffle": False,
        }
        data = tuple(each[:96] for each in DATA)
        with train.fit(
            lambda it: TorchModel(Net(again), mse_loss, it.stream),
            data,
            train.AdamW(1e-3),
            devices,
            **settings,
        ) as fitted:
            expected = by_torch(Net(), train.ArraySource(data, 12, epochs=1))
            return abs(flat(fitted.model.module) - expected).max()

    assert threaded(2, work) < 1e-9


@pytest.mark.only("cuda")
def test_gradients_are_reported_as_they_come(stream):
    module, reports = Net(), []
    with TorchModel(module, mse_loss, stream) as model:
        module.first.weight.register_hook(lambda _: reports.append("first layer"))

        def listener(names):
            reports.extend(names)
            seen.update({name: stream.download(model.parameters.grad(name)) for name in names})

        seen, model.parameters._listener = {}, listener
        model.forward_backward(stream, tuple(map(stream.upload, DATA)))
        before_the_end = reports[: reports.index("first layer")]
        assert {"last.weight", "twice.weight", "narrow.weight", "wide.weight"} <= set(before_the_end)
        for name, early in seen.items():
            assert early.any()
            np.testing.assert_array_equal(early, stream.download(model.parameters.grad(name)))


def test_a_data_loader_is_dealt_and_a_module_comes_back(team):
    loader = DataLoader(TensorDataset(*map(torch.from_numpy, DATA)), 10)
    with train.fit(
        lambda it: TorchModel(Net(), mse_loss, it.stream), loader, train.AdamW(1e-3), team(3)
    ) as fitted:
        module = fitted.model.module
    np.testing.assert_allclose(
        flat(module), by_torch(Net(), train.ArraySource(DATA, 30, epochs=1)), atol=1e-9
    )


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.cycle(zip(*DATA, strict=True))


def test_a_streaming_loader_trains_to_max_iter_and_its_workers_end(team):
    loader, before = DataLoader(Streamed(), 10, num_workers=1), set(multiprocessing.active_children())
    gc.disable()
    try:
        with train.fit(
            lambda it: TorchModel(Net(), mse_loss, it.stream), loader, train.SGD(0.01), team(2), max_iter=3
        ) as fitted:
            assert fitted.iteration == 3
        for process in set(multiprocessing.active_children()) - before:
            process.join(PATIENCE / 10)
            assert not process.is_alive()
    finally:
        gc.enable()


@pytest.mark.only("cuda")
def test_a_gradient_that_comes_again_is_reported_again(stream):
    class Twice(nn.Module):
        """`small` is flushed along with `large` the first time, and comes alone the second."""

        def __init__(self):
            super().__init__()
            self.first, self.small, self.large = (
                nn.Linear(8, 2),
                nn.Linear(2, 2),
                nn.Parameter(torch.ones(1 << 18)),
            )

        def forward(self, x):
            again = partial(checkpoint, self.small, use_reentrant=True, preserve_rng_state=False)
            return again(again(self.first(x)) * self.large.mean())

    with TorchModel(Twice().double(), mse_loss, stream) as model:
        grad, seen = model.parameters.grad("small.weight"), []
        model.parameters._listener = lambda names: (
            "small.weight" in names and seen.append(stream.download(grad))
        )
        model.forward_backward(stream, tuple(map(stream.upload, DATA)))
        assert len(seen) == 2
        np.testing.assert_array_equal(seen[-1], stream.download(grad))


def test_workers_that_are_seeded_alike_drop_other_units(team):
    def work(worker):
        with lock:
            torch.manual_seed(0)
            model = TorchModel(nn.Linear(1, 1), mse_loss, worker.stream)
        with model:
            return str(model.random_state)

    lock = threading.Lock()
    assert len(set(train.run_workers(team(3), work))) == 3


@pytest.mark.parametrize("exchange", [train.ShardedUpdate(), train.AverageParameters(2)], ids=repr)
def test_state_is_stored_in_the_usual_order_of_axes(team, tmp_path, exchange):
    data = RANDOM.normal(size=(24, 3, 5, 5)), RANDOM.normal(size=(24, 7, 3, 3))

    def run(folder, layout, max_iter):
        def build(worker):
            torch.manual_seed(0)
            return TorchModel(nn.Conv2d(3, 7, 3).double().to(memory_format=layout), mse_loss, worker.stream)

        settings = {"exchange": exchange, "callbacks": [train.Snapshots(tmp_path / folder, resume=True)]}
        with train.fit(
            build, data, train.Adam(0.01), team(3), batch_size=6, max_iter=max_iter, **settings
        ) as it:
            return flat(it.model.module)

    run("broken", torch.channels_last, 4)
    resumed = run("broken", torch.contiguous_format, 8)
    np.testing.assert_allclose(resumed, run("whole", torch.channels_last, 8), atol=1e-9)
