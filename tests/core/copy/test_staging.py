"""Copies between pageable memory and a device, through the pinned ring."""

import array as stdlib_array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from cudabind._backends import limits
from cudabind._engine import stream_state, waits
from cudabind.core.copy import staging
from support.internals import allocator_of, state_of
from support.running import GLANCE, all_succeed, run_python

MIB = 1 << 20
NOISE = np.random.default_rng(0).integers(0, 256, 5 * MIB, "uint8")


@pytest.fixture
def small_ring(monkeypatch):
    monkeypatch.setattr(staging, "LARGEST_SLOT", 4096)
    return staging.SLOTS * 4096


@given(nbytes=st.integers(0, 600_000) | st.integers(MIB - 70, 4 * MIB), start=st.integers(0, 70))
def test_any_size_and_alignment_arrives_whole_on_many_threads(stream, monkeypatch, nbytes, start):
    monkeypatch.setattr(limits, "cores", lambda: 7)
    source, landing = NOISE[start : start + nbytes], np.full(nbytes + 200, 7, "uint8")
    stream.copy(landing[100 - start :][:nbytes], stream.upload(source))
    expected = np.concatenate(
        [np.full(100 - start, 7), source, np.full(100 + start, 7)], dtype="u1", casting="unsafe"
    )
    assert np.array_equal(landing, expected)


def test_a_copy_far_larger_than_the_ring_pins_only_the_ring(device, stream, small_ring):
    assert np.array_equal(stream.download(stream.upload(NOISE[:500_000])), NOISE[:500_000])
    assert device.memory().locked_bytes <= small_ring + 4096


