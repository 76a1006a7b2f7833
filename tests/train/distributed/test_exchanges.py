"""Each exchange against a reference, with even and uneven data."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudabind as cb
from cudabind import train
from support import sharing
from support.gate import Gate
from support.rules import START, Regression, caffe, samples, uploaded
from support.running import PATIENCE
from support.sharing import (
    ADAM,
    ADAM_BY_HAND,
    EXCHANGES,
    SGD,
    STEP,
    Layered,
    joined,
    resident,
    steps_of,
    trained,
)

LOSSLESS = [train.AverageGradients(), train.AverageGradients(bucket_bytes=1), train.ShardedUpdate()]


def cases(rows, iter_size):
    """Each exchange, with its optimizer and the weights that it must end with."""
    steps = steps_of(sharing.shares_of(rows), iter_size)
    alone = caffe([joined(step) for step in steps if len(joined(step)[0])], "SGD", sharing.RATE, mu=0.5)[0]
    for exchange in LOSSLESS:
        yield exchange, SGD, alone
    if all(len(joined(step)[0]) for step in steps):  # a step without rows counts in Adam's correction
        for exchange in LOSSLESS[1:]:
            yield exchange, ADAM, caffe(map(joined, steps), **ADAM_BY_HAND)[0]
    for every, state in ((1, True), (3, True), (3, False)):
        yield (
            train.AverageParameters(every, optimizer_state=state),
            SGD,
            sharing.averaged(steps, every, state),
        )
    yield train.EncodedUpdates(STEP, density=None), SGD, sharing.encoded(steps, STEP)


def check_all(comm, stream, rows, iter_size):
    """Returns all the weights, which must be the same on every rank to the bit."""
    own, results = sharing.shares_of(rows)[comm.rank], []
    for exchange, optimizer, expected in cases(rows, iter_size):
        weights, iteration, _ = trained(comm, stream, own, optimizer, exchange, iter_size=iter_size)
        np.testing.assert_allclose(weights, expected, rtol=1e-9, atol=1e-12, err_msg=repr(exchange))
        assert iteration == math.ceil(max(map(len, rows)) / iter_size)
        results.append(weights.tobytes())
    return results


@pytest.mark.parametrize("iter_size", [1, 2])
def test_each_exchange_matches_its_reference_on_uneven_data(on_ranks, iter_size):
    rows = [[4, 4, 4, 4, 4, 4, 2, 0, 1], [4, 4, 4, 4, 4, 3, 4, 4, 4, 4, 4, 4, 4]]
    first, second = on_ranks(2, lambda comm, stream: check_all(comm, stream, rows, iter_size))
    assert first == second


@pytest.mark.parametrize("size", range(1, 9))
def test_each_exchange_matches_its_reference_on_any_number_of_workers(team, size):
    rows = [[3] * 5] * size
    assert (
        len({*map(tuple, train.run_workers(team(size), lambda it: check_all(it.comm, it.stream, rows, 1)))})
        == 1
    )


@settings(max_examples=8)
@given(st.lists(st.lists(st.integers(0, 3), max_size=5), min_size=2, max_size=4), st.integers(1, 3))
def test_any_numbers_of_batches_and_rows_finish_with_the_reference(team, rows, iter_size):
    rows[-1] = [2, *rows[-1]]
    train.run_workers(team(len(rows)), lambda it: check_all(it.comm, it.stream, rows, iter_size))


@pytest.mark.crews("in-process", "stand-in", "processes")
def test_ranks_without_any_batch_take_no_step(crew):
    def work(member):
        comm, stream = member.join(), member.stream()
        return [trained(comm, stream, [], SGD, exchange)[:2] for exchange in EXCHANGES.values()]

    for weights, iteration in itertools.chain(*crew(2, work)):
        assert (weights.tolist(), iteration) == (np.concatenate(list(START.values())).tolist(), 0)


def test_bfloat16_halves_the_bytes_and_is_right_to_its_precision(on_ranks):
    shares = sharing.shares_of([[4] * 6, [4] * 5 + [1]])

    def work(comm, stream):
        exchanges = [train.AverageGradients(bucket_bytes=1, dtype=it) for it in (None, "bfloat16")]
        return [
            trained(comm, stream, shares[comm.rank], train.SGD(0.02, weight_decay=0.01), it)
            for it in exchanges
        ]

    ((exact, _, wide), (rounded, _, narrow)), (_, (other, *_)) = on_ranks(2, work)
    assert 1e-6 < abs(rounded - exact).max() < 2**-7 * abs(exact - np.concatenate(list(START.values()))).max()
    assert rounded.tobytes() == other.tobytes()
    control = 40 * 7  # bytes, for six steps and the end
    assert narrow - control == (wide - control) / 4  # of float64


@pytest.mark.crews("in-process", "stand-in", "processes")
@pytest.mark.parametrize("graphs", [False, True])
def test_a_bucket_is_reduced_while_the_backward_pass_is_still_running(crew, graphs):
    def work(member):
        stream, onlooker, gate = member.stream(), member.stream(), member.own(Gate(member.device))
        comm, model = member.join(), Layered(stream, between=gate.stall)
        x, y = samples(5 + comm.rank)
        batches, exchange = uploaded(stream, [(x, y)]) * 4, train.AverageGradients(bucket_bytes=1)
        with train.Solver(
            model, batches, train.SGD(0), stream=stream, comm=comm, exchange=exchange, graphs=graphs
        ) as solver:
            replica, reduced = solver._runner._replica, member.own(member.device.event())

            def run(key, enqueue, stream=None, run=replica.run):
                run(key, enqueue, stream=stream)
                if key == 0:
                    stream.record(reduced)

            replica.run = run
            gate.open()
            solver.step(3)
            solver.synchronize()
            gate.shut()
            solver.step()
            del replica.run
            onlooker.wait(reduced)
            with cb.unchecked():  # it looks into a step that is stalled
                seen = [onlooker.download(model.parameters.grad(name), PATIENCE) for name in START]
            member.meet()
            gate.open()
        return seen

    x, y = joined([samples(5), samples(6)])
    for w, b in crew(2, work):
        assert not w.any()
        np.testing.assert_allclose(b, np.mean(x @ START["w"] + START["b"] - y))


@pytest.mark.crews("stand-in", "processes", "threads")
def test_steps_replay_without_a_call_to_the_communicator(on_ranks):
    def work(comm, stream):
        counts = []
        for exchange in EXCHANGES.values():
            model = Layered(stream)
            with train.Solver(
                model, resident(stream), SGD, stream=stream, comm=comm, exchange=exchange
            ) as solver:
                solver.step(7)
                before = comm._transport.collectives, solver.bytes_sent
                solver.step(8)
                counts.append((comm._transport.collectives - before[0], solver.bytes_sent > before[1]))
        return counts

    assert on_ranks(2, work) == [[(0, True)] * 4] * 2


@pytest.mark.parametrize("name", EXCHANGES)
def test_the_bytes_reported_are_those_of_the_calls_made(team, monkeypatch, name):
    """Counted from outside, with nccl-tests' factors."""
    counted, size = {}, 4

    def spy(method, factor):
        def call(comm, buffer, *args, **named):
            counted[comm.rank] = counted.get(comm.rank, 0) + factor * buffer.nbytes
            return method(comm, buffer, *args, **named)

        return call

    for method, factor in (("all_reduce", 1.5), ("reduce_scatter", 0.75), ("all_gather", 3)):
        monkeypatch.setattr(cb.Comm, method, spy(getattr(cb.Comm, method), factor))

    def work(graphs, worker):
        stream, settings = worker.stream, {"comm": worker.comm, "exchange": EXCHANGES[name]}
        settings["graphs"] = graphs
        with train.Solver(Layered(stream), resident(stream), SGD, stream=stream, **settings) as solver:
            counted[worker.rank] = 0
            solver.step(40)  # without the comparison of the ranks at the end, which is not a step's
            return solver.bytes_sent, counted[worker.rank]

    eager, replayed = (train.run_workers(team(size), partial(work, it)) for it in (False, True))
    assert all(reported == seen > 0 for reported, seen in eager)
    assert [reported for reported, _ in replayed] == [seen for _, seen in eager]


