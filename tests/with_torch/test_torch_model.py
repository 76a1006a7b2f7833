"""TorchModel beside torch's own loop. Host devices go with CPU torch."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy

import cudabind as cb
from cudabind import train
from cudabind.torch import TorchModel
from cudabind.train import schedules
from support.torch_modules import (
    DECAY,
    Assigning,
    Awkward,
    Recurrent,
    Remembering,
    assert_same,
    convolutional,
    loop,
    many_and_large,
    mlp,
    solve,
    source,
    transformer,
)

pytestmark = pytest.mark.usefixtures("repeatable", "traced_early")


RULES = {
    train.SGD(0.1, 0.9, **DECAY): lambda it: optim.SGD(it, 0.1, 0.9, **DECAY),
    train.Nesterov(0.1, **DECAY): lambda it: optim.SGD(it, 0.1, 0.9, nesterov=True, **DECAY),
    train.AdaGrad(0.1, **DECAY): lambda it: optim.Adagrad(it, 0.1, eps=1e-8, **DECAY),
    train.RMSProp(0.01, **DECAY): lambda it: optim.RMSprop(it, 0.01, **DECAY),
    train.AdaDelta(**DECAY): lambda it: optim.Adadelta(it, **DECAY),
    # Caffe and torch add eps at different places.
    train.Adam(0.01, eps=1e-20, **DECAY): lambda it: optim.Adam(it, 0.01, eps=1e-20, **DECAY),
    train.AdamW(0.01, eps=1e-3): lambda it: optim.AdamW(it, 0.01, eps=1e-3),
}


@pytest.mark.parametrize("ours", RULES, ids=lambda it: type(it).__name__)
def test_a_rule_matches_torchs(stream, place, ours):
    module = mlp()
    expected = loop(place, copy.deepcopy(module), source(), RULES[ours])
    assert_same(solve(stream, module, source(), ours), expected, 1e-11)


def test_clipping_matches_torchs(stream, place):
    module = mlp()
    expected = loop(place, copy.deepcopy(module), source(), lambda it: optim.SGD(it, 0.1), clip=0.5)
    assert_same(solve(stream, module, source(), train.SGD(0.1, clip_norm=0.5)), expected, 1e-5)


SCHEDULES = {
    schedules.Step(0.1, 0.5, 5): lambda it: optim.lr_scheduler.StepLR(it, 5, 0.5),
    schedules.Exp(0.1, 0.9): lambda it: optim.lr_scheduler.ExponentialLR(it, 0.9),
    schedules.MultiStep(0.1, 0.5, [2, 9]): lambda it: optim.lr_scheduler.MultiStepLR(it, [2, 9], 0.5),
    schedules.Poly(0.1, 2, 20): lambda it: optim.lr_scheduler.PolynomialLR(it, 20, 2),
    schedules.Cosine(0.1, 24, final_lr=0.01): lambda it: optim.lr_scheduler.CosineAnnealingLR(it, 24, 0.01),
    schedules.Warmup(0.1, 7, start=0.2): lambda it: optim.lr_scheduler.LinearLR(it, 0.2, 1, 7),
}


@pytest.mark.parametrize("ours", SCHEDULES, ids=lambda it: type(it).__name__)
def test_a_schedule_matches_torchs(stream, place, ours):
    module = mlp()
    expected = loop(
        place, copy.deepcopy(module), source(), lambda it: optim.SGD(it, 0.1), schedule=SCHEDULES[ours]
    )
    assert_same(solve(stream, module, source(), train.SGD(ours)), expected, 1e-12)


MODULES = [Awkward, Assigning, Remembering, Recurrent, convolutional, transformer, many_and_large]


@pytest.mark.parametrize("build", MODULES)
def test_a_module_trains_as_in_torch_with_and_without_graphs(stream, place, build):
    module, sgd = build().double(), train.SGD(0.02, 0.9, **DECAY)
    expected = loop(place, copy.deepcopy(module), source(), lambda it: optim.SGD(it, 0.02, 0.9, **DECAY))
    eager = solve(stream, copy.deepcopy(module), source(), sgd, graphs=False)
    assert_same(eager, expected, 1e-10)
    assert_same(solve(stream, module, source(), sgd), eager)


def test_bfloat16_autocast(stream, place):
    module, batches, bfloat16 = mlp(nn.BatchNorm1d(10)).float(), source(dtype="float32"), torch.bfloat16
    expected = loop(place, copy.deepcopy(module), batches, lambda it: optim.SGD(it, 2**-4), autocast=bfloat16)
    exact = solve(stream, copy.deepcopy(module), batches, train.SGD(2**-4))
    assert_same(solve(stream, module, batches, train.SGD(2**-4), autocast=bfloat16), expected, 1e-6)
    assert 1e-5 < (module[0].weight - exact[0].weight).abs().max() < 1e-2


def test_accumulation_gives_the_weights_of_the_larger_batch(stream, place):
    module, arrays = mlp(), next(iter(train.ArraySource(source()._arrays, 29)))
    expected = loop(place, copy.deepcopy(module), [arrays] * 6, lambda it: optim.AdamW(it, 0.01))
    with train.Prefetcher(source(), stream) as batches, TorchModel(module, cross_entropy, stream) as model:
        train.Solver(model, batches, train.AdamW(0.01), stream=stream, iter_size=4).solve()
    assert_same(module, expected, 1e-11)


def test_a_module_may_compute_its_own_loss_and_a_loss_may_learn(stream):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.heat = nn.Parameter(torch.ones((), dtype=torch.float64))

        def forward(self, logits, labels):
            return cross_entropy(logits / self.heat, labels)

    class Whole(nn.ModuleList):
        def forward(self, x, labels):
            return {"loss": self[1](self[0](x), labels)}

    apart = Whole([mlp(), Tempered()])
    whole = solve(stream, copy.deepcopy(apart), source(), train.SGD(0.1), loss=None)
    solve(stream, apart[0], source(), train.SGD(0.1), loss=apart[1])
    assert_same(apart, whole)
    assert whole[1].heat != 1


def test_sparse_gradients_are_added(stream):
    words, labels = np.arange(16) % 5, np.arange(16) % 3
    dense, sparse = (nn.Embedding(9, 3, sparse=it, _weight=torch.ones(9, 3)) for it in (False, True))
    for module in (dense, sparse):
        solve(stream, module, train.ArraySource((words, labels), 8, epochs=3), train.SGD(0.1), graphs=False)
    assert_same(sparse, dense, 1e-6)
    assert (dense.weight[:5] != 1).any()


def test_parameters_are_views_and_the_module_is_ordinary_afterwards(stream, place):
    module = convolutional().double()
    with train.Prefetcher(source(), stream) as batches, TorchModel(module, cross_entropy, stream) as model:
        train.Solver(model, batches, train.SGD(0.1), stream=stream).solve()
        for name, parameter in module.named_parameters():
            assert parameter.data_ptr() == model.parameters.weight(name).ptr
            assert parameter.grad.data_ptr() == model.parameters.grad(name).ptr
        torch.save(module.state_dict(), saved := io.BytesIO())
    assert module[1].weight.is_contiguous(memory_format=torch.channels_last)
    assert all(parameter.grad is None for parameter in module.parameters())
    loaded = convolutional().double().to(place)
    loaded.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert_same(*(loop(place, it, source(), lambda it: optim.SGD(it, 0.1)) for it in (module, loaded)))
    with pytest.raises(cb.Closed, match="TorchModel"):
        model.forward_backward(stream, ())


def test_a_module_that_has_been_used_on_another_stream_is_captured(stream, place):
    module = mlp().to(place)
    kept = module(torch.ones(2, 6, dtype=torch.float64, device=place)).sum()
    kept.backward(retain_graph=True)
    expected = solve(stream, copy.deepcopy(module), source(), train.SGD(0.1), graphs=False)
    assert_same(solve(stream, module, source(), train.SGD(0.1)), expected)


def test_evaluation_matches_torch_and_leaves_training_alone(stream, place):
    def accuracy(logits, labels):
        return (logits.argmax(dim=1) == labels).double().mean()

    module, history = Awkward().double(), train.History()
    module.frozen.eval()
    expected = solve(stream, copy.deepcopy(module), source(), train.SGD(0.1))
    with train.Prefetcher(source(), stream) as tests:
        callbacks = [train.Evaluate(tests, 2), history]
        solve(stream, module, source(), train.SGD(0.1), callbacks=callbacks, metrics={"accuracy": accuracy})
    assert_same(module, expected)
    assert (module.norm.training, module.frozen.training) == (True, False)
    x, y = (torch.from_numpy(array).to(place) for array in source()._arrays)
    logits = module.eval()(x)
    wanted = {"loss": cross_entropy(logits, y).item(), "accuracy": accuracy(logits, y).item()}
    assert history.metrics[24] == pytest.approx(wanted)


def test_batch_norm_that_has_taken_in_a_nan_is_raised_and_not_only_warned_of(stream):
    batches = list(source())
    batches[7][0][0, 0] = np.nan
    with train.Prefetcher(batches, stream) as prefetcher:
        model = TorchModel(mlp(nn.BatchNorm1d(10)), cross_entropy, stream)
        with pytest.raises(cb.NonFiniteGradient, match="iteration 7.*'1.running_mean' now holds NaN"):
            train.Solver(model, prefetcher, train.SGD(0.1), stream=stream, nonfinite="warn").solve()
    assert model.module[0].weight.isfinite().all()


def test_torchs_own_generator_is_left_alone(stream, place):
    module = Awkward().double()
    torch.manual_seed(1)
    expected = torch.rand(3, device=place)
    torch.manual_seed(1)
    solve(stream, module, source(), train.SGD(0.1))
    assert torch.equal(torch.rand(3, device=place), expected)


def test_workers_match_one_worker_on_the_combined_batch(stream, team):
    modules = [Awkward().double() for _ in range(2)]
    for module in modules:
        module.norm = module.dropout = nn.Identity()
    expected = solve(stream, copy.deepcopy(modules[0]), source(), train.AdamW(0.01))

    def work(worker):
        share = train.ArraySource(source()._arrays, 4, True, 0, worker.rank, worker.size, 6)
        with (
            train.Prefetcher(share, worker.stream) as batches,
            TorchModel(modules[worker.rank], cross_entropy, worker.stream) as model,
        ):
            train.Solver(model, batches, train.AdamW(0.01), stream=worker.stream, comm=worker.comm).solve()

    train.run_workers(team(2), work)
    assert_same(modules[0], expected, 1e-10)
    assert_same(modules[1], modules[0])


def sharing_memory():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    module[1].weight = nn.Parameter(module[0].weight.T)
    return module


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (
            lambda: mlp(nn.Linear(10, 10)).append(nn.Linear(3, 3)),
            {},
            "all float64.*4.weight is torch.float32",
        ),
        (lambda: mlp().requires_grad_(False), {}, "no parameter that requires"),
        (lambda: nn.LazyLinear(3), {}, "weight has no values yet"),
        (sharing_memory, {}, "0.weight and 1.weight share memory"),
        (mlp, {"autocast": torch.int8}, "autocast must be"),
        (mlp, {"loss": nn.CrossEntropyLoss}, "loss must be a function"),
        (mlp, {"lr_mult": {"bias": 2}}, "matches none of: 0.weight"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(stream, build, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchModel(build(), stream=stream, **{"loss": cross_entropy} | settings)
