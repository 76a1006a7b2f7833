"""Touching a module is in order with its steps, on whichever GPU and stream, and on all ranks alike."""

import copy
import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

from cudabind import train
from cudabind.torch import TorchModel, streams
from support.torch_programs import LR, Net, assert_close, long_run, loop, pairs

pytestmark = [pytest.mark.usefixtures("repeatable", "traced_early"), pytest.mark.checked]


class Average:
    """Reads the weights and then clamps them."""

    def __init__(self, place):
        self.mean = torch.zeros(8, 6, device=place)

    def __call__(self, module, step=None):
        self.mean.lerp_(module.first.weight.detach(), 0.3)
        module.first.weight.data.clamp_(-0.2, 0.2)
        module.last.bias.data = module.last.bias.data / 2


def by_torch(place, module, steps):
    touch = Average(place)
    touch(loop(place, module, pairs(), steps, lambda net, step: step and touch(net)))
    return touch.mean


@pytest.mark.parametrize("where", ["on_step_end", "between calls"])
def test_a_touch_waits_for_the_steps_before_it_and_holds_back_those_after(stream, place, gate, where):
    module, touch, callback = Net(), Average(place), train.Callback()
    mean = by_torch(place, expected := copy.deepcopy(module), 14)
    if where == "on_step_end":
        callback.on_step_end = lambda solver: touch(module)
    with long_run(stream, module, pairs(), callbacks=[callback]) as solver:
        for step in range(14):
            if step == 10 and place == "cuda":  # so the host must not wait either
                gate.stall(stream)
            solver.step()
            if where == "between calls":
                touch(module)
        assert solver.replaying
        gate.open()
    assert_close(module, expected)
    torch.testing.assert_close(touch.mean, mean)


def test_a_generator_of_batches_may_touch_the_module(stream, place):
    module, touch = Net(), Average(place)
    by_torch(place, expected := copy.deepcopy(module), 14)

    def batches():
        for batch in itertools.islice(itertools.cycle([tuple(map(stream.upload, it)) for it in pairs()]), 14):
            yield batch
            touch(module)

    with TorchModel(module, None, stream) as model:
        train.Solver(model, batches(), train.SGD(LR), stream=stream).solve()
    assert_close(module, expected)


def fit(devices, make, callbacks):
    data = [field.repeat(8, *[1] * (field.ndim - 1)) for field in pairs()[0]]
    settings = {"batch_size": 8, "callbacks": callbacks}
    return train.fit(
        lambda it: TorchModel(make(), None, it.stream), tuple(data), train.SGD(LR), devices, **settings
    )


CHANGES = {
    "first.weight": lambda net: net.first.weight.data.clamp_(-0.1, 0.1),
    "last.bias": lambda net: setattr(net.last.bias, "data", net.last.bias.data / 2),
    "gain": lambda net: net.gain.mul_(2),
    "middle.running_mean": lambda net: setattr(net.middle, "running_mean", net.middle.running_mean + 1),
    "temperature": lambda net: setattr(net, "temperature", 2.0),
    "middle.training": lambda net: net.middle.eval(),
    "first.bias.requires_grad": lambda net: net.first.bias.requires_grad_(False),
    "table.more": lambda net: net.table.update(more=1),
    "table.scales.0": lambda net: net.table["scales"].insert(0, 2.0),
}


def normed():
    return Net(middle=nn.BatchNorm1d(8))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_on_rank_0_alone_is_refused_by_name(team, name):
    (callback := train.Callback()).on_step_end = lambda solver: CHANGES[name](solver.model.module)
    with pytest.raises(ValueError, match=f"changed '{name}', but runs on rank 0 alone"):
        fit(team(2), normed, [callback])


def test_rank_0_may_read_the_module_and_all_ranks_end_with_its_buffers(team, place):
    modules, seen = [], []

    def look(solver):
        module = solver.model.module
        seen.append(module.eval()(*(field.to(place) for field in pairs()[0])).item())
        module.train()

    (callback := train.Callback()).on_step_end = look
    fit(team(2), lambda: modules.append(normed()) or modules[-1], [callback]).close()
    assert len(seen) == 8
    assert modules[0].middle.running_mean.abs().sum() > 0
    torch.testing.assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("hook", ["on_step_start", "on_step_end"])
def test_rank_0_may_run_a_module_whose_forward_writes_attributes(team, place, hook):
    def keeping(net, logits):
        net.carried, net.count = logits.detach(), net.count + 1
        return logits

    def make():
        net = Net(keeping)
        net.register_buffer("strided", torch.ones(4, 3)[:1, 0], persistent=False)
        return net

    callback = train.Callback()
    setattr(callback, hook, lambda solver: solver.model.module(*(field.to(place) for field in pairs()[0])))
    with fit(team(2), make, [callback]) as fitted:
        assert fitted.model.module.count == 16


