import threading

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.crews import free_address
from support.rules import caffe, loss_of, samples
from support.running import all_succeed
from support.sharing import EXCHANGES, MOMENTUM, RATE, SGD, Layered, joined

DATA = samples(50)
PARTS = list(train.ArraySource(DATA, 4, epochs=1))


def build(worker):
    return Layered(worker.stream)


def after(batches):
    return caffe(batches, "SGD", RATE, mu=MOMENTUM)[0]


def weights_of(*args, **settings):
    with train.fit(build, *args, **settings) as fitted:
        return fitted.model.weights(fitted.stream)


def rounds(batches, size):
    return [joined(batches[first : first + size]) for first in range(0, len(batches), size)]


@pytest.mark.parametrize("workers", [1, 2, 6])
def test_arrays_give_the_weights_of_one_worker_on_fewer_devices(team, workers):
    used = []
    fitted = train.fit(
        lambda it: used.append(it.device) or build(it),
        DATA,
        SGD,
        team(2),
        workers=workers,
        batch_size=12,
        epochs=2,
        seed=5,
    )
    batches = list(train.ArraySource(DATA, 12, True, 5, epochs=2))
    np.testing.assert_allclose(fitted.model.weights(fitted.stream), after(batches))
    assert used == (team(2) * 3)[:workers]
    assert (fitted.iteration, fitted.stopped, fitted.rank, fitted.bytes_sent > 0) == (
        10,
        False,
        0,
        workers > 1,
    )
    assert [it.iteration for it in fitted.history.steps] == list(range(10))


@pytest.mark.parametrize("size", [1, 3, 4])
@pytest.mark.parametrize("kind", ["list", "generator", "source"])
def test_ready_batches_are_dealt_in_turn(team, kind, size):
    data = {"list": PARTS, "generator": iter(PARTS), "source": train.ArraySource(DATA, 4, epochs=1)}[kind]
    np.testing.assert_allclose(weights_of(data, SGD, team(size)), after(rounds(PARTS, size)))


def test_dealing_goes_on_through_the_epochs(team):
    np.testing.assert_allclose(weights_of(PARTS, SGD, team(3), epochs=2), after(rounds(PARTS * 2, 3)))
    np.testing.assert_allclose(weights_of(PARTS, SGD, team(3), max_iter=11), after(rounds(PARTS * 3, 3)[:11]))


def test_a_dealt_batchs_exception_is_raised(team):
    def batches():
        yield from PARTS[:7]
        raise KeyError("the eighth")

    with pytest.raises(KeyError, match="the eighth"):
        weights_of(batches(), SGD, team(3))


def test_each_worker_may_have_data_of_its_own(team):
    weights = weights_of(lambda it: [[], PARTS[:3], PARTS[3:4]][it.rank], SGD, team(3))
    np.testing.assert_allclose(weights, after([joined([PARTS[0], PARTS[3]]), *PARTS[1:3]]))


def test_a_count_of_steps_overrides_max_iter_and_counts_from_the_snapshot(team, tmp_path):
    def iteration(**settings):
        snapshots = train.Snapshots(tmp_path, resume=True)
        return train.fit(build, DATA, SGD, team(2), batch_size=4, callbacks=[snapshots], **settings).iteration

    assert [iteration(max_iter=30, steps=4), iteration(steps=3), iteration(max_iter=30)] == [4, 7, 30]


def test_rank_0_alone_logs_and_tests_the_settled_weights(team):
    lines, test = [], samples(21)
    settings = {"exchange": EXCHANGES["averaging"], "test": test, "test_every": 2, "max_iter": 4}
    fitted = train.fit(
        build, DATA, SGD, team(3), batch_size=6, callbacks=[train.Log(3, write=lines.append)], **settings
    )
    assert sorted(line.partition(":")[0] for line in lines if "loss" in line and "lr" in line) == [
        "iteration 0",
        "iteration 3",
    ]
    assert list(fitted.history.metrics) == [2, 4]
    assert fitted.history.metrics[4]["loss"] == pytest.approx(
        loss_of(fitted.model.weights(fitted.stream), *test)
    )


def test_a_short_batch_can_be_dropped(team):
    assert train.fit(build, DATA, SGD, team(2), batch_size=12, drop_last=True).iteration == 4


class Clipper(train.Callback):
    def on_gradients_ready(self, solver):
        pass


@pytest.mark.parametrize("hook", ["on_metrics", "on_step_end"])
def test_a_callback_on_rank_0_cannot_wait_for_the_others(team, hook):
    setattr(saver := train.Callback(), hook, lambda solver, *_: solver.snapshot())
    callbacks = [saver] if hook == "on_step_end" else lambda worker: [saver]
    with pytest.raises(ValueError, match="a snapshot takes every rank.*`request`"):
        train.fit(build, PARTS, SGD, team(2), test=DATA, callbacks=callbacks)


def test_lowering_max_iter_on_one_rank_stops_all(team):
    (ender := train.Callback()).on_step_end = lambda solver: setattr(solver, "max_iter", 3)
    fitted = train.fit(build, DATA, SGD, team(2), batch_size=4, max_iter=50, callbacks=[ender])
    assert (fitted.stopped, fitted.iteration < 8) == (True, True)


