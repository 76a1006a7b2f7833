"""Under default settings a step does what the plain loop does, and is replayed where that is the same."""

import collections
import copy
import functools
import gc
import itertools
import logging
import os
import random
import re
import threading
import time
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.utils import is_torchdynamo_compiling

from cudabind import train
from cudabind.torch import TorchModel
from cudabind.torch.replay import guards, tracing
from support import torch_programs as programs
from support.repeats import counting_repeats, let_uploads_arrive
from support.torch_programs import CONFIG, LOG, LR, Net, assert_close, long_run, loop, pairs, replays

pytestmark = pytest.mark.usefixtures("repeatable")

STEPS = 8  # two to warm up, and for each of two batches one that is seen and two that are replayed


def trained_alike(stream, place, make, steps=STEPS, before_step=None, batches=None):
    """Return the solver's status and its replays, having compared its weights with the loop's."""
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(make())
    batches = batches or pairs()
    expected, logged = loop(place, modules[0], batches, steps, before_step), len(LOG)
    with long_run(stream, modules[1], batches) as solver:
        replayed, status = replays(solver, steps, before_step), solver.replay_status
    assert_close(modules[1], expected)
    assert len(LOG) == logged
    return status, replayed


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -CONFIG.scale * gradient


class Logged(Reversed):
    @staticmethod
    def backward(ctx, gradient):
        LOG.append(1)
        return gradient


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[None])[0][0]


def with_attribute(extra, **attributes):
    net = Net(extra)
    for name, value in attributes.items():
        setattr(net, name, value)
    return net


def hooked(register):
    net = Net()
    register(net)
    return net


def halving_input(net, inputs):
    inputs[0].div_(2)


def adding_to_gain(net, inputs):
    net.gain += 0.1