@pytest.mark.parametrize("size", [2, 4])
def test_a_sharded_optimizer_takes_its_share_of_the_memory(team, size):
    count = 1 << 18

    def work(worker, exchange):
        stream, model = worker.stream, Regression(worker.stream)
        model.parameters = train.Parameters(worker.device, {"w": count})
        worker.comm.barrier()
        before = worker.device.memory().device_bytes
        worker.comm.barrier()
        with train.Solver(model, [], ADAM, stream=stream, comm=worker.comm, exchange=exchange):
            worker.comm.barrier()
            used = worker.device.memory().device_bytes - before
            worker.comm.barrier()
        return used / team(size).count(worker.device)

    whole, part = (
        train.run_workers(team(size), lambda it, each=each: work(it, each))[0] for each in LOSSLESS[::2]
    )
    assert whole == pytest.approx(2 * 4 * count, rel=0.03)
    assert part == pytest.approx(whole / size, rel=0.03)


def test_a_parameter_that_is_used_in_one_shard_alone_decays_in_all(team):
    def work(worker):
        stream, model = worker.stream, Regression(worker.stream)
        model.parameters = train.Parameters(worker.device, {"table": 4096, "idle": 10})
        stream.fill(model.parameters.weights[:4106], 1)
        model.forward_backward = lambda stream, _: stream.fill(model.parameters.grads[:1], 0) or model.loss
        settings = {"stream": stream, "comm": worker.comm, "exchange": train.ShardedUpdate()}
        train.Solver(model, resident(stream, count=1), train.SGD(1, weight_decay=0.5), **settings).solve()
        return stream.download(model.parameters.weights[:4106]).tolist()

    assert train.run_workers(team(3), work) == [[0.5] * 4096 + [1] * 10] * 3


