import pickle
import re

import numpy as np
import pytest

from cudabind import train
from cudabind.train import schedules
from support.rules import Regression, caffe, samples, uploaded

STEP = np.arange(24)
SHAPES = {
    schedules.Fixed(0.01): np.ones(24),
    schedules.Step(0.01, 0.5, 5): np.repeat([1, 1 / 2, 1 / 4, 1 / 8, 1 / 16], 5)[:24],
    schedules.Exp(0.01, 0.9): np.cumprod([1] + [0.9] * 23),
    schedules.Inv(0.01, 0.1, 0.75): 1 / (1 + STEP / 10) ** 0.75,
    schedules.MultiStep(0.01, 0.1, [3, 4, 20]): np.repeat([1, 0.1, 0.01, 0.001], [3, 1, 16, 4]),
    schedules.Poly(0.01, 2, 20): np.append(np.linspace(1, 0, 21) ** 2, [0] * 3),
    schedules.Sigmoid(0.01, 0.5, 10): 1 / (1 + np.exp(-0.5 * (STEP - 10))),
    schedules.Sigmoid(0.01, -0.5, 10): 1 / (1 + np.exp(0.5 * (STEP - 10))),
    schedules.Cosine(0.01, 20, final_lr=0.001): 0.1 + 0.9 * np.cos(np.minimum(STEP, 20) * np.pi / 40) ** 2,
    schedules.Warmup(0.01, 4): np.append([0, 0.25, 0.5, 0.75], np.ones(20)),
    schedules.Warmup(schedules.Exp(0.01, 0.9), 2, start=0.5): np.append([0.5, 0.75], np.ones(22)) * 0.9**STEP,
}


@pytest.mark.parametrize("schedule", SHAPES, ids=repr)
def test_one_graph_follows_a_schedule(stream, schedule):
    rates, model, history = 0.01 * SHAPES[schedule], Regression(stream), train.History()
    batches = uploaded(stream, [samples(8)]) * len(rates)
    train.Solver(model, batches, train.SGD(schedule, 0.5), stream=stream, callbacks=[history]).solve()
    np.testing.assert_allclose([it.rate for it in history.steps], rates, rtol=1e-12, atol=1e-18)
    expected = caffe([samples(8)] * len(rates), "SGD", rates.__getitem__, mu=0.5)[0]
    np.testing.assert_allclose(model.weights(stream), expected, rtol=0, atol=1e-12)
    assert pickle.loads(pickle.dumps(schedule)) == schedule


def test_inv_gives_the_rate_that_caffe_publishes_for_lenet():
    assert schedules.Inv(0.01, 1e-4, 0.75)(100) == pytest.approx(0.00992565, abs=5e-9)


def test_a_far_sigmoid_does_not_overflow():
    assert [schedules.Sigmoid(1, 1, 10**6)(i) for i in (0, 10**7)] == [0, 1]


@pytest.mark.parametrize(
    ("kind", "arguments", "name"),
    [
        ("Fixed", [-1], "lr"),
        ("Step", [1, 0.5, 0], "stepsize"),
        ("Exp", [1, -0.5], "gamma"),
        ("Inv", [1, 1, float("nan")], "power"),
        ("MultiStep", [1, 0.5, [5, 5]], "milestones"),
        ("Poly", [1, 1, 0], "max_iter"),
        ("Sigmoid", [1, 1, 0], "stepsize"),
        ("Cosine", [1, 0], "max_iter"),
        ("Warmup", [1, -1], "steps"),
    ],
)
def test_bad_settings_are_refused_by_name(kind, arguments, name):
    with pytest.raises(ValueError, match=f"{name} must"):
        getattr(schedules, kind)(*arguments)


@pytest.mark.parametrize("bad", [float("nan"), None, -0.5, 1e39])
def test_a_bad_rate_is_refused_and_costs_no_batch(stream, bad):
    rates, parts, model = iter([0.01, bad, 0.01]), [samples(3), samples(4)], Regression(stream)
    solver = train.Solver(model, uploaded(stream, parts), train.SGD(lambda _: next(rates)), stream=stream)
    with pytest.raises(ValueError, match=re.escape(f"is {bad} at iteration 1")):
        solver.solve()
    solver.solve()
    np.testing.assert_allclose(model.weights(stream), caffe(parts, "SGD", 0.01)[0])


def test_a_constant_rate_that_float32_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="lr must be in"):
        train.SGD(1e39)
