"""Clipping, Adam and zeroing on 105 million float32 weights in 200 tensors."""

import itertools
import statistics

import numpy as np
import torch

from cudabind import train

TENSORS, EACH, ROUNDS = 200, 525_000, 31
BYTES_A_WEIGHT = 36  # the gradient is read twice and written; the weight and two moments are read and written


class Timer(train.Callback):
    """Times the device between two points of its stream."""

    def __init__(self, stream):
        self.stream, self.spans = stream, []

    def start(self, solver=None):
        self.spans.append([self.stream.device.event(timing=True) for _ in range(2)])
        self.stream.record(self.spans[-1][0])

    def stop(self, solver=None):
        self.stream.record(self.spans[-1][1])

    on_gradients_ready, on_step_end = start, stop

    def median(self):
        return statistics.median(stop.seconds_since(start) for start, stop in self.spans[3:])


class GivenGradient:
    """The batch is the gradient."""

    replayable = True

    def __init__(self, stream, weights):
        self.parameters = train.Parameters(stream.device, {str(n): EACH for n in range(TENSORS)})
        self.loss = stream.device.zeros(1, "float32")
        for name in self.parameters.shapes:
            stream.copy(self.parameters.weight(name), weights)

    def forward_backward(self, stream, batch):
        stream.copy(self.parameters.grads, batch[0])
        return self.loss


def cudabind_seconds(stream, weights, gradient):
    model, timer = GivenGradient(stream, weights), Timer(stream)
    flat = stream.device.zeros(model.parameters.grads.shape, "float32")
    for name in model.parameters.shapes:
        stream.copy(flat[model.parameters.span(name)], gradient)
    adam = train.Adam(1e-3, clip_norm=1, eps=1e-16)
    with train.Solver(model, itertools.repeat((flat,)), adam, stream=stream, callbacks=[timer]) as solver:
        solver.step(ROUNDS)
    return timer.median(), stream.download(model.parameters.weight(str(TENSORS - 1)))


def torch_seconds(device, weights, gradient, graphed, zeroing):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        parameters = [torch.from_numpy(weights).cuda().requires_grad_() for _ in range(TENSORS)]
        given = [torch.from_numpy(gradient).cuda() for _ in parameters]
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        adam = torch.optim.Adam(parameters, 1e-3, eps=1e-16, fused=True, capturable=graphed)
        timer, graph = Timer(device.wrap_stream(side)), torch.cuda.CUDAGraph()

        def update():
            torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=True)
            adam.step()
            if zeroing:
                adam.zero_grad(set_to_none=False)

        for number in range(ROUNDS):
            if graphed and number == 1:
                with torch.cuda.graph(graph, stream=side):
                    update()
            torch._foreach_copy_([each.grad for each in parameters], given)
            timer.start()
            graph.replay() if graphed and number else update()
            timer.stop()
        return timer.median(), parameters[-1].detach().cpu().numpy()


def copy_bandwidth(stream):
    source, timer = stream.upload(np.random.default_rng(0).random(TENSORS * EACH, "float32")), Timer(stream)
    target = stream.device.empty(source.shape, source.dtype)
    for _ in range(ROUNDS):
        timer.start()
        stream.copy(target, source)
        timer.stop()
    return 2 * source.nbytes / timer.median()


def test_clip_adam_and_zeroing(score, device, stream):
    weights, gradient = np.random.default_rng(0).normal(size=(2, EACH)).astype("float32")
    ours, result = cudabind_seconds(stream, weights, gradient)
    seconds, limit = {"cudabind": ours}, TENSORS * EACH * BYTES_A_WEIGHT / copy_bandwidth(stream)
    for name, settings in {
        "torch fused": (False, True),
        "torch fused, in a graph": (True, True),
        "torch fused, in a graph, without zeroing": (True, False),
    }.items():
        seconds[name], theirs = torch_seconds(device, weights, gradient, *settings)
        np.testing.assert_allclose(result, theirs, atol=1e-4)
    score.show("Update", {name: time * 1e6 for name, time in (seconds | {"limit": limit}).items()}, "us")
    score.hold("Update: of device-copy bandwidth", limit / ours, at_least=0.8)
    for name, time in list(seconds.items())[1:]:
        score.hold(f"Update: speed against {name}", time / ours)
    score.require_all_met()
