"""Which parameters a step has used, and AdamW's count of each one's steps."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from cudabind import train
from cudabind.torch import TorchModel
from support.running import ROOT

DATA = [(torch.full((2,), 1.0 + step, dtype=torch.float64),) for step in range(12)]


class Sometimes(nn.Module):
    """Uses `late` from the sixth batch on, `rare` in every third, and `never` never."""

    def __init__(self):
        super().__init__()
        for name in ("always", "late", "rare", "never"):
            setattr(self, name, nn.Parameter(torch.ones(3, dtype=torch.float64)))

    def forward(self, x):
        step = int(x[0])
        used = [self.always, *[self.late] * (step > 5), *[self.rare] * (step % 3 == 0)]
        return sum((each * x.mean()).sin().sum() for each in used)


def by_torch(module, batches, **settings):
    optimizer = torch.optim.AdamW(module.parameters(), 0.1, **settings)
    for batch in batches:
        optimizer.zero_grad()
        module(*batch).backward()
        optimizer.step()
    return module.state_dict()


def fit(module, data, optimizer, devices, **settings):
    with train.fit(
        lambda it: TorchModel(copy.deepcopy(module), None, it.stream),
        lambda it: data,
        optimizer,
        devices,
        **settings,
    ) as fitted:
        return copy.deepcopy(fitted.model.module).cpu().state_dict()


@pytest.mark.parametrize("elements", [1, 8, 2**20 + 1])
@pytest.mark.parametrize(("workers", "iter_size"), [(1, 1), (2, 2)])
def test_a_parameter_whose_gradient_is_minus_zero_decays(team, elements, workers, iter_size):
    class Bonus(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = (nn.Parameter(torch.ones(elements)) for _ in range(2))

        def forward(self, mask):
            return (-self.used * mask.mean()).sum()

    data, sgd = [(torch.zeros(2),)] * iter_size, train.SGD(1, weight_decay=0.5)
    trained = fit(Bonus(), data, sgd, team(workers), iter_size=iter_size)
    assert [each.unique().tolist() for each in trained.values()] == [[0.5], [1]]


EXCHANGES = [None, train.AverageGradients(), train.ShardedUpdate(), train.AverageParameters(2)]


@pytest.mark.parametrize("exchange", EXCHANGES, ids=lambda it: type(it).__name__)
def test_adamw_counts_each_parameters_own_steps_through_a_snapshot(team, tmp_path, exchange):
    for max_iter in (7, 12):
        settings = {
            "exchange": exchange,
            "max_iter": max_iter,
            "callbacks": [train.Snapshots(tmp_path, resume=True)],
        }
        trained = fit(Sometimes(), DATA, train.AdamW(0.1), team(2 if exchange else 1), **settings)
    torch.testing.assert_close(trained, by_torch(Sometimes(), DATA))
    state = train.Snapshot.read(max(tmp_path.iterdir())).optimizer
    assert [state[f"steps/{name}"] for name in trained] == [12, 7, 4, 0]


class Late(Sometimes):
    """What the files of version 1 were written from: `late` had not been used, and the rest always."""

    def forward(self, x):
        return super().forward(x) + (self.rare * x.mean()).cos().sum()


@pytest.mark.parametrize(("name", "exchange"), [("adamw", None), ("averaging", train.AverageParameters(2))])
def test_adamw_resumes_from_a_version_1_file(team, name, exchange):
    """Each holds three steps, and must never be written anew. The second is between two averages."""
    path = ROOT / f"tests/data/snapshot_version_1_{name}.safetensors"
    assert [train.Snapshot.read(path).optimizer[f"steps/{it}"] for it in ("always", "late")] == [3, 0]
    (resume := train.Callback()).on_attach = lambda solver: solver.restore(path)
    settings = {"exchange": exchange, "callbacks": lambda _: [resume]}
    trained = fit(Late(), DATA, train.AdamW(0.1), team(2 if exchange else 1), **settings)
    torch.testing.assert_close(trained, by_torch(Late(), DATA))
    if exchange:
        np.testing.assert_array_equal(train.Snapshot.read(path).ranks[1].exchange["counts"], [2.0, 4.0])