REPLAYED = {
    "plain": Net,
    "dropout": lambda: Net(middle=nn.Dropout(0.3)),
    "batch norm": lambda: Net(middle=nn.BatchNorm1d(8)),
    "spectral norm": lambda: Net(middle=nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "attention": lambda: Net(middle=nn.TransformerEncoderLayer(8, 2, 8)),
    "a buffer that counts": lambda: hooked(lambda it: it.register_forward_pre_hook(adding_to_gain)),
    "noise on the device": lambda: Net(lambda net, out: out + torch.randn(out.shape, device=out.device)),
    "a NumPy scalar": lambda: with_attribute(lambda net, out: out * net.scale, scale=1 / np.sqrt(2)),
    "NumPy's root": lambda: Net(lambda net, out: out / np.sqrt(3)),
    "a function of one's own": lambda: Net(lambda net, out: Reversed.apply(out)),
    "a batch changed in place": lambda: hooked(lambda it: it.register_forward_pre_hook(halving_input)),
    "a pure hook": lambda: hooked(lambda net: net.last.register_forward_hook(lambda *args: args[2] * 2)),
    "compiled": lambda: Net(middle=torch.compile(nn.Linear(8, 8), backend="aot_eager")),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_a_step_that_depends_on_nothing_else_is_replayed(stream, place, name):
    status, replayed = trained_alike(stream, place, REPLAYED[name])
    assert status == "Steps are replayed as graphs."
    assert replayed == [False] * 4 + [True] * 4


def counting(net, out):
    net.count += 1
    return out * min(1, net.count / 6)


def carrying(net, out):
    out, net.carried = out + (0 if net.carried is None else net.carried), out.detach()
    return out


def keeping(net, out):
    net.carried = out.detach()
    return out


def assigning(net, out):
    net.gain = net.gain * 0.9
    return out


def repointing(net, out):
    net.gain.data = net.gain.data * 0.9
    return out


def counting_globally(net, out):
    programs.SCALE *= 0.9
    return out * programs.SCALE


def with_a_tensor_hook(net, out):
    out.register_hook(lambda gradient: LOG.append(1))
    return out


def only_untraced(net, out):
    if not torch.compiler.is_compiling():
        LOG.append(1)
    return out


def only_untraced_by(asking):
    return lambda: Net(lambda net, out: out if asking() else LOG.append(1) or out)


@torch.compiler.assume_constant_result
def calls_so_far():
    LOG.append(1)
    return len(LOG)


def hook_on_node(net, kind):
    net.node = torch.autograd.graph.get_gradient_edge(net.last.bias).node
    return getattr(net.node, kind)(lambda *_: LOG.append(1))


def closing_over():
    calls = 0

    def extra(net, out):
        nonlocal calls
        calls += 1
        return out / calls

    return Net(extra)


def drawing(source, draw):
    return Net(lambda net, out: out * draw(source))


@torch.library.custom_op("cudabind_tests::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    LOG.append(1)
    return x.clone()


logged.register_fake(torch.empty_like)


@functools.lru_cache(maxsize=1)
def ramp(length, device):
    return torch.arange(length, device=device)


EAGER = {
    "a cache": (lambda: Net(lambda net, out: out + ramp(3, out.device)), r"ramp has a cache.*replay.py:\d+"),
    "the environment": (lambda: Net(lambda net, out: out * len(os.getenv("UNSET", "1"))), "environment"),
    "a draw on the CPU by name": (lambda: Net(lambda net, out: out * torch.rand((), device="cpu")), "host"),
    "a distribution that checks its arguments": (
        lambda: Net(lambda net, out: torch.distributions.Normal(out, 1).rsample()),
        "guard",
    ),
    "a counter": (lambda: Net(counting), r"changes Python state, at .*replay.py:\d+: net.count \+= 1"),
    "a carried tensor": (lambda: Net(carrying), "changes Python state"),
    "a kept tensor": (lambda: Net(keeping), "changes Python state"),
    "an assigned buffer": (lambda: Net(assigning), "changes Python state"),
    "assigned data": (lambda: Net(repointing), "other memory|cannot be guarded"),
    "a global": (lambda: Net(counting_globally), "changes Python state"),
    "a closure": (closing_over, "changes Python state"),
    "a list": (lambda: Net(lambda net, out: LOG.append(1) or out), "changes Python state"),
    "a deque": (lambda: drawing(collections.deque(range(1, 99)), lambda it: 1 / it.popleft()), "Python"),
    "an iterator": (lambda: drawing(itertools.count(1), lambda it: 1 / next(it)), "Python"),
    "a list's iterator": (lambda: drawing(iter(list(range(1, 99))), lambda it: 1 / next(it)), "Python"),
    "a generator": (lambda: drawing((1 / n for n in range(1, 99)), next), "Python"),
    "random": (lambda: Net(lambda net, out: out * random.random()), "random generator"),
    "random.gauss": (lambda: Net(lambda net, out: out * random.gauss(1, 0.1)), "Python"),
    "random.choice": (lambda: Net(lambda net, out: out * random.choice([1, 2, 3])), "Python"),
    "a Random": (lambda: drawing(random.Random(0), lambda it: it.random()), "Python"),
    "np.random.rand": (lambda: Net(lambda net, out: out * np.random.rand()), r"replay.py:\d+"),
    "np.random.beta": (lambda: Net(lambda net, out: out * float(np.random.beta(1, 1))), r"replay.py:\d+"),
    "a Generator": (lambda: drawing(np.random.default_rng(0), lambda it: it.random()), "Python"),
    "a mask from the CPU": (
        lambda: Net(lambda net, out: out * (torch.rand(out.shape) > 0.3).to(out.device)),
        r"draws on the host \(rand\), at .*replay.py:\d+",
    ),
    "a number from the CPU": (lambda: Net(lambda net, out: out * torch.rand(())), "draws on the host"),
    "layer drop": (lambda: Net(lambda net, out: out if torch.rand([]) < 0.5 else -out), r"replay.py:\d+"),
    "the clock": (lambda: Net(lambda net, out: out * (time.time() > 0)), r"replay.py:\d+"),
    "item": (lambda: Net(lambda net, out: out / out.abs().max().item()), "result of the device's"),
    "a mask as an index": (lambda: Net(lambda net, out: out + out[out > 0].sum()), "result of the device's"),
    "a copy to the CPU": (lambda: Net(lambda net, out: out.cpu().to(out.device)), "result of the device's"),
    "a list as an index": (lambda: Net(lambda net, out: out[:, [2, 0, 1]]), "copies Python values"),
    "a literal": (lambda: Net(lambda net, out: out * out.new_tensor([1, 2, 3])), "copies Python values"),
    "printing": (lambda: Net(lambda net, out: print(end="") or out), r"replay.py:\d+"),
    "logging": (lambda: Net(lambda net, out: logging.getLogger().debug("") or out), r"replay.py:\d+"),
    "a cumulative batch norm": (lambda: Net(middle=nn.BatchNorm1d(8, momentum=None)), "device's|guarded"),
    "a tensor's hook": (lambda: Net(with_a_tensor_hook), "hook|Python"),
    "a parameter's hook": (lambda: hooked(lambda it: it.last.bias.register_hook(LOG.append)), "hook"),
    "a module's backward hook": (
        lambda: hooked(lambda it: it.last.register_full_backward_hook(lambda *_: LOG.append(1))),
        "hook|Python",
    ),
    "a backward of one's own": (lambda: Net(lambda net, out: Logged.apply(out)), "Python"),
    "an operator of one's own": (lambda: Net(lambda net, out: out + logged(out.detach())), "calls logged"),
    "asking whether it is traced": (lambda: Net(only_untraced), "otherwise when traced"),
    "asking by another name": (only_untraced_by(torch.compiler.is_dynamo_compiling), "otherwise when traced"),
    "asking through a library": (only_untraced_by(is_torchdynamo_compiling), "otherwise when traced"),
    "a result assumed constant": (
        lambda: Net(lambda net, out: out / calls_so_far()),
        "calls_so_far is assumed",
    ),
    "a checkpoint that logs": (
        lambda: Net(
            lambda net, out: checkpoint(lambda x: LOG.append(1) or x.sin(), out, use_reentrant=False)
        ),
        "Python",
    ),
}


@pytest.mark.parametrize("name", EAGER)
def test_a_step_with_an_effect_outside_the_device_runs_eagerly_and_says_why(stream, place, name, monkeypatch):
    # Any use of torch.compile turns these checks off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    make, cause = EAGER[name]
    status, replayed = trained_alike(stream, place, make)
    assert not any(replayed)
    assert re.search(f"^Steps run eagerly, because .*({cause})", status), status


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(middle=Recurrent(8, 8)),
        lambda: Net(middle=torch.jit.script(nn.Linear(8, 8))),
        lambda: Net(lambda net, out: checkpoint(functional.dropout, out, use_reentrant=False)),
        lambda: Net(lambda net, out: checkpoint(functional.dropout, out, use_reentrant=True)),
        lambda: Net(lambda net, out: out @ torch.linalg.inv(out.T @ out + torch.eye(3, device=out.device))),
    ],
)
def test_a_step_that_torch_may_be_unable_to_capture_trains_as_the_loop_does(stream, place, make):
    status, _ = trained_alike(stream, place, make)
    print(status)
    assert "tracing" not in status


def test_a_kept_batch_is_not_overwritten(stream, place):
    class Pairing(Net):
        def forward(self, x, y):
            LOG.append(x)
            return super().forward(x + LOG[0], y)

    module, batches = Pairing(), pairs(12)
    expected = loop(place, copy.deepcopy(module), batches, 12)
    programs.seed()
    with train.Prefetcher(batches, stream) as prefetcher, TorchModel(module, None, stream) as model:
        train.Solver(model, prefetcher, train.SGD(LR), stream=stream).solve()
    assert_close(module, expected)
    LOG.clear()


def by_closure():
    scale = 1.0

    def change():
        nonlocal scale
        scale = 0.5

    return with_attribute(lambda net, out: out * scale, change=change)


def a_class_of_its_own():
    class Own(Net):
        temperature = 1.0

        def scaled(self, logits, by=1.0):
            return logits * by

    return Own()


def a_layer_of_its_own():
    return Net(middle=type("Own", (nn.Tanh,), {})())


def on_device(net, value):
    return torch.full((), value, device=net.gain.device)


def with_a_plain_tensor():
    scale = torch.ones((), device="cuda" if torch.cuda.is_available() else "cpu")
    return with_attribute(lambda net, out: out * net.scale, scale=scale)


CHANGES = {
    "a tensor that is no buffer": (
        with_a_plain_tensor,
        lambda net: setattr(net, "scale", on_device(net, 2.0)),
    ),
    "an attribute": (Net, lambda net: setattr(net, "temperature", 2.0)),
    "a class attribute": (a_class_of_its_own, lambda net: setattr(type(net), "temperature", 2.0)),
    "a method": (a_class_of_its_own, lambda net: setattr(type(net), "scaled", lambda self, x: -x)),
    "a class's forward": (
        a_layer_of_its_own,
        lambda net: setattr(type(net.middle), "forward", lambda _, x: -x),
    ),
    "a method of the object's": (Net, lambda net: setattr(net, "scaled", lambda x: -x)),
    "a default": (a_class_of_its_own, lambda net: setattr(type(net).scaled, "__defaults__", (2.0,))),
    "a layer's forward": (Net, lambda net: setattr(net.middle, "forward", torch.sin)),
    "a layer": (Net, lambda net: setattr(net, "middle", nn.ReLU())),
    "a layer's setting": (
        lambda: Net(middle=nn.LeakyReLU()),
        lambda it: setattr(it.middle, "negative_slope", 0.5),
    ),
    "a layer more": (lambda: Net(middle=nn.Sequential(nn.Tanh())), lambda net: net.middle.append(nn.ReLU())),
    "the mode": (lambda: Net(middle=nn.BatchNorm1d(8)), lambda net: net.middle.eval()),
    "freezing": (Net, lambda net: net.first.requires_grad_(False)),
    "a global": (lambda: Net(lambda _, out: out * programs.SCALE), lambda _: setattr(programs, "SCALE", 2.0)),
    "an object": (lambda: Net(lambda _, out: out * CONFIG.scale), lambda _: setattr(CONFIG, "scale", 2.0)),
    "what a backward reads": (REPLAYED["a function of one's own"], lambda _: setattr(CONFIG, "scale", 2.0)),
    "a closure": (by_closure, lambda net: net.change()),
    "an item": (
        lambda: Net(lambda net, out: out * sum(net.table["scales"])),
        lambda net: net.table["scales"].append(1.0),
    ),
    "a NumPy scalar": (REPLAYED["a NumPy scalar"], lambda net: setattr(net, "scale", np.float64(3))),
    "a new buffer": (Net, lambda net: setattr(net, "gain", on_device(net, 2.0))),
    "a buffer's data": (Net, lambda net: setattr(net.gain, "data", on_device(net, 2.0))),
    "a new hook": (Net, lambda net: net.last.register_forward_hook(lambda *args: args[2] * 2)),
    "a new hook before": (Net, lambda net: net.register_forward_pre_hook(lambda _, it: (-it[0], it[1]))),
    "a partial": (
        lambda: Net(functools.partial(lambda net, out, by: out * by, by=1.0)),
        lambda net: net.extra.keywords.update(by=2.0),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_rare_change_takes_effect_at_once_and_leads_to_a_new_capture(stream, place, name):
    make, change = CHANGES[name]
    _, replayed = trained_alike(stream, place, make, 20, lambda net, step: step == 12 and change(net))
    assert replayed[11:13] == [True, False]
    assert replayed[-1]


LATE_HOOKS = {
    "a parameter's": lambda net: net.last.bias.register_hook(lambda it: LOG.append(1) or 2 * it),
    "after accumulation": lambda net: net.last.bias.register_post_accumulate_grad_hook(LOG.append),
    "before a node": lambda net: hook_on_node(net, "register_prehook"),
    "after a node": lambda net: hook_on_node(net, "register_hook"),
    "a module's": lambda net: net.last.register_full_backward_hook(lambda *_: LOG.append(1)),
    "all modules'": lambda net: nn.modules.module.register_module_forward_hook(lambda *_: LOG.append(1)),
}


@pytest.mark.parametrize("name", LATE_HOOKS)
def test_a_hook_with_an_effect_runs_for_as_long_as_it_is_there(stream, place, name):
    handles = []

    def before_step(net, step):
        if step == 6:
            handles.append(LATE_HOOKS[name](net))
        elif step == 9:
            handles.pop().remove()

    _, replayed = trained_alike(stream, place, Net, 11, before_step)
    assert replayed[5:] == [True, False, False, False, True, True]
    LOG.clear()


def test_a_hook_on_a_node_that_was_held_before_runs(stream, place):
    nodes = []

    def before_step(net, step):
        if step == 6:
            with torch.enable_grad():
                nodes.append(torch.autograd.graph.get_gradient_edge(net.last.bias).node)
        elif step == 7:
            nodes[-1].register_prehook(lambda gradients: (gradients[0] * 3,))

    _, replayed = trained_alike(stream, place, Net, 9, before_step)
    assert replayed[6:] == [True, False, False]


@pytest.mark.parametrize("alias", [os.environ, os.getenv, os.environ.get], ids=["mapping", "getenv", "get"])
def test_the_environment_is_followed_by_any_name(stream, place, monkeypatch, alias):
    def scaled(net, out):
        return out * float(alias("SCALE") if callable(alias) else alias["SCALE"])

    trained_alike(
        stream,
        place,
        lambda: Net(scaled),
        10,
        lambda _, step: monkeypatch.setenv("SCALE", str(1 + step // 8)),
    )


def test_a_change_to_the_loss_takes_effect(stream):
    loss = nn.CrossEntropyLoss()
    with long_run(stream, nn.Linear(6, 3), pairs(), loss) as solver:
        assert replays(solver, 12)[-1]
        loss.label_smoothing = 0.5
        assert replays(solver, 1) == [False]
        assert "label_smoothing" in solver.replay_status


@pytest.fixture
def traces(monkeypatch):
    made, begin = [], guards.Trace.__init__
    monkeypatch.setattr(guards.Trace, "__init__", lambda *args: made.append(1) or begin(*args))
    return made


def test_a_setting_that_changes_in_every_step_stays_eager_without_thrashing(stream, place, traces):
    status, replayed = trained_alike(
        stream, place, Net, 60, lambda it, n: setattr(it, "temperature", 1 + n / 9)
    )
    assert not any(replayed)
    assert len(traces) == 1
    assert re.search(r"temperature == 1.2.* at .*torch_programs.py:\d+", status), status


def test_a_setting_that_goes_back_and_forth_is_traced_once_each_way(stream, place, traces):
    _, replayed = trained_alike(
        stream, place, Net, 60, lambda it, n: it.first.requires_grad_(n // 12 % 2 == 0)
    )
    assert all(replayed[20:])
    assert len(traces) == 2


def test_a_new_value_in_a_buffer_needs_no_new_capture(stream, place):
    _, replayed = trained_alike(stream, place, Net, 12, lambda net, step: net.gain.fill_(1 + step / 9))
    assert all(replayed[4:])


def test_replays_go_on_after_more_new_tensors_than_there_is_room_for(stream, place):
    kept = []

    def before_step(net, step):
        if not step % 4 and step < 160:
            kept.append(on_device(net, 1 + step / 200))
            net.gain = kept[-1]

    assert trained_alike(stream, place, Net, 200, before_step)[1][-1]


def test_tracing_leaves_other_threads_draws_and_torchs_checks_alone(stream, monkeypatch):
    def draw():
        draws.append((random.random(), torch.rand(()).item()))

    def meanwhile(*arguments):
        (thread := threading.Thread(target=draw)).start()
        thread.join()
        return check(*arguments)

    draws, check = [], tracing.check_graph
    monkeypatch.setattr(tracing, "check_graph", meanwhile)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    with long_run(stream, Net(), pairs()) as solver:
        solver.step(3)
    draw()
    assert all(first != second for first, second in zip(*draws, strict=True))
    assert torch.distributions.Distribution._validate_args


@pytest.mark.parametrize("extra", [None, counting])
def test_tracing_does_not_keep_the_module_alive(stream, extra):
    with long_run(stream, module := Net(extra), pairs()) as solver:
        solver.step(8)
    weight = weakref.ref(module.first.weight)
    del module, solver
    for _ in range(2):
        gc.collect()
    assert weight() is None


def test_a_trace_ends_with_an_object_that_it_guards_by_address(stream, place, monkeypatch):
    """torch then leaves an empty set of guards, which anything passes."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)  # pytest keeps what it logs

    def change(net, step):
        if step in (0, 12):
            net.settings = type("Settings", (), {"factor": 1.0 + step})()
            for _ in range(2):
                gc.collect()

    make = partial(Net, lambda net, logits: logits * net.settings.factor)
    _, replayed = trained_alike(stream, place, make, 20, change)
    assert (replayed[11], replayed[12]) == (True, False)


def test_a_reset_of_torchs_compiler_does_no_harm(stream, place):
    _, replayed = trained_alike(stream, place, Net, 20, lambda _, step: step == 12 and torch.compiler.reset())
    assert replayed[-1]


@pytest.mark.parametrize("end", ["data", "max_iter", "the caller", "an iterator"])
def test_a_short_run_is_not_traced(stream, traces, end):
    source = train.ArraySource(pairs()[0], 4, epochs=15 if end == "data" else None)
    source = itertools.islice(source, 30) if end == "an iterator" else source
    with train.Prefetcher(source, stream) as batches, TorchModel(Net(), None, stream) as model:
        solver = train.Solver(
            model, batches, train.SGD(LR), stream=stream, max_iter=30 if end == "max_iter" else None
        )
        solver.step(30) if end == "the caller" else solver.solve()
        assert "too few are known to be coming" in solver.replay_status
    assert not traces


def test_a_run_of_unknown_length_is_traced_once_it_has_lasted(stream, traces):
    resident = tuple(map(stream.upload, pairs()[0]))
    with TorchModel(Net(), None, stream) as model:
        solver = train.Solver(model, (resident for _ in range(10**6)), train.SGD(LR), stream=stream)
        while not solver.replaying:
            solver.step(50)
            assert solver.iteration < 5000
    assert solver.iteration > 100


def test_evaluations_are_guarded_too(stream, place):
    module, batch = Net(middle=nn.BatchNorm1d(8)), pairs()[0]
    with long_run(stream, module, pairs()) as solver:
        tests = [tuple(map(stream.upload, batch))] * 8
        for temperature in (1.0, 1.0, 3.0):
            module.temperature = temperature
            solver.step(3)
            loss = solver.evaluate(tests)["loss"]
            assert loss == pytest.approx(module.eval()(*(it.to(place) for it in batch)).item())
            module.train()


def test_a_gradient_for_a_tensor_outside_the_module_is_not_lost(stream, place):
    outside = torch.ones(3, device=place, requires_grad=True)
    make = lambda: Net(lambda net, out: out * outside)  # noqa: E731
    status, _ = trained_alike(stream, place, make, before_step=lambda *_: setattr(outside, "grad", None))
    assert "outside the module" in status
    assert outside.grad.abs().sum() > 0


class Side(nn.Module):
    def __init__(self, own, loss):
        super().__init__()
        self.own, self.loss_of = own, loss

    def forward(self, real, noise):
        return self.loss_of(real, noise)


@pytest.mark.parametrize("graphs", ["auto", True])
@pytest.mark.parametrize(
    "through",
    [lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=True, preserve_rng_state=False)],
)
def test_a_gan_discards_what_the_generators_step_leaves_in_the_critic(stream, place, graphs, through):
    def sides(both):
        generator, critic = both
        fake = lambda noise: functional.softplus(critic(generator(noise).detach())).mean()  # noqa: E731
        return (
            Side(critic, lambda real, noise: functional.softplus(-critic(real)).mean() + fake(noise)),
            Side(
                generator, lambda real, noise: functional.softplus(-through(critic, generator(noise))).mean()
            ),
        )

    both = nn.ModuleList([nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))])
    batch, expected = (torch.randn(8, 4) + 2, torch.randn(8, 3)), copy.deepcopy(both).to(place)
    for side in sides(expected) * 10:
        loop(place, side, [batch], 1)
    first, second = (long_run(stream, side, [batch], graphs=graphs) for side in sides(both))
    with first as critics, second as generators:
        for _ in range(10):
            critics.step()
            generators.step()
        assert critics.replaying
        assert generators.replaying
    assert_close(both, expected)


@pytest.mark.parametrize("graphs", ["auto", False])
def test_a_schedules_change_reaches_its_own_step_and_no_earlier_one(stream, place, graphs):
    def before_step(module, step):
        module.temperature = 1.0 + (step >= 25)

    def rate(iteration):
        before_step(module, iteration)
        if graphs:
            let_uploads_arrive(batches)
        asked.append(iteration)
        return LR

    asked, module = [], Net()
    expected = loop(place, copy.deepcopy(module), pairs(30), 50, before_step)
    source = train.ArraySource(tuple(map(torch.cat, zip(*pairs(30), strict=True))), 8)
    with (
        counting_repeats() as repeats,
        train.Prefetcher(source, stream) as batches,
        TorchModel(module, None, stream) as model,
        train.Solver(
            model, batches, train.SGD(rate), stream=stream, max_iter=programs.LONG, graphs=graphs
        ) as solver,
    ):
        solver.step(50)
    assert_close(module, expected)
    assert asked == list(range(50))
    assert {24, 25, 48} & set(repeats) == ({24, 48} if graphs else set())


@pytest.mark.parametrize("graphs", ["auto", False])
def test_what_a_logs_writer_changes_reaches_the_next_step_and_no_earlier_one(stream, place, graphs):
    def write(line):
        changes.append(solver.iteration)
        module.temperature = 1.0 + len(changes)

    def before_step(module, step):
        module.temperature = 1.0 + sum(at <= step for at in changes)

    changes, module = [], Net()
    untrained = copy.deepcopy(module)
    source = train.ArraySource(tuple(map(torch.cat, zip(*pairs(30), strict=True))), 8)
    settings = {"max_iter": programs.LONG, "graphs": graphs, "callbacks": [train.Log(20, write=write)]}
    with (
        train.Prefetcher(source, stream) as batches,
        TorchModel(module, None, stream) as model,
        train.Solver(model, batches, train.SGD(LR), stream=stream, **settings) as solver,
    ):
        solver.step(50)
    assert len(changes) == 3
    assert_close(module, loop(place, untrained, pairs(30), 50, before_step))