def test_a_rank_without_rows_takes_anothers_buffers(team):
    def with_buffer(worker):
        seen = worker.device.zeros(1, "int32")
        model = Layered(worker.stream, between=lambda stream: stream.fill(seen, 7))
        model.buffers = {"seen": seen}
        return model

    fitted = train.fit(with_buffer, lambda it: PARTS[: 3 * it.rank], SGD, team(2))
    assert fitted.stream.download(fitted.model.buffers["seen"]) == 7


def test_models_are_built_in_the_order_of_ranks(team):
    order, lock = [], threading.Lock()

    def in_order(worker):
        assert lock.acquire(blocking=False)
        model = build(worker)
        order.append(worker.rank)
        lock.release()
        return model

    train.fit(in_order, [], SGD, team(5))
    assert order == list(range(5))


@pytest.mark.only("host")
def test_under_a_launcher_each_process_is_one_worker(stand_in, team, monkeypatch, tmp_path):
    """Threads stand in for the processes, and host devices for their GPUs."""
    place, address = threading.local(), free_address()
    monkeypatch.setattr(cb.Comm, "launched", lambda: (place.rank, 3, place.rank))
    monkeypatch.setattr(
        cb.Comm, "from_env", lambda it, **named: cb.Comm.connect(it, address, place.rank, 3, **named)
    )

    def script(rank):
        place.rank, snapshots = rank, train.Snapshots(tmp_path)

        def requesting(worker):
            if rank == 2:
                snapshots.request()
            return build(worker)

        with train.fit(requesting, PARTS, SGD, team(2), workers=8, callbacks=[snapshots]) as fitted:
            return fitted.rank, fitted.stream.device, fitted.model.weights(fitted.stream)

    ranks, devices, weights = zip(*all_succeed(script, range(3)), strict=True)
    assert (ranks, devices) == ((0, 1, 2), (*team(2), team(1)[0]))
    np.testing.assert_allclose(weights, [after(rounds(PARTS, 3))] * 3)
    assert [train.Snapshot.read(path).iteration for path in train.Snapshots(tmp_path).paths] == [1, 5]


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        ((DATA,), {}, "need a batch_size"),
        ((DATA,), {"batch_size": 5}, "multiple of 2, not 5"),
        ((list(DATA),), {"batch_size": 4}, "a list of arrays"),
        ((DATA[0],), {"batch_size": 4}, "not one ndarray"),
        (("data.npy",), {}, "NpySource"),
        ((PARTS,), {"batch_size": 4}, "for a tuple of arrays"),
        ((train.ArraySource(DATA, 4),), {"epochs": 2}, "give the epochs to it"),
        ((lambda it: DATA,), {}, "put arrays in an ArraySource"),
        ((PARTS,), {"callbacks": [Clipper()]}, "give each worker its own"),
        ((PARTS,), {"lr": 1}, "no setting 'lr'"),
        ((PARTS,), {"test_every": 1}, "needs test data"),
        ((PARTS,), {"workers": 0}, "workers must be at least 1"),
        ((PARTS,), {"exchange": train.ShardedUpdate}, "exchange must be one such as"),
        ((PARTS,), {"callbacks": [print]}, "instance of train.Callback"),
    ],
)
def test_bad_arguments_are_refused(team, arguments, settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        train.fit(build, *arguments, SGD, team(2), **settings)


def test_a_model_in_place_of_a_factory_is_refused(stream):
    with pytest.raises(TypeError, match="a function that makes a worker's own model"):
        train.fit(Layered(stream), PARTS, SGD, stream.device)


@pytest.mark.only("host")
def test_the_lack_of_a_gpu_is_told(monkeypatch):
    monkeypatch.setattr("cudabind.train.workers.fit.all_devices", list)
    with pytest.raises(cb.Unavailable, match="there is no GPU"):
        train.fit(build, PARTS, SGD)


def test_a_cancel_in_the_last_test_is_reported(team):
    cancel = threading.Event()

    class Canceller(train.Callback):
        def on_finish(self, solver):
            cancel.set()

    settings = {"batch_size": 4, "cancel": cancel, "callbacks": [Canceller()]}
    with train.fit(build, DATA, SGD, team(2), **settings) as fitted:
        assert fitted.stopped


def test_test_data_that_can_be_read_once_is_refused_at_the_start(team):
    with pytest.raises(TypeError, match="can be read again, not a list_iterator"):
        train.fit(build, DATA, SGD, team(1), batch_size=4, test=iter(PARTS), test_every=2)


def test_a_history_among_the_callbacks_takes_the_place_of_the_full_one(team):
    class Own(train.History):
        pass

    sparse = Own(every=4)
    with train.fit(build, DATA, SGD, team(2), batch_size=4, steps=10, callbacks=[sparse]) as fitted:
        assert fitted.history is sparse
    assert [it.iteration for it in sparse.steps] == [0, 4, 8]
