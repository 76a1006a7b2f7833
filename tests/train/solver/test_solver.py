import itertools
import re
import time

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data.transform import FittedTransform
from cudabind.train.segments import MOST_GRAPHS
from support.least_squares import LeastSquares, data, reference
from support.running import PATIENCE


def resident(stream, rows=8):
    """One batch on the device, over and over."""
    return itertools.repeat(tuple(stream.upload(array) for array in data(rows)))


@pytest.mark.parametrize("lr", [0.02, lambda step: 0.05 / (1 + step // 3)], ids=["fixed", "scheduled"])
def test_graphs_and_eager_steps_both_match_the_reference(stream, lr):
    source = train.ArraySource(data(29), 8, shuffle=True, epochs=9)
    weights, loss = reference(source, lr, 0.9)
    results = []
    # Three slots, each with a full and a short batch, each run once and then captured.
    for graphs, calls in ((False, 36), (True, 12)):
        model = LeastSquares(stream)
        with (
            train.Prefetcher(source, stream) as batches,
            train.Solver(model, batches, train.SGD(lr, 0.9), stream=stream, graphs=graphs) as solver,
        ):
            solver.solve()
            assert (solver.iteration, model.calls) == (36, calls)
            assert solver.read_loss() == pytest.approx(loss, rel=1e-4)
        results.append(model.weights(stream))
    np.testing.assert_allclose(results[0], weights, atol=1e-5)
    np.testing.assert_array_equal(*results)


def test_step_and_solve_count(stream):
    batches = itertools.islice(resident(stream), 9)
    with train.Solver(LeastSquares(stream), batches, train.SGD(0.1), stream=stream, max_iter=5) as solver:
        assert (solver.step(0), solver.step(), solver.step(2), solver.iteration) == (0, 1, 2, 3)
        solver.solve()
        assert solver.iteration == 5
        assert (solver.step(100), solver.iteration) == (4, 9)
    with pytest.raises(cb.Closed, match="Solver"):
        solver.step()


def test_steps_do_not_wait_until_run_ahead_is_used_up(stream, gate):
    model = LeastSquares(stream)
    with train.Solver(
        model, resident(stream), train.SGD(0.1), stream=stream, run_ahead=4, timeout=1
    ) as solver:
        solver.step(2)
        stream.synchronize()
        gate.stall(stream)
        with pytest.raises(cb.Timeout, match="solver was waiting for Stream.* to finish iteration 2"):
            solver.step(100)
        assert solver.iteration == 6
        with pytest.raises(cb.Timeout):
            solver.read_loss()
        gate.open()
        solver.step()
    np.testing.assert_allclose(model.weights(stream), reference([data(8)] * 7, 0.1)[0], atol=1e-5)


@pytest.mark.parametrize("own_timeout", [None, PATIENCE])
@pytest.mark.parametrize("iter_size", [1, 9])
@pytest.mark.parametrize("on_a_thread", [False, True])
def test_the_timeout_ends_a_wait_for_the_stream_behind_a_prefetcher(
    stream, gate, on_a_thread, iter_size, own_timeout
):
    """Its slots are used up before `run_ahead` is."""
    source = train.ArraySource(data(8 * 4 * iter_size), 8, epochs=5)
    weights = []
    for stalled in (False, True):
        model, given = LeastSquares(stream), list(source) if on_a_thread else source
        settings = {"iter_size": iter_size, "timeout": 1}
        with (
            train.Prefetcher(given, stream, timeout=own_timeout) as batches,
            train.Solver(model, batches, train.SGD(0.1), stream=stream, **settings) as solver,
        ):
            solver.step(10)
            solver.synchronize()
            if stalled:
                gate.stall(stream)
                with pytest.raises(cb.Timeout, match=re.escape(f"{stream} was still busy")):
                    solver.solve()
                gate.open()
            solver.solve()
        weights.append(model.weights(stream).tobytes())
    assert weights[0] == weights[1]


@pytest.mark.only("host")
@pytest.mark.parametrize("on_a_thread", [False, True])
def test_the_timeout_ends_a_wait_for_a_stalled_transform(stream, gate, monkeypatch, on_a_thread):
    """As when a stuck kernel holds the GPU, and copies go on."""
    launch = FittedTransform.launch

    def stalling(self, slot_stream, out, images, index, rows):
        if index == 20:
            gate.stall(slot_stream)
        launch(self, slot_stream, out, images, index, rows)

    monkeypatch.setattr(FittedTransform, "launch", stalling)
    source = train.ArraySource(data(64), 8, epochs=5)
    given, halve = list(source) if on_a_thread else source, train.Transform(scale=0.5)
    with (
        train.Prefetcher(given, stream, transform=halve) as batches,
        train.Solver(LeastSquares(stream), batches, train.SGD(0.1), stream=stream, timeout=1) as solver,
    ):
        with pytest.raises(cb.Timeout):
            solver.solve()
        gate.open()
        solver.solve()
        assert solver.iteration == 40


@pytest.mark.only("host")
def test_the_timeout_ends_a_wait_for_a_wrapped_batch(stream, gate):
    with (
        train.Prefetcher(train.ArraySource(data(64), 8, epochs=5), stream, wrap=lambda it: it) as batches,
        train.Solver(LeastSquares(stream), batches, train.SGD(0.1), stream=stream, timeout=1) as solver,
    ):
        solver.step(10)
        solver.synchronize()
        gate.stall(stream)
        with pytest.raises(cb.Timeout):
            solver.solve()
        gate.open()
        solver.solve()
        assert solver.iteration == 40


def test_the_timeout_leaves_a_slow_source_its_time(stream):
    def slowly():
        yield from [data(8)] * 2
        time.sleep(1)  # the slowness itself
        yield data(8)

    with (
        train.Prefetcher(slowly(), stream) as batches,
        train.Solver(LeastSquares(stream), batches, train.SGD(0.1), stream=stream, timeout=0.5) as solver,
    ):
        assert solver.step(5) == 3


@pytest.mark.parametrize("timeout", [-1, float("nan"), "1"])
def test_a_bad_timeout_is_refused_at_once(stream, timeout):
    with pytest.raises(ValueError, match="timeout must be None or a number of seconds"):
        train.Solver(LeastSquares(stream), (), train.SGD(0.1), stream=stream, timeout=timeout)


def test_batches_that_never_settle_share_one_graph(stream):
    count = MOST_GRAPHS + 5
    batches = [next(resident(stream)) for _ in range(count)]
    model = LeastSquares(stream)
    with train.Solver(model, batches * 3, train.SGD(0.01), stream=stream) as solver:
        solver.solve()
    assert model.calls == 8 + 2  # those at the first eight addresses, then one eagerly and one captured
    np.testing.assert_allclose(model.weights(stream), reference([data(8)] * 3 * count, 0.01)[0], atol=1e-5)


def test_a_model_that_cannot_be_captured_is_told_the_switch(stream):
    class Peeking(LeastSquares):
        def forward_backward(self, stream, batch):
            loss = super().forward_backward(stream, batch)
            stream.download(loss)
            return loss

    solver = train.Solver(Peeking(stream), resident(stream), train.SGD(0.1), stream=stream, graphs=True)
    with solver, pytest.raises(cb.CaptureError, match="graphs=False"):
        solver.step(2)


@pytest.mark.parametrize("error", [MemoryError("no room"), cb.CaptureError("no")], ids=repr)
def test_a_failed_capture_loses_nothing(stream, error):
    class Unwilling(LeastSquares):
        def forward_backward(self, stream, batch):
            if stream.capturing:
                raise type(error)(*error.args)
            return super().forward_backward(stream, batch)

    model, batches = Unwilling(stream), itertools.islice(resident(stream), 6)
    with train.Solver(model, batches, train.SGD(0.1), stream=stream, iter_size=2, graphs=True) as solver:
        with pytest.raises(type(error), match="solver.graphs = False"):
            solver.solve()
        solver.graphs = False
        solver.solve()
    assert model.calls == 6
    np.testing.assert_allclose(model.weights(stream), reference([data(8)] * 3, 0.1)[0], atol=1e-5)


def test_a_failed_step_leaves_no_gradient_behind(stream):
    class FailsOnce(LeastSquares):
        def forward_backward(self, stream, batch):
            loss = super().forward_backward(stream, batch)
            return None if self.calls == 1 else loss

    model = FailsOnce(stream)
    with train.Solver(model, resident(stream), train.SGD(0.1), stream=stream) as solver:
        with pytest.raises(TypeError, match="one-element Buffer"):
            solver.step()
        solver.step(3)
    np.testing.assert_allclose(model.weights(stream), reference([data(8)] * 3, 0.1)[0], atol=1e-5)


def test_a_failed_communicator_stops_the_solver_before_it_takes_a_batch(device, stream):
    [comm] = cb.Comm.init_all([device], transport="in-process")
    with (
        comm,
        train.Solver(
            LeastSquares(stream), resident(stream), train.SGD(0.1), stream=stream, comm=comm
        ) as solver,
    ):
        solver.step(n=2)
        comm.abort()
        with pytest.raises(cb.Aborted):
            solver.step()
        assert solver.iteration == 2


def test_wrong_wiring_is_refused(stream, other):
    model, source, sgd = LeastSquares(stream), train.ArraySource(data(8), 4), train.SGD(0.1)
    with train.Prefetcher(source, other) as batches, pytest.raises(ValueError, match="own stream"):
        train.Solver(model, batches, sgd, stream=stream)
    with pytest.raises(TypeError, match="put a Prefetcher between"):
        train.Solver(model, source, sgd, stream=stream).step()
    with pytest.raises(ValueError, match="device mismatch"):
        train.Solver(model, [], sgd, stream=cb.Device("host:1").stream())
