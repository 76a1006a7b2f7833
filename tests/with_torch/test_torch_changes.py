"""What its user does to a module while a TorchModel has it."""

import copy
import math

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy

from cudabind import train
from cudabind.torch import TorchModel
from support.torch_modules import (
    DECAY,
    Awkward,
    assert_same,
    loop,
    mlp,
    solve,
    source,
)

pytestmark = pytest.mark.usefixtures("repeatable", "traced_early")


def test_a_callback_may_work_on_the_module_in_order(stream, place):
    class Clamp(train.Callback):
        def on_step_end(self, solver):
            with solver.model.ordered() as module, torch.no_grad():
                module[0].weight.clamp_(-0.1, 0.1)
                module.zero_grad()

    def clamping(parameters):
        optimizer = optim.SGD(parameters, 0.1)
        weight = optimizer.param_groups[0]["params"][0]
        optimizer.register_step_post_hook(lambda *_: weight.data.clamp_(-0.1, 0.1))
        return optimizer

    module = mlp()
    expected = loop(place, copy.deepcopy(module), source(), clamping)
    assert_same(solve(stream, module, source(), train.SGD(0.1), callbacks=[Clamp()]), expected, 1e-12)


def halve(module):
    module[0].weight.data = module[0].weight.data / 2


def backward_of_ones_own(module):
    module[0].weight.sum().backward()
    module.zero_grad()


CHANGES = {
    "assigning": halve,
    "casting and back": lambda module: module.float().double(),
    "another backward pass": backward_of_ones_own,
    "freezing": lambda module: module[0].requires_grad_(False),
    "evaluation mode": lambda module: module[1].eval(),
    "new statistics": lambda module: setattr(module[1], "running_var", module[1].running_var * 2),
}


@pytest.mark.parametrize("where", ["between calls", "in a callback"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("graphs", ["auto", True])
def test_a_change_to_a_captured_module_takes_effect(stream, place, change, where, graphs):
    class Changing(train.Callback):
        def on_step_end(self, solver):
            if solver.iteration == 14 and where == "in a callback":
                with solver.model.ordered() as module:
                    CHANGES[change](module)

    module, batches = mlp(nn.BatchNorm1d(10)), list(source(drop_last=True, epochs=8))
    expected = loop(place, copy.deepcopy(module), batches[:14], lambda it: optim.SGD(it, 0.1))
    expected.zero_grad()
    CHANGES[change](expected)
    loop(place, expected, batches[14:], lambda it: optim.SGD(it, 0.1))
    with train.Prefetcher(batches, stream) as prefetcher, TorchModel(module, cross_entropy, stream) as model:
        solver = train.Solver(
            model, prefetcher, train.SGD(0.1), stream=stream, graphs=graphs, callbacks=[Changing()]
        )
        solver.step(14)
        solver.synchronize()
        if where == "between calls":
            CHANGES[change](module)
        solver.solve()
    assert_same(module, expected, 1e-10)


@pytest.mark.parametrize("graphs", ["auto", True])
def test_weights_that_are_swapped_out_for_an_evaluation_come_back(stream, place, graphs):
    class Swapping(train.Callback):
        def on_step_end(self, solver):
            if not solver.iteration % 8:
                old = [each.data for each in module.parameters()]
                for each in module.parameters():
                    each.data = torch.zeros_like(each)
                losses.append(solver.evaluate([tuple(map(stream.upload, next(iter(source()))))])["loss"])
                for each, values in zip(module.parameters(), old, strict=True):
                    each.data = values

    module, losses = mlp(), []
    expected = loop(place, copy.deepcopy(module), source(), lambda it: optim.SGD(it, 0.1))
    assert_same(
        solve(stream, module, source(), train.SGD(0.1), graphs=graphs, callbacks=[Swapping()]),
        expected,
        1e-12,
    )
    assert losses == pytest.approx([math.log(3)] * 3)


def test_assignments_count_when_gradients_are_ready(stream, place):
    def meddle(module):
        module[0].weight.data = module[0].weight.data * 0.9
        module[0].bias.grad = module[0].bias.grad * 2
        module[2].bias.grad = None

    class Meddling(train.Callback):
        def on_gradients_ready(self, solver):
            with solver.model.ordered() as module:
                meddle(module)

    def meddling(parameters):
        optimizer = optim.SGD(parameters, 0.1, **DECAY)
        optimizer.register_step_pre_hook(lambda *_: meddle(expected))
        return optimizer

    expected = copy.deepcopy(module := mlp())
    loop(place, expected, source(), meddling)
    assert_same(
        solve(stream, module, source(), train.SGD(0.1, **DECAY), callbacks=[Meddling()]), expected, 1e-12
    )


@pytest.mark.parametrize(
    ("change", "loss", "message"),
    [
        (lambda it: None, nn.CrossEntropyLoss(reduction="none"), r"batch's mean.*shape \(8,\)"),
        (lambda it: it.frozen.requires_grad_(), cross_entropy, "frozen.weight was frozen or absent"),
        (lambda it: it.float(), cross_entropy, "was moved, cast or resized"),
        (lambda it: setattr(it, "last", nn.Linear(6, 3)), cross_entropy, "last.weight was replaced"),
    ],
)
def test_a_step_that_would_train_wrongly_raises(stream, change, loss, message):
    model = TorchModel(Awkward().double(), loss, stream)
    change(model.module)
    with train.Prefetcher(source(), stream) as batches, pytest.raises(Exception, match=message):
        train.Solver(model, batches, train.SGD(0.1), stream=stream).solve()
