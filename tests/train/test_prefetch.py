import threading

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.ledger import live_bytes
from support.running import GLANCE, PATIENCE


class Counting:
    """Batch i is filled with i. `before` runs ahead of each read."""

    fields = (train.Field((256,), np.dtype("int32")),)

    def __init__(self, before=lambda index: None):
        self.before = before

    def read(self, index, out):
        self.before(index)
        out[0][:] = index
        return 256


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_batches_arrive_as_the_source_gives_them(stream, depth):
    random = np.random.default_rng(0)
    arrays = random.integers(0, 256, (50, 3, 5), "uint8"), random.random(50), np.zeros((50, 0))
    source = train.ArraySource(arrays, 8, shuffle=True, epochs=3)
    with train.Prefetcher(source, stream, depth) as batches:
        for batch, expected in zip(batches, source, strict=True):
            for buffer, array in zip(batch, expected, strict=True):
                np.testing.assert_array_equal(stream.download(buffer), array, strict=True)
        assert next(batches, None) is None


def test_records_of_mixed_byte_order_arrive_in_this_machines(stream):
    records = np.array([(1, 2.5), (3, 4.5)], [("a", ">i4"), ("b", "<f4")])
    with train.Prefetcher(train.ArraySource(records, 2), stream) as batches:
        assert stream.download(*next(batches)).tolist() == records.tolist()


def test_the_consumer_waits_for_the_upload_on_the_device(device, stream, gate):
    stalled, seen = threading.Event(), device.zeros(256, "int32")
    with train.Prefetcher(Counting(lambda _: stalled.wait(PATIENCE)), stream) as batches:
        gate.stall(batches._producer.stream)
        stalled.set()
        stream.copy(seen, *next(batches))
        with pytest.raises(cb.Timeout):
            stream.synchronize(GLANCE)
        gate.open()
        assert (stream.download(seen) == 0).all()


def test_a_slot_is_not_overwritten_before_the_consumer_is_done_with_it(device, stream, gate):
    seen = device.zeros((3, 256), "int32")
    with train.Prefetcher(Counting(), stream, depth=2) as batches:
        gate.stall(stream)
        for index in range(3):
            stream.copy(seen[index], *next(batches))
        with pytest.raises(cb.Timeout):
            batches._producer.stream.synchronize(GLANCE)
        gate.open()
        assert (range(3) == stream.download(seen).T).all()


def test_pinned_memory_is_not_refilled_before_it_is_uploaded(device, stream, gate):
    seen, fifth_read = device.zeros((4, 256), "int32"), threading.Event()
    with train.Prefetcher(Counting(lambda index: index == 4 and fifth_read.set()), stream, 2) as batches:
        gate.stall(stream)
        for index in range(4):
            stream.copy(seen[index], *next(batches))
        assert not fifth_read.wait(GLANCE)
        gate.open()
        assert (range(4) == stream.download(seen).T).all()


def test_all_slots_are_allocated_before_the_thread_starts(device, stream):
    held = []
    with train.Prefetcher(Counting(lambda _: held.append(live_bytes(device))), stream, 4) as batches:
        addresses = {next(batches)[0].ptr for _ in range(30)}
    assert len(addresses) == 4
    assert set(held) == {(4096, 4096)}


def test_a_sources_exception_comes_in_its_place(stream):
    with train.Prefetcher(Counting(lambda index: 1 / (2 - index)), stream) as batches:
        assert [stream.download(*next(batches))[0] for _ in range(2)] == [0, 1]
        with pytest.raises(ZeroDivisionError) as caught:
            next(batches)
        assert "read" in [entry.name for entry in caught.traceback]
        assert next(batches, None) is None


def test_a_timeout_loses_no_batch(stream):
    ready = threading.Event()
    with train.Prefetcher(Counting(lambda _: ready.wait(PATIENCE)), stream, timeout=0.3) as batches:
        with pytest.raises(cb.Timeout, match="no batch came"):
            next(batches)
        ready.set()
        assert stream.download(*next(batches))[0] == 0


def test_closing_does_not_wait_for_a_stalled_stream_and_spoils_no_batch(device, stream, gate):
    seen = device.zeros((4, 256), "int32")
    with train.Prefetcher(Counting(), stream, 2) as batches:
        gate.stall(stream)
        for index in range(4):
            stream.copy(seen[index], *next(batches))
    assert "cudabind prefetch" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(cb.Closed, match="Prefetcher"):
        next(batches)
    gate.open()
    assert (range(4) == stream.download(seen).T).all()


def test_closing_abandons_a_stuck_source(stream):
    entered, released, finished = threading.Event(), threading.Event(), []

    def stuck(_):
        entered.set()
        finished.append(released.wait(PATIENCE))

    with train.Prefetcher(Counting(stuck), stream):
        assert entered.wait(PATIENCE)
    assert not finished
    released.set()


def test_dropping_a_prefetcher_stops_its_thread(stream):
    batches = train.Prefetcher(Counting(), stream)
    thread = batches._thread
    del batches
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_bad_arguments_are_refused(stream):
    with pytest.raises(TypeError, match="list has not"):
        train.Prefetcher([np.ones(1)], stream)
    with pytest.raises(ValueError, match="depth"):
        train.Prefetcher(Counting(), stream, 0)
    with train.Prefetcher(Counting(), stream) as batches, pytest.raises(cb.CaptureError), stream.capture():
        next(batches)
