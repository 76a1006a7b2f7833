"""Each part in turn is held back, for far longer than the others take."""

import threading
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data.prefetch import statistics
from support.feeding import Counting
from support.running import GLANCE, PATIENCE

HELD = 0.5


def test_a_slow_source_is_named(stream):
    with train.Prefetcher(Counting(lambda _: threading.Event().wait(HELD)), stream, 1) as batches:
        next(batches)
        stream.synchronize()
    stats = batches.stats()
    assert (stats.limit, stats.batches, stats.in_place) == ("loading", 1, False)
    assert stats.load_seconds >= HELD
    assert min(stats.waited_seconds, stats.stalled_seconds) > HELD / 2 > stats.link_seconds


def test_a_slow_link_is_named(stream, gate, monkeypatch):
    copy = cb.Stream.copy
    monkeypatch.setattr(cb.Stream, "copy", lambda self, *args: gate.stall(self) or copy(self, *args))
    with train.Prefetcher(Counting(), stream, 1) as batches:
        next(batches)
        with pytest.raises(cb.Timeout):
            stream.synchronize(HELD)
        gate.open()
        stream.synchronize()
        next(batches)
        stats = batches.stats()
    assert stats.limit == "link"
    assert min(stats.link_seconds, stats.stalled_seconds) > HELD / 2 > stats.load_seconds


def test_a_slow_consumer_is_named_although_its_thread_waits(stream, gate):
    ahead = threading.Event()
    with train.Prefetcher(
        Counting(lambda index: index == 1 and ahead.set()), stream, 2, timeout=HELD
    ) as batches:
        assert ahead.wait(PATIENCE)
        next(batches)
        gate.stall(stream)
        with pytest.raises(cb.Timeout):
            deque(map(len, batches), 0)  # which holds no batch, so the spare slot stays out
        gate.open()
        next(batches)
        stream.synchronize()
        stats = batches.stats()
    assert (stats.limit, stats.batches) == ("consumer", 5)
    assert stats.seconds >= stats.waited_seconds >= HELD > 2 * stats.stalled_seconds


def test_stalls_between_bursts_of_batches_are_counted(stream):
    source = Counting(lambda index: index % 4 == 3 and threading.Event().wait(HELD / 10))
    with train.Prefetcher(source, stream) as batches:
        for _ in range(40):
            next(batches)
        stream.synchronize()
        stats = batches.stats()
    assert stats.limit == "loading"
    assert stats.stalled_seconds > HELD / 2


def test_one_long_stall_among_many_quick_batches_counts_once(stream, monkeypatch):
    monkeypatch.setattr(statistics, "_SECONDS_BETWEEN_LAPS", 1e6)  # so that sampling would miss it
    ready, began = threading.Event(), time.perf_counter()
    with train.Prefetcher(Counting(lambda index: index == 60 and ready.wait(PATIENCE)), stream) as batches:
        for _ in range(60):
            next(batches)
            stream.synchronize()
        batches._timeout = HELD
        with pytest.raises(cb.Timeout):
            next(batches)
        batches._timeout = None
        ready.set()
        next(batches)
        stream.synchronize()
        stalled_within = time.perf_counter() - began
        batches._meter.latest += 1e6  # the run's length caps the estimate, and would hide one too high
        assert HELD / 2 < batches.stats().stalled_seconds < 2 * stalled_within


def test_a_seek_ends_a_stall(stream):
    ready = threading.Event()
    with train.Prefetcher(Counting(lambda _: ready.wait(PATIENCE)), stream, timeout=GLANCE) as batches:
        with pytest.raises(cb.Timeout):
            next(batches)
        batches._timeout = None
        batches.seek(5)
        assert not ready.wait(HELD)  # the consumer's other work
        ready.set()
        next(batches)
        stream.synchronize()
        assert batches.stats().stalled_seconds < HELD


@pytest.fixture
def sample(device, stream, monkeypatch):
    """On a made-up clock, given the time before each span. Returns the timed spans, and the estimate."""

    def run(gaps, seconds_of=lambda span: 1.0):
        now, timed = 0.0, []
        monkeypatch.setattr(statistics, "time", SimpleNamespace(perf_counter=lambda: now))
        monkeypatch.setattr(cb.Event, "seconds_since", lambda *_: seconds_of(timed[-1]))
        watch = statistics.Stopwatch(device, 1)
        for span, gap in enumerate(gaps):
            now += gap
            if watch.count >= watch.due:
                watch.start(stream)
                timed.append(span)
                watch.stop(stream)
                stream.synchronize()
            watch.count += 1
        return timed, watch.total()

    return run


def test_a_sample_of_spans_stands_for_all_of_them(sample):
    timed, total = sample([1.25e-3] * 10_000, lambda span: 4.0 * (span % 4 == 0))
    assert 400 < len(timed) < 600
    assert total == pytest.approx(10_000, rel=0.25)


@pytest.mark.parametrize("paused", [[0], [5000], range(0, 10_000, 500)], ids=["set-up", "once", "epochs"])
def test_pauses_do_not_make_the_sample_dense(sample, paused):
    timed, _ = sample([60 if span in paused else 1.25e-3 for span in range(10_000)])
    assert 400 < len(timed) < 600


def test_the_sample_follows_a_change_of_pace(sample):
    timed, total = sample([1.25e-3] * 10_000 + [0.5] * 300, lambda span: 0.1 * (span >= 10_000))
    assert timed[-200:] == list(range(10_100, 10_300))
    assert total == pytest.approx(30, rel=0.1)


def test_a_burst_does_not_make_the_sample_sparse(sample):
    timed, total = sample([0.5, 0, 0, 0] * 250, lambda span: 0.1 * (span % 4 == 0))
    assert len(timed) > 250
    assert total == pytest.approx(25, rel=0.15)


def test_a_stall_goes_on_through_a_timeout(stream):
    ready = threading.Event()
    with train.Prefetcher(Counting(lambda _: ready.wait(PATIENCE)), stream, timeout=HELD) as batches:
        with pytest.raises(cb.Timeout):
            next(batches)
        ready.set()
        next(batches)
        stream.synchronize()
        assert batches.stats().stalled_seconds > HELD / 2


def test_statistics_can_be_asked_for_in_the_midst_of_taking_a_batch(stream, monkeypatch):
    """As a signal handler would."""
    seen, seconds_since = [], cb.Event.seconds_since
    with train.Prefetcher(train.ArraySource(np.ones(9), 1), stream) as batches:
        next(batches)
        stream.synchronize()
        monkeypatch.setattr(
            cb.Event, "seconds_since", lambda *args: seen.append(batches.stats()) or seconds_since(*args)
        )
        next(batches)
        monkeypatch.undo()
    assert {stats.batches for stats in seen} == {1}
