"""Passes and ranks are weighted by what the loss counts."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudabind import train
from support.counted import Pulled, batches, mean_of, reference
from support.rules import uploaded

pytestmark = pytest.mark.checked

LR, DECAY = 0.3, 0.1
SGD = train.SGD(LR, weight_decay=DECAY)


def in_steps(some, length):
    return [some[start : start + length] for start in range(0, len(some), length)]


def assert_trained(stream, model, steps):
    for name in ("a", "b"):
        np.testing.assert_allclose(
            stream.download(model.parameters.weight(name)), reference(steps, LR, DECAY)
        )
    assert (stream.download(model.parameters.weight("idle")) == 1).all()


@settings(max_examples=15)
@given(iter_size=st.integers(1, 4), count=st.integers(1, 30), seed=st.integers(0, 99))
def test_accumulation_gives_what_one_large_batch_does(stream, iter_size, count, seed):
    model, history, data = Pulled(stream), train.History(), batches(count, seed)
    with (
        train.Prefetcher(data, stream) as prefetcher,
        train.Solver(
            model, prefetcher, SGD, stream=stream, iter_size=iter_size, callbacks=[history]
        ) as solver,
    ):
        solver.solve()
    assert_trained(stream, model, steps := in_steps(data, iter_size))
    assert [step.loss for step in history.steps] == pytest.approx(list(map(mean_of, steps)))
    assert not any(step.skipped for step in history.steps)


@pytest.mark.parametrize("iter_size", [1, 2])
@pytest.mark.parametrize(
    "exchange",
    [
        train.AverageGradients(),
        train.AverageGradients(bucket_bytes=1),
        train.ShardedUpdate(),
        train.AverageParameters(),
    ],
    ids=["one bucket", "buckets", "sharded", "averaging"],
)
def test_ranks_give_what_one_large_batch_does(on_ranks, exchange, iter_size):
    shares = [batches(25, 1), batches(18, 2)]

    def work(comm, stream):
        model, sharing = Pulled(stream), {"comm": comm, "exchange": exchange, "iter_size": iter_size}
        with (
            train.Prefetcher(shares[comm.rank], stream) as prefetcher,
            train.Solver(model, prefetcher, SGD, stream=stream, **sharing) as solver,
        ):
            solver.solve()
        pairs = itertools.zip_longest(*(in_steps(each, iter_size) for each in shares), fillvalue=[])
        assert_trained(stream, model, [first + second for first, second in pairs])

    on_ranks(2, work)


def test_a_broken_step_leaves_no_pass_behind(stream):
    class FailsOnce(Pulled):
        replayable, passes = False, 0

        def forward_backward(self, stream, batch):
            self.passes += 1
            assert self.passes != 2
            return super().forward_backward(stream, batch)

    model, data = FailsOnce(stream), [(np.array([[value, 1.0], [0, 2]]),) for value in range(1, 7)]
    with train.Solver(model, uploaded(stream, data), SGD, stream=stream, iter_size=2) as solver:
        with pytest.raises(AssertionError):
            solver.solve()
        solver.solve()
    assert_trained(stream, model, in_steps(data[2:], 2))


def test_an_evaluation_weighs_batches_by_their_counts(stream):
    data = batches(12)
    with train.Solver(Pulled(stream), [], SGD, stream=stream) as solver:
        assert solver.evaluate(uploaded(stream, data)) == {"loss": pytest.approx(mean_of(data))}
        assert solver.evaluate(uploaded(stream, [(np.zeros((2, 2)),)])) == {}


@pytest.mark.parametrize("given", ["shards", "all rows", "one iterator", "rank 1 has none"])
def test_a_test_function_scores_all_rows(threaded, given):
    data = batches(9)

    def work(devices):
        once = iter(data)
        test = {
            "shards": lambda worker: data[worker.rank :: worker.size],
            "all rows": lambda worker: list(data),
            "one iterator": lambda worker: once,
            "rank 1 has none": lambda worker: None if worker.rank else data,
        }[given]
        with train.fit(lambda worker: Pulled(worker.stream), batches(8), SGD, devices, test=test) as fitted:
            return fitted.history.metrics

    assert threaded(2, work) == {4: {"loss": pytest.approx(mean_of(data))}}


def test_evaluate_scores_all_of_a_source_that_is_split_by_rank(on_ranks):
    rows = np.concatenate([batch for (batch,) in batches(8)])

    def work(comm, stream):
        history, source = train.History(), train.ArraySource(rows, 2, rank=comm.rank, size=comm.size)
        with train.Prefetcher(source, stream) as tests:
            callbacks, data = [train.Evaluate(tests, 2), history], uploaded(stream, batches(3))
            with train.Solver(
                Pulled(stream), data, SGD, stream=stream, comm=comm, callbacks=callbacks
            ) as solver:
                solver.solve()
        return history.metrics

    expected = {"loss": pytest.approx(mean_of([(rows,)]))}
    assert on_ranks(2, work) == [dict.fromkeys((0, 2, 3), expected)] * 2


def test_a_count_that_is_no_buffer_is_refused(stream):
    model = Pulled(stream)
    model.loss_count = 3
    with pytest.raises(TypeError, match="loss_count must be a one-element Buffer"):
        train.Solver(model, [], SGD, stream=stream)
