"""When a model of one's own is replayed."""

import itertools

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.least_squares import LeastSquares, data, reference


def solver_for(model, stream, **settings):
    batches = itertools.repeat(tuple(map(stream.upload, data(8))))
    return train.Solver(model, batches, train.SGD(0.1), stream=stream, **settings)


def assert_trained(model, stream, steps):
    np.testing.assert_allclose(model.weights(stream), reference([data(8)] * steps, 0.1)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("replayable", "graphs", "calls", "status"),
    [
        (True, "auto", 2, "Steps are replayed as graphs."),
        (False, "auto", 6, "Steps run eagerly, because LeastSquares does not declare `replayable = True`."),
        (False, True, 2, "Steps are replayed as graphs."),
        (True, False, 6, "Steps run eagerly, because graphs is False."),
    ],
)
def test_only_a_promise_has_it_replayed(stream, replayable, graphs, calls, status):
    model = LeastSquares(stream)
    model.replayable = replayable
    with solver_for(model, stream, graphs=graphs) as solver:
        assert not solver.replaying
        solver.step(6)
        assert (model.calls, solver.replay_status, solver.replaying) == (calls, status, calls == 2)
    assert_trained(model, stream, 6)


def test_other_values_of_graphs_are_refused(stream):
    with pytest.raises(ValueError, match='graphs must be "auto", True or False'):
        solver_for(LeastSquares(stream), stream, graphs="off")


def test_one_that_cannot_be_captured_runs_eagerly_and_says_where(stream):
    class Peeking(LeastSquares):
        def forward_backward(self, stream, batch):
            stream.download(self.errors)
            return super().forward_backward(stream, batch)

    with solver_for(model := Peeking(stream), stream) as solver:
        solver.step(6)
        assert "cannot be captured" in solver.replay_status
        assert "test_replaying.py" in solver.replay_status
        assert solver.replay_status.endswith("stream.download(self.errors).")
    assert_trained(model, stream, 6)


def test_an_exception_of_the_models_own_is_raised_from_a_capture_too(stream):
    class FailsOnce(LeastSquares):
        def forward_backward(self, stream, batch):
            loss = super().forward_backward(stream, batch)
            if self.calls == 2:
                raise KeyError("once")
            return loss

    with solver_for(FailsOnce(stream), stream) as solver, pytest.raises(KeyError, match="once"):
        solver.step(3)


def test_work_on_a_stream_outside_the_capture_is_not_dropped(stream, other):
    class Straying(LeastSquares):
        def forward_backward(self, stream, batch):
            other.submit(ran.append, True)
            return super().forward_backward(stream, batch)

    ran = []
    with solver_for(model := Straying(stream), stream) as solver:
        solver.step(6)
    other.synchronize()
    assert len(ran) == 6
    assert_trained(model, stream, 6)
    with (
        solver_for(model, stream, graphs=True) as solver,
        pytest.raises(cb.CaptureError, match="other.submit"),
    ):
        solver.step(2)


@pytest.mark.only("cuda")
def test_the_default_stream_is_never_captured(device):
    with (
        device.wrap_stream(0) as stream,
        solver_for(model := LeastSquares(stream), stream, iter_size=2) as solver,
    ):
        solver.step(6)
        assert "default stream" in solver.replay_status
        assert_trained(model, stream, 6)
