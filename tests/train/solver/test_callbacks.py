"""What runs around the steps, and what they report."""

import io
import itertools
import re
from contextlib import suppress

import numpy as np
import pytest
from tqdm import tqdm

import cudabind as cb
from cudabind import train
from support.rules import Regression, caffe, loss_of, samples, uploaded

SGD = train.SGD(0.01, 0.5)
PARTS = [samples(rows) for rows in range(3, 15)]


def reference(parts):
    return caffe(parts, "SGD", 0.01, mu=0.5)


class Diary(train.Callback):
    def __init__(self, lines, name):
        for hook in (
            "on_attach",
            "on_step_start",
            "on_gradients_ready",
            "on_step_end",
            "on_finish",
            "on_close",
        ):
            setattr(self, hook, lambda solver, hook=hook: lines.append((hook, name, solver.iteration)))


def test_callbacks_run_in_order_in_every_step_although_it_is_replayed(stream):
    lines, batches = [], uploaded(stream, PARTS[:1]) * 8
    callbacks = [Diary(lines, name) for name in "ab"]
    with train.Solver(
        Regression(stream), batches, SGD, stream=stream, iter_size=2, callbacks=callbacks
    ) as solver:
        solver.solve()
    steps = [[("on_step_start", i), ("on_gradients_ready", i), ("on_step_end", i + 1)] for i in range(4)]
    hooks = [("on_attach", 0), *itertools.chain(*steps), ("on_finish", 4), ("on_close", 4)]
    assert lines == [(hook, name, at) for hook, at in hooks for name in "ab"]


@pytest.mark.parametrize("iter_size", [1, 3])
def test_a_callback_sees_and_may_change_the_gradient(stream, iter_size):
    class FreezesBias(train.Callback):
        def on_gradients_ready(self, solver):
            norms.append(np.linalg.norm(stream.download(solver.model.parameters.grads)))
            stream.fill(solver.model.parameters.grad("b"), 0)

    norms, model, batches = [], Regression(stream), uploaded(stream, PARTS[:1]) * 6 * iter_size
    train.Solver(model, batches, SGD, stream=stream, iter_size=iter_size, callbacks=[FreezesBias()]).solve()
    weights, _, expected = caffe(PARTS[:1] * 6, "SGD", 0.01, mu=0.5, lr_mult=(1, 0))
    np.testing.assert_allclose(model.weights(stream), weights)
    np.testing.assert_allclose(norms, iter_size * np.array(expected))


@pytest.mark.parametrize("hook", ["on_step_start", "on_step_end", "on_result"])
def test_a_callbacks_exception_loses_no_batch(stream, hook):
    def fail_once(*_):
        if next(calls) == 2:
            raise KeyError

    calls, callback, model = itertools.count(), train.Callback(), Regression(stream)
    setattr(callback, hook, fail_once)
    solver = train.Solver(model, uploaded(stream, PARTS), SGD, stream=stream, callbacks=[callback])
    with pytest.raises(KeyError):
        solver.solve()
    solver.solve()
    np.testing.assert_allclose(model.weights(stream), reference(PARTS)[0])


def test_a_callback_cannot_step(stream):
    callback = train.Callback()
    callback.on_step_end = lambda solver: solver.step()
    solver = train.Solver(
        Regression(stream), uploaded(stream, PARTS), SGD, stream=stream, callbacks=[callback]
    )
    with pytest.raises(ValueError, match="stepping already"):
        solver.step()
    with pytest.raises(TypeError, match="instance of train.Callback"):
        train.Solver(Regression(stream), [], SGD, stream=stream, callbacks=[train.Log])


def test_the_smoothed_loss_follows_the_device_without_waiting(stream, gate):
    losses, history = reference(PARTS)[1], train.History()
    batches, callbacks = uploaded(stream, PARTS), [history, train.Log(1, write=len)]
    solver = train.Solver(
        Regression(stream), batches, SGD, stream=stream, average_loss=3, callbacks=callbacks
    )
    assert solver.loss is None
    solver.step(2)
    stream.synchronize()
    gate.stall(stream)
    solver.step(6)
    assert solver.loss == pytest.approx(np.mean(losses[:2]))
    gate.open()
    assert solver.read_loss() == pytest.approx(np.mean(losses[5:8]))
    solver.solve()
    expected = [np.mean(losses[max(i - 2, 0) : i + 1]) for i in range(12)]
    np.testing.assert_allclose([it.smoothed_loss for it in history.steps], expected)


@pytest.mark.parametrize(("count", "rows"), [(None, 21), (2, 16)])
def test_evaluations_come_on_time_and_weigh_batches_by_rows(stream, count, rows):
    history, (x, y) = train.History(), samples(21)
    with train.Prefetcher(train.ArraySource((x, y), 8), stream) as tests:
        callbacks = [train.Evaluate(tests, 5, count=count), history]
        solver = train.Solver(
            Regression(stream), uploaded(stream, PARTS), SGD, stream=stream, callbacks=callbacks
        )
        solver.step(5)
        assert list(history.metrics) == [0, 5]
        solver.solve()
    assert history.metrics == {
        at: {"loss": pytest.approx(loss_of(reference(PARTS[:at])[0], x[:rows], y[:rows]))}
        for at in (0, 5, 10, 12)
    }


def test_evaluate_takes_one_epoch_of_an_endless_prefetcher(stream):
    solver = train.Solver(model := Regression(stream), [], SGD, stream=stream)
    with train.Prefetcher(train.ArraySource(samples(21), 8), stream) as tests:
        next(tests)
        assert solver.evaluate(tests) == {"loss": pytest.approx(loss_of(model.weights(stream), *samples(21)))}


