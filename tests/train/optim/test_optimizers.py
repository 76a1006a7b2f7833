import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudabind import train
from support.rules import Regression, caffe, samples


def test_parameters_are_aligned_views_of_flat_zeros(device, stream):
    with train.Parameters(device, {"w": (3, 30), "scale": (), "b": 2}) as parameters:
        assert [parameters.grad(name).shape for name in parameters.shapes] == [(3, 30), (), (2,)]
        for value, name in enumerate(parameters.shapes, 1):
            assert parameters.weight(name).ptr % 256 == 0
            stream.fill(parameters.weight(name), value)
        assert stream.download(parameters.weights).tolist() == [
            *[1] * 90, *[0] * 38, 2, *[0] * 63, 3, 3, *[0] * 62
        ]  # fmt: skip
        assert not stream.download(parameters.grads).any()
        with pytest.raises(KeyError, match="there are: w, scale, b"):
            parameters.weight("x")


def test_multipliers_go_by_name_or_pattern(device):
    shapes = dict.fromkeys(["a.bias", "a.weight", "b.bias", "c[0]"], 1)
    with train.Parameters(device, shapes, lr_mult={"*.bias": 2, "b.*": 3, "c[0]": 0}) as parameters:
        assert list(parameters.lr_mult.values()) == [2, 1, 3, 0]
    with pytest.raises(ValueError, match="'bias', which matches none of: a.bias"):
        train.Parameters(device, shapes, decay_mult={"bias": 0})
    with pytest.raises(ValueError, match="must be in"):
        train.Parameters(device, shapes, lr_mult={"*": -1})


# Each rule's settings, and the reference's for them. A large eps shows where it is added.
RULES = {
    "SGD": ("SGD", {}, {}),
    "momentum": ("SGD", {"momentum": 0.8}, {"mu": 0.8}),
    "Nesterov": ("Nesterov", {}, {"mu": 0.9}),
    "Nesterov without momentum": ("Nesterov", {"momentum": 0}, {}),
    "AdaGrad": ("AdaGrad", {"eps": 0.1}, {"delta": 0.1}),
    "RMSProp": ("RMSProp", {"eps": 0.1}, {"mu": 0.99, "delta": 0.1}),
    "AdaDelta": ("AdaDelta", {"rho": 0.95, "eps": 0.01}, {"mu": 0.95, "delta": 0.01}),
    "Adam's defaults": ("Adam", {}, {"mu": 0.9}),
    "Adam": ("Adam", {"beta1": 0, "beta2": 0.9, "eps": 0.1}, {"beta": 0.9, "delta": 0.1}),
    "AdamW": ("AdamW", {"eps": 0.1}, {"mu": 0.9, "delta": 0.1}),
}
EXTRAS = {
    "plain": ({"weight_decay": 0}, {}),
    "L2": ({"weight_decay": 0.3}, {"decay": 0.3}),
    "L1, clipped": (
        {"weight_decay": 0.3, "regularization": "L1", "clip_norm": 25},
        {"decay": 0.3, "l1": True, "clip": 25},
    ),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("extras", EXTRAS)
@pytest.mark.parametrize("name", RULES)
def test_a_rule_matches_the_reference(stream, name, extras, dtype):
    (rule, ours, theirs), (more, more_of_theirs) = RULES[name], EXTRAS[extras]
    source, history = train.ArraySource(samples(29, dtype), 8, shuffle=True, epochs=4), train.History()
    weights, losses, norms = caffe(
        source, rule, 0.01, lr_mult=(1, 2), decay_mult=(0.5, 3), **theirs, **more_of_theirs
    )
    assert min(norms) < 25 < max(norms)
    model = Regression(stream, dtype, lr_mult={"b": 2}, decay_mult={"w": 0.5, "b": 3})
    optimizer = getattr(train, rule)(0.01, **ours, **more)
    with train.Prefetcher(source, stream) as batches:
        train.Solver(model, batches, optimizer, stream=stream, callbacks=[history]).solve()
    tolerance = 200 * np.finfo(dtype).eps
    np.testing.assert_allclose(model.weights(stream), weights, rtol=0, atol=tolerance)
    np.testing.assert_allclose([it.loss for it in history.steps], losses, rtol=tolerance)
    np.testing.assert_allclose([it.gradient_norm for it in history.steps], norms, rtol=tolerance)
    assert not stream.download(model.parameters.grads).any()
    assert np.count_nonzero(stream.download(model.parameters.weights)) == len(weights)  # nor the padding


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.integers(1, 4))
def test_accumulated_batches_count_as_one_whatever_their_rows(device, sizes, iter_size):
    parts = [samples(20 + number) for number in range(len(sizes))]
    parts = [(x[:rows], y[:rows]) for (x, y), rows in zip(parts, sizes, strict=True)]
    groups = [parts[start : start + iter_size] for start in range(0, len(parts), iter_size)]
    joined = [tuple(map(np.concatenate, zip(*group, strict=True))) for group in groups]
    weights, losses, _ = caffe([it for it in joined if len(it[0])], "SGD", 0.01, mu=0.9, clip=30, decay=0.1)
    stream, history = device.stream(), train.History()
    model, sgd = Regression(stream), train.SGD(0.01, 0.9, clip_norm=30, weight_decay=0.1)
    batches = (tuple(map(stream.upload, part)) for part in parts)
    train.Solver(model, batches, sgd, stream=stream, iter_size=iter_size, callbacks=[history]).solve()
    np.testing.assert_allclose(model.weights(stream), weights, rtol=0, atol=1e-12)
    np.testing.assert_allclose([it.loss for it in history.steps if it.loss is not None], losses)
    assert len(history.steps) == len(groups)


