"""bfloat16 and float16 modules with float32 masters, and loss scaling."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import cudabind as cb
from cudabind import train
from cudabind.torch import TorchModel, state_dict
from support.torch_programs import pairs

pytestmark = [pytest.mark.usefixtures("repeatable", "traced_early"), pytest.mark.checked]

BATCHES = pairs(4) * 4


class Mixed(nn.Module):
    def __init__(self, *dtypes):
        super().__init__()
        layers = nn.Linear(6, 9), nn.Linear(9, 9), nn.Linear(9, 3)
        self.layers = nn.ModuleList(layer.to(dtype) for layer, dtype in zip(layers, dtypes * 3, strict=False))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x.tanh().to(layer.weight.dtype))
        return x.float()


def by_hand(place, module, lr, batches=BATCHES, scale=1.0, after_step=None):
    """Returns the masters, and leaves their roundings in the module."""
    weights = dict(module.to(place).named_parameters())
    masters = {name: each.detach().float().clone() for name, each in weights.items()}
    for x, y in batches:
        module.zero_grad()
        (cross_entropy(module(x.to(place)), y.to(place)) * scale).backward()
        for name, each in weights.items():
            masters[name] -= lr * (each.grad.float() / scale)
            if after_step:
                after_step(masters[name], each.dtype)
            each.data.copy_(masters[name])
    return {name: each.cpu() for name, each in masters.items()}


def solve(stream, module, lr, batches=BATCHES, resume=None, **settings):
    with (
        train.Prefetcher(batches, stream) as prefetcher,
        TorchModel(module, cross_entropy, stream, autocast=settings.pop("autocast", None)) as model,
        train.Solver(model, prefetcher, train.SGD(lr), stream=stream, **settings) as solver,
    ):
        if resume:
            solver.restore(resume)
        solver.solve()
        return solver.snapshot(), solver.replaying


def masters_in(snapshot):
    return {name: torch.from_numpy(each) for name, each in snapshot.weights.items()}


@pytest.mark.parametrize(
    "dtypes", [[torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32, torch.float16]], ids=str
)
def test_updates_too_small_for_the_modules_dtype_add_up_in_the_masters(stream, place, dtypes):
    expected = copy.deepcopy(module := Mixed(*dtypes))
    start = module.layers[0].weight.detach().float().clone()
    masters = by_hand(place, expected, 1e-3, scale=2.0**16 if torch.float16 in dtypes else 1)
    snapshot, replayed = solve(stream, module, 1e-3)
    assert replayed
    torch.testing.assert_close(masters_in(snapshot), masters, rtol=0, atol=2e-6)
    assert (masters["layers.0.weight"] - start).abs().max() > 1e-4
    torch.testing.assert_close(module.state_dict(), expected.state_dict())
    torch.testing.assert_close(state_dict(snapshot), module.cpu().state_dict(), rtol=0, atol=0)


def test_what_a_callback_writes_replaces_the_master(stream, place):
    def clamp(master, dtype):
        master.copy_(torch.where(master.to(dtype).abs() > 0.25, master.clamp(-0.25, 0.25), master))

    expected = copy.deepcopy(module := Mixed(torch.bfloat16))
    masters = by_hand(place, expected, 0.1, after_step=clamp)
    callback = train.Callback()
    callback.on_step_end = lambda _: [each.data.clamp_(-0.25, 0.25) for each in module.parameters()]
    torch.testing.assert_close(
        masters_in(solve(stream, module, 0.1, callbacks=[callback])[0]), masters, rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("write", [lambda it: it.data.mul_(0.5), torch.no_grad()(lambda it: it.mul_(0.5))])
def test_a_weight_that_forward_writes_is_still_updated(stream, write):
    class Shrinking(nn.Linear):
        def forward(self, x):
            write(self.bias)
            return super().forward(x.to(self.bias))

    expected = copy.deepcopy(module := Shrinking(6, 3).bfloat16()).float()
    solve(stream, expected, 0.5)
    assert solve(stream, module, 0.5)[1]
    torch.testing.assert_close(module.bias.float(), expected.bias, rtol=0, atol=3e-3)


def test_a_run_resumes_with_its_masters_and_its_scale(stream):
    modules = [copy.deepcopy(first := Mixed(torch.float16)), copy.deepcopy(first), Mixed(torch.float16)]
    batches = [(x * 1000, y) for x, y in BATCHES]
    whole, half = (
        solve(stream, modules[0], 0.1, batches)[0],
        solve(stream, modules[1], 0.1, batches, max_iter=7)[0],
    )
    resumed = solve(stream, modules[2], 0.1, batches, half)[0]
    torch.testing.assert_close(masters_in(resumed), masters_in(whole), rtol=0, atol=0)
    torch.testing.assert_close(modules[2].state_dict(), modules[0].state_dict(), rtol=0, atol=0)


def test_float16_autocast_skips_and_rescales_as_torchs_scaler_does(stream, place):
    batches, history = [(x * 300, y) for x, y in BATCHES], train.History()
    expected = copy.deepcopy(module := nn.Linear(6, 3)).to(place)
    optimizer, scaler, skipped = torch.optim.SGD(expected.parameters(), 1e-4), torch.amp.GradScaler(place), []
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast(place, torch.float16):
            loss = cross_entropy(expected(x.to(place)), y.to(place))
        before = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        skipped.append(scaler.get_scale() < before)
    solve(stream, module, 1e-4, batches, autocast=torch.float16, callbacks=[history])
    assert [step.skipped for step in history.steps] == skipped
    assert 0 < sum(skipped) < len(skipped)
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


def test_a_gradient_that_no_scale_makes_finite_still_raises(stream):
    with pytest.warns(RuntimeWarning, match="not finite"), pytest.raises(cb.NonFiniteGradient):
        solve(
            stream, nn.Linear(6, 3), 0.1, [(x * torch.nan, y) for x, y in BATCHES * 3], autocast=torch.float16
        )


@pytest.mark.parametrize(
    "exchange", [train.AverageGradients(bucket_bytes=1), train.ShardedUpdate()], ids=repr
)
def test_ranks_start_from_rank_0s_weights_and_stay_alike(team, place, exchange):
    modules = [Mixed(torch.bfloat16) for _ in range(2)]
    by_hand(place, expected := copy.deepcopy(modules[0]), 0.05)
    train.fit(
        lambda worker: TorchModel(modules[worker.rank], cross_entropy, worker.stream),
        *(lambda _: BATCHES, train.SGD(0.05), team(2)),
        exchange=exchange,
    ).close()
    for module in modules:
        torch.testing.assert_close(module.state_dict(), expected.state_dict())
