"""TorchModel beside torch's own loop. Host devices go with CPU torch."""

import copy
import gc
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


@pytest.fixture
def place(device):
    return "cuda" if device.kind == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def source(shape=(6,), dtype="float64", epochs=6, **settings):
    """Four batches an epoch, of which the last is short."""
    random = np.random.default_rng(0)
    arrays = random.normal(size=(29, *shape)).astype(dtype), random.integers(0, 3, 29)
    return train.ArraySource(arrays, 8, shuffle=True, epochs=epochs, **settings)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 10), *middle, nn.Tanh(), nn.Linear(10, 3)).double()


def solve(stream, module, batches, optimizer, loss=cross_entropy, graphs=True, callbacks=(), **settings):
    with (
        train.Prefetcher(batches, stream) as prefetcher,
        TorchModel(module, loss, stream, **{"seed": 5} | settings) as model,
        train.Solver(
            model, prefetcher, optimizer, stream=stream, graphs=graphs, callbacks=callbacks
        ) as solver,
    ):
        solver.solve()
    return module


def loop(place, module, batches, make_optimizer, loss=cross_entropy, clip=None, autocast=None, schedule=None):
    optimizer = make_optimizer(module.to(place).parameters())
    schedule = schedule and schedule(optimizer)
    torch.manual_seed(5)
    for batch in batches:
        x, y = (torch.from_numpy(array).to(place) for array in batch)
        optimizer.zero_grad()
        with torch.autocast(place, autocast, enabled=bool(autocast)):
            value = loss(module(x), y)
        value.backward()
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
        if schedule:
            schedule.step()
    return module


def assert_same(first, second, atol=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=atol)


DECAY = {"weight_decay": 0.1}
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


class Awkward(nn.Module):
    """Batch norm, dropout, and frozen, unused, tied, scalar and empty weights."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.first, self.tied, self.unused, self.last = (nn.Linear(6, n) for n in (6, 6, 2, 3))
        self.tied.weight = self.first.weight
        self.norm, self.dropout = nn.BatchNorm1d(6), nn.Dropout(0.3)
        self.gain, self.nothing = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0))

    def forward(self, x):
        hidden = self.dropout(self.norm(self.first(self.frozen(x))).relu())
        return self.last(self.tied(hidden)) * self.gain


class Assigning(nn.Linear):
    """Changes its state by assignment, which a graph would not repeat."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("mean", torch.zeros(6))
        for name in ("passes", "earlier", "total"):
            self.register_buffer(name, torch.zeros(()))
        self.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(dim=0)
        self.earlier, self.passes = self.passes, self.passes + 1
        self.total.data = self.total + self.earlier
        self.teacher.data = 0.9 * self.teacher + 0.1 * self.bias.data
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
        return super().forward(x - self.mean)


class Remembering(nn.Linear):
    """Has a buffer whose shape follows the batch's, and a sparse one."""

    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("last", torch.zeros(1, 6))
        self.register_buffer("links", torch.eye(2).to_sparse(), persistent=False)

    def forward(self, x):
        output, self.last = super().forward(x + self.last.mean(dim=0)), x * 2
        return output


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x.view(-1, 3, 2))[0][:, -1]


def convolutional():
    layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(3, 3, 3, padding=1)
    module = nn.Sequential(*layers, nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(9, 3))
    return module.to(memory_format=torch.channels_last)


def transformer():
    block = nn.TransformerEncoderLayer(2, 1, 8, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 2)), block, nn.Flatten(), nn.Linear(6, 3))


def many_and_large():
    """More parameters than one launch adds, and one that autograd adds."""
    small = [nn.Linear(6, 6) for _ in range(20)]
    return nn.Sequential(*small, nn.Linear(6, 1100), nn.Linear(1100, 1000), nn.Tanh(), nn.Linear(1000, 3))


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
def test_a_change_to_a_captured_module_takes_effect(stream, place, change, where):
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
        solver = train.Solver(model, prefetcher, train.SGD(0.1), stream=stream, callbacks=[Changing()])
        solver.step(14)
        solver.synchronize()
        if where == "between calls":
            CHANGES[change](module)
        solver.solve()
    assert_same(module, expected, 1e-10)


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
        solver = train.Solver(model, batches, train.SGD(0.1), stream=stream)
        with pytest.raises(cb.CaptureError, match=r"test_torch_model.py:\d+: lambda x: .*\n.*graphs=False"):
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


def sharing_memory():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    module[1].weight = nn.Parameter(module[0].weight.T)
    return module


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (lambda: mlp().bfloat16(), {}, "0.weight is torch.bfloat16.*autocast"),
        (lambda: mlp().requires_grad_(False), {}, "no parameter that requires"),
        (lambda: nn.LazyLinear(3), {}, "weight has no values yet"),
        (sharing_memory, {}, "0.weight and 1.weight share memory"),
        (mlp, {"autocast": torch.float16}, "no loss scaling"),
        (mlp, {"loss": nn.CrossEntropyLoss}, "loss must be a function"),
        (mlp, {"lr_mult": {"bias": 2}}, "matches none of: 0.weight"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(stream, build, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TorchModel(build(), stream=stream, **{"loss": cross_entropy} | settings)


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