def test_an_evaluation_that_cannot_work_is_refused_at_the_start(stream, other):
    def build(model, tests, batches=()):
        train.Solver(model, batches, SGD, stream=stream, callbacks=[train.Evaluate(tests)])

    class Mute:
        parameters, forward_backward = Regression(stream).parameters, None

    with pytest.raises(TypeError, match="Mute has no method evaluate"):
        build(Mute(), [])
    with pytest.raises(TypeError, match="only once"):
        build(Regression(stream), iter([]))
    source = train.ArraySource(samples(8), 4)
    with pytest.raises(TypeError, match="Prefetcher"):
        build(Regression(stream), source)
    with train.Prefetcher(source, other) as tests, pytest.raises(ValueError, match="own stream"):
        build(Regression(stream), tests)
    with train.Prefetcher(source, stream) as tests, pytest.raises(ValueError, match="one of its own"):
        build(Regression(stream), tests, tests)


def test_the_log_and_the_bar_tell_the_losses_and_metrics(stream, monkeypatch):
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    lines, bar, batches = [], io.StringIO(), uploaded(stream, PARTS)
    evaluate = train.Evaluate(batches[:1], at_start=False)
    callbacks = [evaluate, train.Log(5, write=lines.append), train.Progress(file=bar)]
    train.Solver(Regression(stream), batches, SGD, stream=stream, max_iter=11, callbacks=callbacks).solve()
    weights, losses, _ = reference(PARTS[:11])
    assert lines == [
        *(f"iteration {i}: loss {losses[i]:.5g}, lr 0.01" for i in (0, 5, 10)),
        f"iteration 11: evaluated loss {loss_of(weights, *PARTS[0]):.5g}",
    ]
    assert re.search(rf"11/11 .*loss {losses[10]:.4g}; evaluated loss", bar.getvalue())


def poisoned(value, *steps):
    return [(x, y + value if step in steps else y) for step, (x, y) in enumerate(PARTS)]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("clip_norm", [None, 1e9])
def test_a_non_finite_gradient_is_skipped_and_raised_with_its_iteration(stream, value, clip_norm):
    model, adam = Regression(stream), train.Adam(0.01, clip_norm=clip_norm, weight_decay=0.1)
    solver = train.Solver(model, uploaded(stream, poisoned(value, 2, 4)), adam, stream=stream, run_ahead=4)
    with pytest.raises(cb.NonFiniteGradient, match="iteration 2 was not finite.*nor was that of 4") as raised:
        solver.solve()
    assert (raised.value.iteration, solver.iteration) == (2, 6)
    solver.solve()
    sound = [part for step, part in enumerate(PARTS) if step not in (2, 4)]
    np.testing.assert_allclose(model.weights(stream), caffe(sound, "Adam", 0.01, mu=0.9, decay=0.1)[0])


@pytest.mark.parametrize("filename", ["main.py", "thread.py"])
def test_a_non_finite_gradient_may_only_warn(stream, filename):
    history, batches = train.History(), uploaded(stream, poisoned(np.nan, 11))
    solver = train.Solver(
        Regression(stream), batches, SGD, stream=stream, nonfinite="warn", callbacks=[history]
    )
    with pytest.warns(RuntimeWarning, match="iteration 11 was not finite") as warned:
        exec(compile("solver.solve()", filename, "exec"), {"solver": solver})
    assert [each.filename for each in warned] == [filename]
    assert [it.iteration for it in history.steps if it.skipped] == [11]
    assert solver.loss == pytest.approx(reference(PARTS)[1][10])


def test_leaving_the_block_reports_the_last_steps(stream):
    solver = train.Solver(Regression(stream), uploaded(stream, poisoned(np.nan, 0)), SGD, stream=stream)
    with pytest.raises(cb.NonFiniteGradient, match="iteration 0"), solver:
        solver.step()


def test_one_ranks_non_finite_gradient_is_skipped_by_all(team):
    def work(worker):
        stream = worker.stream
        callbacks = [train.Evaluate(uploaded(stream, PARTS[:1]), 5)]
        model, batches = Regression(stream), uploaded(stream, poisoned(np.nan, 3) if worker.rank else PARTS)
        solver = train.Solver(model, batches, SGD, stream=stream, comm=worker.comm, callbacks=callbacks)
        with pytest.raises(cb.NonFiniteGradient, match="iteration 3"):
            solver.solve()
        assert solver.iteration == 5
        solver.solve()
        return model.weights(stream)

    for weights in train.run_workers(team(2), work):
        np.testing.assert_allclose(weights, reference(PARTS[:3] + PARTS[4:])[0])


@pytest.mark.only("host")
@pytest.mark.parametrize("failing", [8, 9, 10, 11])
def test_the_results_before_a_failed_step_are_passed_on(stream, failing):
    def fail():
        raise ZeroDivisionError

    def wait_for_the_stream(solver):
        with suppress(cb.WorkFailed):
            stream.record().synchronize()

    history, failure = train.History(), train.Callback()
    failure.on_step_start = lambda solver: solver.iteration == failing and stream.submit(fail)
    failure.on_step_end = wait_for_the_stream
    batches, callbacks = uploaded(stream, [samples(4)]) * 40, [failure, history]
    solver = train.Solver(Regression(stream), batches, train.SGD(0.01), stream=stream, callbacks=callbacks)
    with pytest.raises(cb.WorkFailed):
        solver.solve()
    assert len(history.steps) == failing