class Given:
    """A batch holds the gradients of the first parameters."""

    replayable = True

    def __init__(self, stream, sizes):
        self.parameters = train.Parameters(stream.device, {str(n): size for n, size in enumerate(sizes)})
        self.loss = stream.device.zeros(1, "float32")
        for name in self.parameters.shapes:
            stream.fill(self.parameters.weight(name), 1)

    def forward_backward(self, stream, batch):
        for name, gradient in zip(self.parameters.shapes, batch, strict=False):
            stream.copy(self.parameters.grad(name), gradient)
        return self.loss

    def weights(self, stream):
        return [stream.download(self.parameters.weight(name)) for name in self.parameters.shapes]


def test_the_norm_covers_every_element_of_a_large_model(stream):
    sizes = [5_000_003, 0, 1, 63, 64, 65, 4097]  # more than one round of the largest grid
    gradients = [np.random.default_rng(size).normal(size=size).astype("float32") for size in sizes]
    norm, history = np.linalg.norm(np.concatenate(gradients).astype("float64")), train.History()
    model, batch = Given(stream, sizes), tuple(map(stream.upload, gradients))
    train.Solver(model, [batch] * 3, train.SGD(1, clip_norm=1000), stream=stream, callbacks=[history]).solve()
    assert [it.gradient_norm for it in history.steps] == [pytest.approx(norm, rel=1e-12)] * 3
    for weights, gradient in zip(model.weights(stream), gradients, strict=True):
        np.testing.assert_allclose(weights, 1 - 3000 / norm * gradient, atol=1e-5)


def test_a_huge_gradient_is_clipped_and_not_taken_for_infinite(stream):
    model, batch = Given(stream, [4]), (stream.upload(np.full(4, 1e30, "float32")),)
    train.Solver(model, [batch], train.SGD(1, clip_norm=1), stream=stream).solve()
    np.testing.assert_allclose(model.weights(stream), [[0.5] * 4], rtol=1e-6)


def test_an_unused_parameter_is_left_alone_but_a_zero_gradient_counts(stream):
    model, (one, zero) = Given(stream, [3, 3, 3]), (stream.upload(np.float32([it] * 3)) for it in (1, 0))
    sgd = train.SGD(0.5, 0.5, weight_decay=1)
    train.Solver(model, [(one, one), (zero,)], sgd, stream=stream).solve()
    assert [weights[0] for weights in model.weights(stream)] == [-0.5, 0, 1]


BAD = [
    *[("SGD", {"lr": lr}) for lr in (-1, float("nan"), float("inf"))],
    *itertools.product(["SGD", "Nesterov"], [{"momentum": 1}, {"momentum": -0.1}]),
    *itertools.product(["AdaGrad", "RMSProp", "AdaDelta", "Adam"], [{"eps": 0}, {"eps": 1e-60}]),
    *[("AdamW", it) for it in ({"beta1": 1}, {"beta2": 1}, {"weight_decay": -1}, {"regularization": "l3"})],
    *[("RMSProp", it) for it in ({"rho": 1}, {"clip_norm": 0}, {"clip_norm": -1})],
]


@pytest.mark.parametrize(("rule", "settings"), BAD)
def test_bad_settings_are_refused_by_name(rule, settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        getattr(train, rule)(**{"lr": 0.1} | settings)
