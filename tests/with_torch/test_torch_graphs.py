"""A TorchModel's graphs on a GPU: what cannot be captured, and their memory."""

import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import cudabind as cb
from cudabind import train
from cudabind.torch import TorchModel
from cudabind.torch.graphs import TorchRecorder
from support.torch_modules import (
    assert_same,
    many_and_large,
    mlp,
    solve,
    source,
)

pytestmark = pytest.mark.usefixtures("repeatable", "traced_early")


class Peeking(nn.Module):
    def __init__(self, peek):
        super().__init__()
        self.peek = peek
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        self.passes = self.passes + 1
        self.peek(x)
        return x


PEEKS = [
    lambda x: x.sum().item(),
    lambda x: x[x > 0],
    lambda x: torch.ones(3).cuda(),
    lambda x: torch.cuda.synchronize(),
]


@pytest.mark.only("cuda")
@pytest.mark.parametrize("peek", PEEKS)
def test_a_module_that_cannot_be_captured_names_its_line_and_goes_on_eagerly(stream, peek):
    module = mlp(nn.Dropout(), Peeking(peek))
    expected = solve(stream, copy.deepcopy(module), source(), train.SGD(0.1), graphs=False)
    with (
        train.Prefetcher(source(), stream) as batches,
        TorchModel(module, cross_entropy, stream, seed=5) as model,
    ):
        solver = train.Solver(model, batches, train.SGD(0.1), stream=stream, graphs=True)
        with pytest.raises(cb.CaptureError, match=r"test_torch_graphs.py:\d+: lambda x: .*\n.*graphs=False"):
            solver.solve()
        solver.graphs = False
        solver.solve()
    assert_same(module, expected)
    assert torch.rand(2, device="cuda").isfinite().all()
    solve(stream, mlp(nn.Dropout()), source(), train.SGD(0.1))


@pytest.mark.only("cuda")
def test_the_modules_python_runs_only_until_capture(stream):
    calls = []
    solve(stream, mlp(Peeking(calls.append)), source(epochs=12), train.SGD(0.1))
    assert len(calls) == 12  # three slots, each with a full and a short batch, once eagerly and once captured


@pytest.mark.only("cuda")
def test_graphs_outlive_another_solvers_and_give_their_memory_back(stream):
    def reserved():
        gc.collect()
        stream.device.trim()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    class Visitor(train.Callback):
        def on_step_end(self, solver):
            if solver.iteration == 20:
                solve(stream, many_and_large().double(), source(), train.SGD(0.01))
                reserved()

    module = many_and_large().double()
    expected = solve(stream, copy.deepcopy(module), source(epochs=9), train.SGD(0.01))
    assert_same(solve(stream, module, source(epochs=9), train.SGD(0.01), callbacks=[Visitor()]), expected)
    before = reserved()
    solve(stream, many_and_large().double(), source(), train.SGD(0.01))
    assert reserved() <= before


@pytest.mark.only("cuda")
def test_a_short_batch_fits_where_only_one_pass_does(stream):
    solve(stream, mlp(), source(), train.SGD(0.1))  # or cuBLAS's workspace would split the large block
    torch.cuda.empty_cache()
    elements = int(0.6 * torch.cuda.mem_get_info()[0]) // 8
    module = mlp(Peeking(lambda x: x.new_empty((len(x), elements), dtype=torch.uint8)[:, 0].zero_()))
    arrays = [np.concatenate([array] * 3)[:71] for array in source()._arrays]
    solve(stream, module, train.ArraySource(arrays, 8, epochs=3), train.SGD(0.1))
    assert module[1].passes == 27
    torch.cuda.empty_cache()


@pytest.mark.only("cuda")
@pytest.mark.parametrize("draws", [False, True])
def test_only_a_graph_that_draws_random_numbers_is_replayed_through_torch(stream, monkeypatch, draws):
    module, replays, replay = mlp(*[nn.Dropout()] * draws), [], torch.cuda.CUDAGraph.replay
    expected = solve(stream, copy.deepcopy(module), source(), train.SGD(0.1), graphs=False)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda it: replays.append(id(it)) or replay(it))
    assert_same(solve(stream, module, source(), train.SGD(0.1), graphs=True), expected)
    assert (len(replays) > len(set(replays)) > 0) if draws else (len(replays) == len(set(replays)) > 0)


@pytest.mark.only("cuda")
def test_a_graph_that_draws_from_another_generator_goes_on_drawing(device, stream):
    generator, drawn = torch.Generator("cuda"), []
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        noise = torch.rand(4, device="cuda", generator=generator)
        recorder = TorchRecorder(None)
        recorder._graph.register_generator_state(generator)
        with stream.capture(by=recorder) as graph:
            noise.uniform_(generator=generator)
    for _ in range(3):
        stream.replay(graph)
        stream.synchronize()
        drawn += noise.tolist()
    assert len(set(drawn)) == 12
