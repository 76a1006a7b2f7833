import numpy as np
import pytest

from cudabind import train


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


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_follows_its_formula_and_zeroes_the_gradient(device, stream, dtype, momentum):
    random, sgd = np.random.default_rng(0), train.SGD(1, momentum)
    expected, history = random.normal(size=2052), 0
    weights = stream.upload(expected.astype(dtype))
    state = sgd.start(weights)
    for rate in (0.5, 0.25, 0):
        gradient = random.normal(size=2052)
        grads = stream.upload(gradient.astype(dtype))
        sgd.update(stream, weights, grads, state, stream.upload(np.array([rate], dtype)))
        history = momentum * history + rate * gradient
        expected -= history
        assert not stream.download(grads).any()
    np.testing.assert_allclose(stream.download(weights), expected, rtol=0, atol=20 * np.finfo(dtype).eps)


def test_sgd_updates_an_aligned_slice_and_refuses_another(stream):
    weights, grads, rate = (stream.upload(np.ones(count, "float32")) for count in (12, 12, 1))
    train.SGD(1).update(stream, weights[4:8], grads[4:8], [], rate)
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        train.SGD(1).update(stream, weights[1:5], grads[1:5], [], rate)
    assert stream.download(weights).tolist() == [1] * 4 + [0] * 4 + [1] * 4


@pytest.mark.parametrize(("lr", "momentum"), [(-1, 0), (float("nan"), 0), (0.1, 1), (0.1, -0.1)])
def test_bad_settings_are_refused(lr, momentum):
    with pytest.raises(ValueError, match="must be"):
        train.SGD(lr, momentum)