def test_uploads_wait_only_once_the_ring_is_full(device, stream, other, gate, small_ring):
    source, buffer = np.empty(1024, "uint8"), device.empty((17, 1024), "uint8")
    gate.stall(stream)
    for row in range(small_ring // 1024):
        source[:] = row
        stream.copy(buffer[row], source, timeout=0)
    with pytest.raises(cb.Timeout):
        stream.copy(buffer[16], source, timeout=GLANCE)
    assert device.memory().pinned_bytes == small_ring + 8  # the gate's
    assert np.array_equal(other.download(other.upload(NOISE[:50_000])), NOISE[:50_000])
    gate.open()
    assert (stream.download(buffer[:16]) == np.arange(16)[:, None]).all()


@pytest.mark.usefixtures("unobserved")
def test_a_shared_slot_starts_over_only_once_its_copies_are_done(device, stream, gate):
    buffer = stream.upload(np.zeros((3, 100), "uint8"))
    stream.synchronize()
    gate.stall(stream)
    for row in range(3):
        stream.copy(buffer[row], np.full(100, row + 1, "uint8"))
    assert device.memory().pinned_bytes // MIB == 1  # one slot
    gate.open()
    assert (stream.download(buffer).T == [1, 2, 3]).all()


def test_a_large_source_may_be_changed_once_the_call_returns(stream, gate):
    source = NOISE.copy()
    gate.stall(stream)
    buffer = stream.upload(source)
    source[:] = 0
    gate.open()
    assert np.array_equal(stream.download(buffer), NOISE)


def test_a_download_that_timed_out_never_writes_its_array_later(stream, gate):
    buffer, landing = stream.upload(NOISE), np.zeros_like(NOISE)
    gate.stall(stream)
    with pytest.raises(cb.Timeout):
        stream.copy(landing, buffer, timeout=GLANCE)
    gate.open()
    stream.synchronize()
    assert not landing.any()


def test_the_ring_shrinks_to_fit_under_the_cap(device, stream, ledger, limit):
    limit(MIB)
    held = device.pinned(MIB // 2, "uint8")
    assert np.array_equal(stream.download(stream.upload(NOISE)), NOISE)
    assert held.nbytes < ledger.locked_bytes() <= MIB


def test_dropped_registrations_do_not_shrink_the_ring(device, limit):
    limit(8 * MIB)
    device.register(np.zeros(8 * MIB, "uint8"))
    device.memory()
    assert staging.largest_slot(state_of(device)) == MIB


@pytest.mark.parametrize("way", ["from the array", "to the array"])
@pytest.mark.parametrize("shift", [-5000, 5000])
def test_an_array_may_overlap_the_pinned_buffer(device, stream, small_ring, way, shift):
    pinned, expected = device.pinned(100_000, "uint8"), NOISE[:100_000].copy()
    pinned.numpy()[:] = expected
    dst, src = slice(10_000, 90_000), slice(10_000 + shift, 90_000 + shift)
    expected[dst] = expected[src]
    stream.copy(
        *(
            (pinned[dst], pinned.numpy()[src])
            if way == "from the array"
            else (pinned.numpy()[dst], pinned[src])
        )
    )
    assert np.array_equal(stream.download(pinned), expected)


def test_threads_can_share_a_stream_and_its_ring(stream, small_ring):
    def work(seed):
        pieces = [NOISE[seed + i :][: 1 + 997 * i % 9000] for i in range(40)]
        return all(np.array_equal(stream.download(stream.upload(piece)), piece) for piece in pieces)

    assert all(all_succeed(work, [0, 100, 200]))


def test_small_copies_on_a_stream_that_is_never_synchronized_keep_memory_flat(device, stream, small_ring):
    target, pinned, most = device.empty(256, "uint8"), device.pinned(256, "uint8"), 0
    for _ in range(3000):
        stream.copy(target, NOISE[:256])
        stream.copy(target, pinned)
        most = max(most, len(stream_state(stream).held))
    assert most < 500
    assert allocator_of(device).statistics().locked_bytes <= small_ring + 2 * 4096


def test_any_object_with_the_buffer_protocol_can_be_copied(stream):
    buffer, landing = stream.upload(b"abc\0"), bytearray(4)
    stream.copy(landing, buffer)
    assert landing == b"abc\0"
    doubles = stdlib_array.array("d", [0, 0])
    stream.copy(doubles, stream.upload(memoryview(np.array([1.5, 9, 2.5]))[::2]))
    assert doubles.tolist() == [1.5, 2.5]
    with pytest.raises(ValueError, match="read-only"):
        stream.copy(b"1234", buffer)
    with pytest.raises(TypeError, match="list has no memory to share"):
        stream.copy([0] * 4, buffer)


@pytest.mark.parametrize(("cores", "helpers"), [(1, 0), (6, 3)])
def test_the_helper_threads_follow_the_affinity_and_serve_every_device(cores, helpers):
    code = """
        import os, sys
        import numpy as np
        import cudabind as cb
        cb._backends.limits._cores_of_rank = lambda: 64
        os.sched_getaffinity = lambda _: range(int(sys.argv[1]))
        streams = [device.stream() for device in cb.devices("host", 3)]
        before = len(os.listdir("/proc/self/task"))
        for stream in streams:
            stream.download(stream.upload(np.ones(8 << 20, "uint8")))
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert int(run_python(code, cores)) == helpers


@pytest.mark.parametrize("writer", ["the same stream", "a stream that it waits for"])
def test_a_source_that_queued_work_writes_is_read_after_that_work(device, stream, gate, writer):
    array = device.pinned(8, "int32").numpy()
    array[:] = 0
    first = stream if writer == "the same stream" else device.stream()
    gate.stall(first)
    first.fill(array[:4], 7)
    stream.wait(first)
    untouched = stream.upload(array[4:])
    with pytest.raises(cb.Timeout):
        stream.upload(array[2:], timeout=0)
    gate.open()
    assert stream.download(stream.upload(array[2:])).tolist() == [7, 7, 0, 0, 0, 0]
    assert stream.download(untouched).tolist() == [0] * 4


@pytest.mark.parametrize("way", ["np.array", "memoryview", "a list"])
def test_pinned_memory_is_read_after_its_pending_download(device, stream, gate, monkeypatch, way):
    def wait(*args, usual=waits.wait):
        gate.open()
        usual(*args)

    pinned, values = device.pinned(4, "int32"), stream.upload(np.arange(4, dtype="int32"))
    (array := pinned.numpy())[:] = -1
    gate.stall(stream)
    stream.copy(pinned, values)
    monkeypatch.setattr(waits, "wait", wait)
    if way == "a list":
        assert stream.download(stream.upload([array, array])).tolist() == [[0, 1, 2, 3]] * 2
    else:
        assert (np.array if way == "np.array" else memoryview)(pinned).tolist() == [0, 1, 2, 3]