@pytest.mark.parametrize("exchange", LOSSLESS, ids=repr)
def test_one_ranks_non_finite_gradient_is_skipped_by_all(team, exchange):
    shares = sharing.shares_of([[4] * 4] * 3)
    expected = caffe(
        [joined(step) for number, step in enumerate(steps_of(shares)) if number != 1], **ADAM_BY_HAND
    )
    shares[2][1][0][0, 0] = np.nan

    def work(worker):
        return trained(worker.comm, worker.stream, shares[worker.rank], ADAM, exchange, nonfinite="warn")[0]

    with pytest.warns(RuntimeWarning, match="iteration 1 was not finite"):
        results = train.run_workers(team(3), work)
    np.testing.assert_allclose(results, [expected[0]] * 3)


@pytest.mark.parametrize("ending", ["block", "data", "stop", "call"])
def test_no_workers_training_is_lost_however_it_ends(team, ending):
    shares = sharing.shares_of([[4] * (5 if ending == "data" else 9)] * 2)
    expected = sharing.averaged(steps_of(shares)[:5], 3, True)

    def work(worker):
        stream, model = worker.stream, Layered(worker.stream)
        settings = {"comm": worker.comm, "exchange": EXCHANGES["averaging"]}
        solver = train.Solver(model, uploaded(stream, shares[worker.rank]), SGD, stream=stream, **settings)
        solver.step(6 if ending == "data" else 5)
        if ending == "stop":
            solver.stop()
            solver.step(2)
        if ending == "call":
            solver.settle()
        solver.__exit__(None) if ending == "block" else solver.close()
        return model.weights(stream)

    np.testing.assert_allclose(train.run_workers(team(2), work), [expected] * 2)


class Signs:
    """A user's exchange: each rank sends one byte a weight, and the majority decides."""

    def __init__(self, updates=1):
        self.updates = updates

    def start(self, replica):
        updates, grads = self.updates, replica.parameters.grads

        class Voting(train.Sharing):
            def step(self):
                stream = replica.stream
                votes = stream.upload(np.sign(stream.download(grads)).astype("int8"))
                replica.all_reduce(votes)
                stream.copy(grads, np.sign(stream.download(votes)).astype(grads.dtype))
                for _ in range(updates):
                    replica.update()

        return Voting()


def test_users_can_write_an_exchange(team):
    shares, w = sharing.shares_of([[4] * 3] * 3), np.concatenate(list(START.values()))
    for step in steps_of(shares):
        errors = [(x, x @ w[:-1] + w[-1] - y) for x, y in step]
        w = w - 0.5 * np.sign(sum(np.sign(np.append(x.T @ error, error.sum())) for x, error in errors))

    def run(exchange):
        return train.run_workers(
            team(3), lambda it: trained(it.comm, it.stream, shares[it.rank], train.SGD(0.5), exchange)
        )

    for weights, *_ in run(Signs()):
        np.testing.assert_allclose(weights, w)
    with pytest.raises(ValueError, match="must update once in a step, not 0 times"):
        run(Signs(updates=0))


def test_an_exchanges_own_calls_can_count_as_sent(team):
    class Direct(train.Sharing):
        def start(self, replica):
            self.replica = replica
            return self

        def step(self):
            self.replica.count_sent(1000)
            self.replica.update()

    settings = {"batch_size": 4, "exchange": Direct()}
    with train.fit(lambda it: Layered(it.stream), samples(12), SGD, team(1), **settings) as fitted:
        assert fitted.bytes_sent == 3000


@pytest.mark.crews("in-process", "stand-in", "processes")
def test_a_callback_sees_the_shared_gradient_in_every_step(crew):
    shares = sharing.shares_of([[4] * 4, [2] * 4])

    class Watcher(train.Callback):
        def on_gradients_ready(self, solver):
            self.seen = [
                *getattr(self, "seen", []),
                solver.stream.download(solver.model.parameters.grad("b"))[0],
            ]

    def work(member):
        comm, watcher = member.join(), Watcher()
        trained(comm, member.stream(), shares[comm.rank], train.SGD(0), LOSSLESS[1], callbacks=[watcher])
        return watcher.seen

    expected = [np.mean(x @ START["w"] + START["b"] - y) for x, y in map(joined, steps_of(shares))]
    np.testing.assert_allclose(crew(2, work), [expected] * 2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: train.AverageGradients(bucket_bytes=0), "bucket_bytes"),
        (lambda: train.AverageGradients(dtype="float16"), "bfloat16"),
        (lambda: train.AverageParameters(0), "every"),
        (lambda: train.EncodedUpdates(0), "threshold"),
        (lambda: train.EncodedUpdates(density=(0.1, 0.01)), r"density\[1\]"),
        (lambda: train.EncodedUpdates(density=0.1), "a pair"),
        (lambda: train.EncodedUpdates(decay=1), "decay"),
    ],
)
def test_bad_settings_are_refused(make, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        make()
