"""Threshold encoding: its messages, its residual, and how it adapts."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from cudabind import train
from cudabind.train.distributed.exchanges.encoded import Encoder
from support.rules import START, Regression, loss_of, samples
from support.sharing import SGD, resident


def read(message, room, count):
    """The format, written out again."""
    wanted, step, body = message[0], message[1:2].view("float32")[0], message[4:]
    if room:
        sent, entries = np.zeros(count), body[: min(wanted, room)]
        assert (np.diff(abs(entries)) > 0).all()
        sent[abs(entries) - 1] = np.sign(entries)
    else:
        codes = body.view("uint32")[np.arange(count) // 16] >> 2 * (np.arange(count) % 16) & 3
        sent = (codes == 1).astype(float) - (codes == 2)
    return wanted, step, sent * step


@given(
    chunks=st.integers(1, 200),
    dtype=st.sampled_from(["float32", "float64"]),
    threshold=st.floats(0.01, 5),
    fullness=st.sampled_from([0, 0.01, 0.5, 1]),
)
@example(chunks=17_001, dtype="float32", threshold=2.5, fullness=1)  # several rounds in a tile
@example(chunks=300_001, dtype="float32", threshold=2.5, fullness=0.1)
def test_what_is_sent_plus_the_residual_is_the_input_to_the_bit(stream, chunks, dtype, threshold, fullness):
    count, random = chunks * 256 // np.dtype(dtype).itemsize, np.random.default_rng(chunks)
    weights, room = stream.device.empty(count, dtype, stream), int(np.ceil(fullness * (count // 16)))
    encoder, half = Encoder(stream, weights), stream.upload(np.array([0.5], dtype))
    stream.fill(encoder.state[0], threshold)
    residual = np.zeros(count, dtype)
    for _ in range(1 if chunks > 10**5 else 3):
        before, after = random.standard_normal((2, count), dtype)
        stream.copy(encoder.before, before)
        stream.copy(weights, after)
        message = encoder.encode(half, room)
        wanted, step, sent = read(stream.download(message), room, count)
        total, residual = residual + (after - before) / 2, stream.download(encoder.residual)
        assert step == pytest.approx(threshold, rel=2**-8)
        assert np.array_equal(sent + residual, total)
        reached = np.flatnonzero(abs(total) >= step)
        assert (wanted, np.flatnonzero(sent).tolist()) == (len(reached), reached[: room or None].tolist())
        assert (sent * total >= 0).all()
        encoder.decode(message, room)
        assert np.array_equal(stream.download(weights), before + sent.astype(dtype))


class Drifting(Regression):
    """Its gradient is whatever the test has put into `gradient`."""

    def __init__(self, stream, gradient):
        self.parameters = train.Parameters(stream.device, {"w": len(gradient)})
        self.loss, self.gradient = stream.device.zeros(1, "float32", stream), stream.upload(gradient)

    def forward_backward(self, stream, batch):
        stream.copy(self.parameters.grad("w"), self.gradient)
        return self.loss


def drift(comm, stream, exchange, phases):
    """For each phase of so many steps at some scale, the bytes of its last step and the threshold."""
    gradient = np.random.default_rng(comm.rank).normal(size=1 << 14).astype("float32")
    model, seen = Drifting(stream, gradient), []
    with train.Solver(
        model, resident(stream), train.SGD(1), stream=stream, comm=comm, exchange=exchange
    ) as solver:
        for steps, scale in phases:
            stream.copy(model.gradient, gradient * np.float32(scale))
            solver.step(steps - 1)
            before = solver.bytes_sent
            solver.step()
            seen.append(
                (solver.bytes_sent - before, solver.stream.download(solver._runner.kept["encoder"][0])[0])
            )
        comm.all_reduce(residual := solver._runner.kept["residual"][0], stream=stream)
        reached = stream.download(model.parameters.weights) + stream.download(residual)
    expected = -sum(steps * scale for steps, scale in phases) * np.mean(
        [np.random.default_rng(rank).normal(size=1 << 14) for rank in range(comm.size)], axis=0
    )
    np.testing.assert_allclose(reached, expected, atol=1e-4 * abs(expected).max())
    return seen


@pytest.mark.crews("in-process", "stand-in", "processes")
def test_messages_go_sparse_and_back_without_losing_an_update(crew):
    exchange, phases = train.EncodedUpdates(1, density=None), [(8, 0.01), (32, 0.02), (32, 1)]
    seen, others = crew(2, lambda it: drift(it.join(), it.stream(), exchange, phases))
    (first, sparse, last), thresholds = zip(*seen, strict=True)
    assert seen == others
    assert first == last == 40 + 4 * (4 + 1024)
    assert sparse < first / 10
    assert thresholds == (1, 1, 1)


@pytest.mark.parametrize("start", [0.002, 2])
def test_the_threshold_finds_the_density_from_either_side(team, start):
    exchange = train.EncodedUpdates(start, density=(0.001, 0.01))
    [[(sent, threshold)], _] = train.run_workers(
        team(2), lambda it: drift(it.comm, it.stream, exchange, [(240, 0.002)])
    )
    # A weight is sent once in threshold / |update| steps, and the mean of a rank's |update| is 0.0008.
    assert 0.0008 / 0.02 < threshold < 0.0008 / 0.001
    assert sent < 4 * 0.04 * (1 << 14)


def test_a_threshold_that_is_far_too_low_does_not_wind_the_residuals_up(team):
    def loss_with(exchange):
        fitted = train.fit(
            lambda it: Regression(it.stream),
            data,
            SGD,
            team(2),
            exchange=exchange,
            batch_size=32,
            max_iter=150,
        )
        return loss_of(fitted.model.weights(fitted.stream), *data)

    data = samples(400)
    assert loss_with(train.EncodedUpdates(1e-4, density=(0.05, 0.2))) < 0.1 * loss_of(
        np.concatenate(list(START.values())), *data
    )