def test_an_embedding_that_rescales_itself_is_refused_on_several_ranks(team):
    with pytest.raises(ValueError, match="middle has a max_norm"):
        fit(team(2), lambda: Net(middle=nn.Embedding(3, 8, max_norm=1)), [])


def test_sync_batch_norm_is_refused_on_several_ranks(team):
    def make():
        return nn.SyncBatchNorm.convert_sync_batchnorm(normed())

    with pytest.raises(ValueError, match="middle is a SyncBatchNorm, which cannot synchronise"):
        fit(team(2), make, [])
    with fit(team(1), make, []) as fitted:
        assert fitted.iteration == 8


def test_torchs_stream_is_switched_only_while_its_gpu_is_current():
    """Setting a stream makes its GPU current, and so opens a context there."""
    state, calls = {"device": 0}, []

    @contextmanager
    def device(index):
        before, state["device"] = state["device"], index
        yield
        state["device"] = before

    ours = mock.Mock(stream_id=77, device_index=1, device_type=1, cuda_stream=77)
    with (
        mock.patch("torch.cuda.device", device),
        mock.patch.multiple(
            torch._C,
            create=True,
            _cuda_getDevice=lambda: state["device"],
            _cuda_getCurrentRawStream=lambda index: 0,
            _cuda_getCurrentStream=lambda index: (0, index, 1),
            _cuda_setStream=lambda number, index, _: calls.append((state["device"], index, number)),
        ),
        streams.Current(ours).block(),
    ):
        assert state["device"] == 1
    assert (calls, state["device"]) == ([(1, 1, 77), (1, 1, 0)], 0)


@pytest.mark.only("cuda")
def test_training_makes_no_call_that_goes_by_the_current_gpu_outside_its_own(stream, monkeypatch):
    """With one GPU, a call that names none is the sign of one that would go to GPU 0."""
    depth, stray, seen = [0], [], set()

    class Device(torch.cuda.device):
        def __enter__(self):
            depth[0] += 1
            return super().__enter__()

        def __exit__(self, *exception):
            depth[0] -= 1
            return super().__exit__(*exception)

    def observe(owner, name):
        call = getattr(owner, name)

        def observing(*args, **named):
            seen.add(name)
            names_none = not any(it is not None for it in (*args, *named.values()))
            if not depth[0] and (name == "_cuda_setStream" or names_none):
                stray.append(name)
            return call(*args, **named)

        monkeypatch.setattr(owner, name, observing)

    monkeypatch.setattr(torch.cuda, "device", Device)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0 if depth[0] else 1)
    observe(torch._C, "_cuda_setStream")
    for name in ("current_stream", "synchronize", "get_rng_state", "mem_get_info"):
        observe(torch.cuda, name)
    module = normed()
    module.first.requires_grad_(False)
    with long_run(stream, module, pairs()) as solver:
        solver.step(8)
        assert solver.replaying
        solver.evaluate([tuple(map(stream.upload, pairs()[0]))])
        solver.restore(solver.snapshot())
    assert "_cuda_setStream" in seen
    assert not stray


@pytest.mark.only("cuda")
@pytest.mark.parametrize("which", ["default", "another"])
def test_a_model_trains_on_a_stream_of_torchs(device, which):
    expected = loop("cuda", copy.deepcopy(module := normed()), pairs(), 8)
    with device.wrap_stream(
        torch.cuda.current_stream() if which == "default" else torch.cuda.Stream()
    ) as stream:
        with long_run(stream, module, pairs()) as solver:
            solver.step(8)
            assert solver.replaying == (which == "another"), solver.replay_status
        assert_close(module, expected)


@pytest.mark.only("cuda")
def test_a_gradient_computed_on_the_default_stream_is_not_dropped_silently(stream):
    class Straying:
        replayable = True

        def __init__(self):
            self.parameters, self.loss = (
                train.Parameters(stream.device, {"w": 4}),
                stream.device.zeros(1, "float32"),
            )
            self.grad = torch.from_dlpack(self.parameters.grad("w"))

        def forward_backward(self, stream, batch):
            self.grad += 1
            return self.loss

    batches = [(stream.device.zeros(1, "int8"),)] * 6
    with pytest.raises(Exception, match="computed its gradient outside the capture"):
        train.Solver(Straying(), batches, train.SGD(LR), stream=stream).solve()
