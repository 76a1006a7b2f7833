"""torch's own optimizers and schedulers in a solver give what they do in torch's loop."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

import cudabind as cb
from cudabind import train
from cudabind.torch import TorchModel, TorchOptimizer

pytestmark = pytest.mark.usefixtures("repeatable", "traced_early")

DATA = torch.randn(128, 4, dtype=torch.float64), torch.arange(128) % 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.idle, self.last = nn.Linear(4, 5), nn.Linear(2, 2), nn.Linear(5, 3)
        self.double()

    def forward(self, x):
        return self.last(self.first(x.to(self.first.weight)).tanh())


def in_groups(net):
    groups = [
        {"params": net.first.parameters(), "lr": 0.03},
        {"params": [*net.last.parameters(), *net.idle.parameters()]},
    ]
    return optim.AdamW(groups, 0.01, weight_decay=0.2)


CASES = {
    "NAdam": (lambda net: optim.NAdam(net.parameters(), 0.01), None),
    "Adagrad": (lambda net: optim.Adagrad(net.parameters()), lambda it: lr_scheduler.MultiStepLR(it, [3, 6])),
    "Adafactor": (lambda net: optim.Adafactor(net.parameters()), None),
    "groups": (in_groups, lambda it: lr_scheduler.OneCycleLR(it, [0.05, 0.02], total_steps=9)),
    "several": (
        lambda net: [optim.SGD(net.first.parameters(), 0.1, 0.9), optim.RMSprop(net.last.parameters())],
        lambda it: lr_scheduler.LambdaLR(it, lambda step: 1 / (1 + step)),
    ),
}


def by_torch(net, make, scheduler, clip=None):
    optimizers = made if isinstance(made := make(net), list) else [made]
    schedulers, rates = [scheduler(each) for each in optimizers if scheduler], []
    for x, y in zip(*(field.split(16) for field in DATA), strict=True):
        net.zero_grad()
        cross_entropy(net(x), y).backward()
        if clip:
            nn.utils.clip_grad_norm_(net.parameters(), clip)
        rates.append(optimizers[0].param_groups[0]["lr"])
        for each in (*optimizers, *schedulers):
            each.step()
    return net.state_dict(), rates


def fit(net, optimizer, devices, iter_size=1, **settings):
    settings |= {"batch_size": 16 // iter_size, "iter_size": iter_size, "shuffle": False, "epochs": 1}
    with train.fit(
        lambda it: TorchModel(copy.deepcopy(net), cross_entropy, it.stream),
        DATA,
        optimizer,
        devices,
        **settings,
    ) as fitted:
        weights = {name: each.cpu().clone() for name, each in fitted.model.module.state_dict().items()}
        return weights, [step.rate for step in fitted.history.steps]


@pytest.mark.parametrize(("workers", "iter_size", "clip"), [(1, 1, None), (2, 2, 0.1)])
@pytest.mark.parametrize("name", CASES)
def test_it_equals_torchs_loop_through_a_snapshot(team, tmp_path, name, workers, iter_size, clip):
    net, optimizer, rates = Net(), TorchOptimizer(*CASES[name], clip_norm=clip), []
    for max_iter in (5, 8):
        settings = {"max_iter": max_iter, "callbacks": [train.Snapshots(tmp_path, resume=True)]}
        weights, more = fit(net, optimizer, team(workers), iter_size, **settings)
        rates += more
    expected, expected_rates = by_torch(net, *CASES[name], clip)
    torch.testing.assert_close(weights, expected)
    assert rates == pytest.approx(expected_rates)


@pytest.mark.crews("stand-in", "threads")
def test_it_works_through_nccl(threaded):
    def work(devices):
        optimizer = TorchOptimizer(*CASES["groups"])
        weights, _ = fit(net := Net(), optimizer, devices, exchange=train.AverageGradients(bucket_bytes=1))
        torch.testing.assert_close(weights, by_torch(net, *CASES["groups"])[0])

    threaded(2, work)


def test_it_steps_a_bfloat16_modules_masters(team):
    net, ours = Net().bfloat16(), TorchOptimizer(lambda net: optim.AdamW(net.parameters(), 1e-3))
    trained = fit(net, ours, team(1))[0]
    torch.testing.assert_close(trained, fit(net, train.AdamW(1e-3), team(1))[0])
    assert not torch.equal(trained["last.bias"], net.last.bias)


def test_a_step_that_is_not_finite_changes_no_weight(stream):
    net, batch = Net(), tuple(map(stream.upload, (DATA[0] * torch.inf, DATA[1])))
    before = copy.deepcopy(net.state_dict())
    with TorchModel(net, cross_entropy, stream) as model, pytest.raises(cb.NonFiniteGradient):
        train.Solver(model, [batch], TorchOptimizer(*CASES["NAdam"]), stream=stream).solve()
    torch.testing.assert_close(net.cpu().state_dict(), before, rtol=0, atol=0)


def test_a_callback_may_change_a_groups_rate(team):
    def halt(solver):
        for group in TorchOptimizer.optimizers_of(solver)[0].param_groups:
            group["lr"] = 0.0

    (callback := train.Callback()).on_step_end = halt
    net, optimizer = Net(), TorchOptimizer(in_groups)
    torch.testing.assert_close(
        fit(net, optimizer, team(1), callbacks=[callback])[0], fit(net, optimizer, team(1), max_iter=1)[0]
    )
    with pytest.raises(ValueError, match=r"changed 'group 0.lr', but runs on rank 0 alone"):
        fit(net, optimizer, team(2), callbacks=[callback])


OTHER = Net()
REFUSED = {
    "splits the optimizer's state": (CASES["NAdam"], train.ShardedUpdate()),
    "lets it differ between ranks": (CASES["NAdam"], train.AverageParameters()),
    "use AverageGradients": (CASES["NAdam"], train.EncodedUpdates()),
    "LBFGS runs the model again": ([lambda net: optim.LBFGS(net.parameters())], None),
    "not the model's": ([lambda net: optim.SGD(OTHER.parameters())], None),
    "must return a torch optimizer": ([lambda net: None], None),
    "not ReduceLROnPlateau": ([in_groups, lr_scheduler.ReduceLROnPlateau], None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_it_cannot_serve_is_refused(team, message):
    arguments, exchange = REFUSED[message]
    with pytest.raises((TypeError, ValueError), match=message):
        fit(Net(), TorchOptimizer(*arguments), team(2), exchange=exchange)


def test_a_snapshot_of_another_optimizer_is_refused(team, tmp_path):
    fit(Net(), TorchOptimizer(*CASES["NAdam"]), team(1), max_iter=2, callbacks=[train.Snapshots(tmp_path)])
    with pytest.raises(cb.SnapshotError, match="torch.NAdam, not torch.AdamW"):
        fit(Net(), TorchOptimizer(in_groups), team(1), callbacks=[train.Snapshots(tmp_path, resume=True)])


@pytest.mark.parametrize(
    ("scheduler", "factor"), [(None, 1), (lambda it: lr_scheduler.StepLR(it, 2, 0.5), 0.25)]
)
def test_a_resumed_run_has_the_rate_that_it_is_given(team, tmp_path, scheduler, factor):
    for lr, max_iter in ((0.1, 4), (0.001, 5)):
        optimizer = TorchOptimizer(lambda net, lr=lr: optim.SGD(net.parameters(), lr, 0.9), scheduler)
        rates = fit(
            Net(), optimizer, team(1), max_iter=max_iter, callbacks=[train.Snapshots(tmp_path, resume=True)]
        )[1]
    assert rates == [pytest.approx(0.001 * factor)]


def test_one_module_for_several_workers_is_refused(team):
    net = Net()
    with pytest.raises(ValueError, match="given the same module"):
        train.fit(
            lambda it: TorchModel(net, cross_entropy, it.stream), DATA, train.SGD(0.1), team(2), batch_size=16
        )
