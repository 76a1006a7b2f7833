"""Snapshots of a TorchModel."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from cudabind import train
from cudabind.torch import TorchModel
from cudabind.train import schedules
from support.torch_modules import (
    Assigning,
    Awkward,
    assert_same,
    convolutional,
    mlp,
    solve,
    source,
)

pytestmark = pytest.mark.usefixtures("repeatable", "traced_early")


@pytest.mark.parametrize("build", [Awkward, Assigning, convolutional])
def test_a_resumed_run_equals_an_unbroken_one(stream, tmp_path, build):
    adam, first = train.Adam(schedules.Exp(0.01, 0.9)), build().double()
    solve(stream, first, source(), adam, callbacks=[train.Snapshots(tmp_path, 13)])
    max(tmp_path.iterdir()).unlink()
    resuming = [train.Snapshots(tmp_path, resume=True), history := train.History()]
    second = build().double().to(memory_format=torch.channels_last)
    assert_same(solve(stream, second, source(), adam, callbacks=resuming, seed=6), first)
    assert history.steps[0].iteration == 13


def test_a_snapshot_has_the_modules_own_names_and_axes(stream, tmp_path):
    module = convolutional().double()
    module[1].requires_grad_(False)
    module.register_buffer("narrow", torch.rand(3).bfloat16())
    solve(stream, module, source(), train.Adam(0.01), callbacks=[snapshots := train.Snapshots(tmp_path)])
    snapshot = train.Snapshot.read(snapshots.paths[-1])
    arrays = snapshot.weights | snapshot.ranks[0].buffers
    assert arrays.keys() == module.state_dict().keys()
    for name, tensor in module.state_dict().items():
        np.testing.assert_array_equal(
            arrays[name].astype("float64"), tensor.double().cpu().numpy(), strict=True
        )
    plain = copy.deepcopy(module).to(memory_format=torch.contiguous_format)
    nn.init.zeros_(plain[2].weight)
    resuming = [train.Snapshots(tmp_path, resume=True)]
    assert_same(solve(stream, plain, source(), train.Adam(0.01), callbacks=resuming), module)


def test_a_random_state_of_another_kind_of_device_seeds_the_generator(stream):
    with TorchModel(mlp(), cross_entropy, stream) as model:
        states = []
        for text in ("AAAA", "AAAB", "AAAA"):
            model.random_state = {"another": text}
            states.append(model.random_state)
    assert states[0] == states[2] != states[1]
