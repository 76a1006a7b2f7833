import itertools

import numpy as np
import pytest
from scipy import stats

import cudabind as cb
from support.internals import backend_of


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("method", "parameters", "distribution"),
    [("uniform", (-2, 3), stats.uniform(-2, 5)), ("normal", (1, 4), stats.norm(1, 4))],
)
def test_fills_follow_their_distribution(device, stream, dtype, method, parameters, distribution):
    out = device.empty(50_000, dtype)
    with cb.Random(stream, 1) as random:
        getattr(random, method)(out, *parameters)
    assert stats.kstest(stream.download(out), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize("method", ["uniform", "normal"])
@pytest.mark.parametrize(("start", "count"), [(0, 0), (0, 1), (0, 7), (1, 6), (3, 101)])
def test_odd_and_unaligned_fills_stay_inside(device, stream, method, start, count):
    buffer = device.zeros(128, "float32")
    with cb.Random(stream, 2) as random:
        getattr(random, method)(buffer[start : start + count], 1, 2)
    assert np.flatnonzero(stream.download(buffer)).tolist() == list(range(start, start + count))


def test_uniform_never_reaches_its_upper_end(device, stream):
    out, low = device.empty(10_000, "float32"), np.float32(1)
    with cb.Random(stream, 3) as random:
        random.uniform(out, low, np.nextafter(low, np.float32(2)))
    assert (stream.download(out) == low).all()


def test_a_seed_repeats_and_draws_differ(device, stream):
    def draws(seed):
        out = device.empty((3, 64), "float32")
        with cb.Random(stream, seed) as random:
            random.uniform(out[0])
            random.uniform(out[1])
            random.normal(out[2])
        return stream.download(out)

    first, different, again = draws(2**63), draws(1), draws(2**63)
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, different])) == 2 * first.size


def test_bad_fills_are_refused(device, stream):
    out = device.empty(4, "float32")
    with pytest.raises(ValueError, match="seed must be"):
        cb.Random(stream, -1)
    with cb.Random(stream, 0) as random:
        with pytest.raises(TypeError, match="dtype mismatch"):
            random.normal(out.view(4, "int32"))
        with pytest.raises(ValueError, match="non-empty range"):
            random.uniform(out, 1, 1)
        with pytest.raises(ValueError, match="not negative"):
            random.normal(out, std=-1)
        with pytest.raises(cb.CaptureError, match="random fill"), stream.capture():
            random.normal(out)
    with pytest.raises(cb.Closed, match="Random"):
        random.normal(out)


def test_a_position_resumes_the_numbers(device, stream):
    def draws(random, dtypes):
        buffers = [device.empty(size, dtype) for dtype in dtypes for size in (33, 100_002)]
        for buffer, fill in zip(
            buffers, [random.normal, random.uniform, random.uniform, random.normal], strict=True
        ):
            fill(buffer)
        return np.concatenate(list(map(stream.download, buffers)))

    with cb.Random(stream, 4) as first:
        draws(first, ["float64", "float32"])
        for dtypes in itertools.product(["float32", "float64"], repeat=2):
            with cb.Random(stream, 4) as second:
                second.position = first.position
                np.testing.assert_array_equal(*(draws(it, dtypes) for it in (first, second)))


def test_a_fill_does_not_wait_for_its_stream(device, stream, gate):
    out = device.empty(64, "float32")
    with cb.Random(stream, 5) as random:
        random.normal(out)
        gate.stall(stream)
        random.normal(out)
        assert not stream.done()


def test_the_two_values_of_a_pair_are_independent(device, stream):
    out = device.empty((25_000, 2), "float32")
    with cb.Random(stream, 6) as random:
        random.normal(out)
    counts = np.histogram2d(*stats.norm.cdf(stream.download(out)).T, bins=10, range=[(0, 1)] * 2)[0]
    assert stats.chisquare(counts.ravel()).pvalue > 1e-3


def test_a_fill_is_refused_in_another_frameworks_capture(device, stream):
    out, backend = device.empty(8, "float32"), backend_of(device)
    with cb.Random(stream, 1) as random:
        backend.begin_capture(stream.handle)
        try:
            with pytest.raises(cb.CaptureError, match="each replay would repeat"):
                random.uniform(out)
        finally:
            backend.destroy_graph(backend.end_capture(stream.handle))
        assert random.position == 0
