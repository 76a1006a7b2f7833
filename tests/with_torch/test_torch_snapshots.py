"""Snapshots of a TorchModel."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from cudabind import SnapshotError, train
from cudabind.torch import TorchModel, TorchOptimizer
from cudabind.torch.snapshots import state_dict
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


@pytest.mark.parametrize("graphs", [True, "auto"])
@pytest.mark.parametrize("build", [Assigning, convolutional])
def test_taking_the_update_out_of_the_graphs_changes_no_result(stream, build, graphs):
    """As a snapshot does that has no room on the device."""
    unfusing, (usual, history) = train.Callback(), (train.History() for _ in range(2))
    unfusing.on_step_end = lambda solver: solver.iteration == 9 and solver._passes.unfuse()
    first, adam = build().double(), train.Adam(0.01)
    second = copy.deepcopy(first)
    solve(stream, first, source(), adam, callbacks=[usual], graphs=graphs)
    assert_same(solve(stream, second, source(), adam, callbacks=[history, unfusing], graphs=graphs), first)
    assert history.steps == usual.steps
    assert len(usual.steps) > 18


def test_a_random_state_of_another_kind_of_device_seeds_the_generator(stream):
    with TorchModel(mlp(), cross_entropy, stream) as model:
        states = []
        for text in ("AAAA", "AAAB", "AAAA"):
            model.random_state = {"another": text}
            states.append(model.random_state)
    assert states[0] == states[2] != states[1]


class Holding(train.Callback):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_tensors_of_any_dtype_and_layout_come_back_on_the_cpu(stream, tmp_path):
    place = "cuda" if stream.device.kind == "cuda" else "cpu"
    values = torch.arange(6.0, device=place).reshape(2, 3)
    tensors = [values.T.bfloat16(), values[0, 1].bfloat16(), values[:0].bfloat16(), values > 2, values[:, 1]]
    tensors += [(values * 1j).conj(), nn.Parameter(values.half()), values[0, 2].long()]
    solve(
        stream,
        mlp().double(),
        source(),
        train.SGD(0.01),
        callbacks=[Holding(tensors), train.Snapshots(tmp_path)],
    )
    stored = train.Snapshot.read(train.Snapshots(tmp_path).paths[-1]).callback_state("Holding")
    torch.testing.assert_close(stored, [each.detach().cpu() for each in tensors], rtol=0, atol=0)


def test_a_state_dict_is_the_modules_own(stream, tmp_path):
    module = convolutional().double()
    module.register_buffer("narrow", torch.rand(3).bfloat16())
    solve(stream, module, source(), train.SGD(0.01), callbacks=[snapshots := train.Snapshots(tmp_path)])
    expected = {name: each.cpu() for name, each in module.state_dict().items()}
    torch.testing.assert_close(state_dict(snapshots.paths[-1]), expected, rtol=0, atol=0)


def test_a_state_dict_has_tied_names_dtypes_and_extra_state_but_no_loss(stream):
    class Model:
        parameters = train.Parameters(stream.device, {"_orig_mod.a.weight": (2, 2), "loss.scale": 1})

    class Plain(nn.ModuleDict):
        def get_extra_state(self):
            return None

        def set_extra_state(self, state):
            self.extra = state

    model, plain = Model(), Plain({name: nn.Linear(2, 2, bias=False) for name in "ab"})
    model.forward_backward = lambda stream, batch: None
    model.aliases = {"_orig_mod.b.weight": "_orig_mod.a.weight"}
    model.dtypes = {"_orig_mod.a.weight": "bfloat16"}
    model.extra_state = {"modules": {"_orig_mod._extra_state": {"seen": 3}}, "loss scale": 2.0}
    stream.fill(model.parameters.weight("_orig_mod.a.weight"), 1.5)
    with train.Solver(model, [], train.SGD(1), stream=stream) as solver:
        plain.load_state_dict(entries := state_dict(solver.snapshot()))
        model.loss_prefix = ""
        assert "loss.scale" in state_dict(solver.snapshot())
    model.parameters.close()
    assert (entries["b.weight"].dtype, plain.extra) == (torch.bfloat16, {"seen": 3})
    assert plain["b"].weight.tolist() == [[1.5, 1.5]] * 2


def test_a_data_loader_of_another_length_or_order_is_refused(stream, tmp_path):
    def run(rows=24, batch_size=4, seed=0):
        dataset = torch.utils.data.TensorDataset(torch.rand(rows, 3), torch.zeros(rows).long())
        loader = train.IterableSource(torch.utils.data.DataLoader(dataset, batch_size, True), seed=seed)
        settings = {"stream": stream, "callbacks": [train.Snapshots(tmp_path, resume=True)], "max_iter": 2}
        with (
            TorchModel(nn.Linear(3, 2), cross_entropy, stream) as model,
            train.Prefetcher(loader, stream) as batches,
            train.Solver(model, batches, train.SGD(0.1), **settings) as solver,
        ):
            solver.solve()
            return batches.position

    assert run() == run() == 2
    assert run(batch_size=3) == 2  # 16 rows are left, in 6 of the epoch's 8 batches
    for change, cause in ({"rows": 23}, "24 rows"), ({"seed": 1}, "seed 0"):
        with pytest.raises(SnapshotError, match=f"{cause}.*seek=False"):
            run(**change)


def test_a_torch_optimizers_state_is_saved_as_it_was(stream, tmp_path):
    optimizer = TorchOptimizer(lambda module: torch.optim.NAdam(module.parameters()))
    source, snapshots = train.ArraySource((np.ones((8, 4), "float32"),) * 2, 4), train.Snapshots(tmp_path, 3)
    with (
        train.Prefetcher(source, stream) as batches,
        TorchModel(torch.nn.Linear(4, 4), torch.nn.MSELoss(), stream) as model,
        train.Solver(model, batches, optimizer, stream=stream, callbacks=[snapshots]) as solver,
    ):
        solver.step(3)
        expected = solver.snapshot().ranks[0].states["optimizer"]
        solver.step(2)
    np.testing.assert_equal(train.Snapshot.read(*snapshots.paths).ranks[0].states["optimizer"], expected)
