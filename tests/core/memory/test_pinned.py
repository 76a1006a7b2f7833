"""The pinned cache, its cap, and memory that is registered in place."""

import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from cudabind.core.memory import allocator as memory
from support.checking import checking
from support.internals import backend_of
from support.running import GLANCE, run_python

MIB = 1 << 20


@pytest.mark.parametrize("nbytes", [1, 4097, MIB + 1, 9 * MIB + 5, 64 * MIB + 4096])
def test_little_more_is_locked_than_was_asked_for(device, ledger, nbytes):
    with device.pinned(nbytes, "uint8"):
        ((_, locked),) = ledger.calls("allocate_pinned")
        assert nbytes <= locked <= nbytes + min(2 * MIB, max(nbytes // 4, 4096))
        assert (device.memory().pinned_bytes, device.memory().locked_bytes) == (nbytes, locked)
    assert device.memory().cached_pinned_bytes == locked
    device.pinned(nbytes, "uint8")
    assert len(ledger.calls("allocate_pinned")) == 1
    device.trim()
    assert device.memory().locked_bytes == device.memory().cached_pinned_bytes == 0


def test_the_cap_evicts_the_cache_and_then_refuses(device, limit):
    limit(4 * MIB)
    device.pinned(3 * MIB, "uint8")
    held = device.pinned(2 * MIB, "uint8")
    assert device.memory().locked_bytes == 2 * MIB
    expected = "3,145,728 bytes were asked for.*2,097,152 in use and 0 cached.*pinned_limit is 4,194,304"
    with pytest.raises(cb.OutOfMemory, match=expected):
        device.pinned(3 * MIB, "uint8")
    with pytest.raises(cb.OutOfMemory, match=expected):
        device.register(np.zeros(3 * MIB, "uint8"))
    del held
    assert device.register(np.zeros(3 * MIB, "uint8")).pinned
    assert device.pinned(3 * MIB, "uint8").pinned
    with pytest.raises(ValueError, match="negative"):
        limit(-1)


@given(
    st.lists(st.tuples(st.sampled_from(["pinned", "register", "drop"]), st.integers(1, 300_000)), max_size=12)
)
def test_the_statistics_are_those_of_the_driver_calls(device, ledger, limit, monkeypatch, steps):
    monkeypatch.setattr(memory.gc, "collect", int)  # slow, and there are no cycles here
    device.trim()
    limit(MIB)
    held = []
    for step, nbytes in steps:
        if step == "drop":
            del held[nbytes % 3 :: 3]
            continue
        try:
            new = device.pinned(nbytes, "u1") if step == "pinned" else device.register(np.empty(nbytes, "u1"))
        except cb.OutOfMemory:
            assert 1.25 * (sum(buffer.nbytes + 4096 for _, buffer in held) + nbytes + 4096) > MIB
        else:
            held.append((step, new))
            del new
        now = device.memory()
        assert now.locked_bytes == ledger.locked_bytes() <= MIB
        assert now.pinned_bytes == sum(buffer.nbytes for kind, buffer in held if kind == "pinned")
        assert now.registered_bytes == sum(buffer.nbytes for kind, buffer in held if kind == "register")


def test_a_registered_array_is_copied_in_place_and_without_waiting(device, stream, gate):
    array, source = np.zeros((100, 30), "int32"), stream.upload(np.arange(3000, dtype="int32"))
    registered = device.register(array)
    assert (registered.ptr, registered.shape, registered.pinned) == (array.ctypes.data, (100, 30), True)
    gate.stall(stream)
    stream.copy(registered, source)
    assert not array.any()
    gate.open()
    stream.synchronize()
    np.testing.assert_array_equal(array.ravel(), np.arange(3000))


def test_dropping_a_registered_array_neither_waits_nor_frees_it_early(device, stream, gate):
    array, out = np.arange(100_000), device.empty(100_000, "int64")
    alive, idle, registered = weakref.ref(array), device.register(np.ones(9999)), device.register(array)
    gate.stall(stream)
    stream.copy(out, registered)
    del array
    registered.close()
    idle.close()
    assert (device.memory().registered_bytes, device.memory().cached_pinned_bytes) == (800_000, 79_992)
    gate.open()
    np.testing.assert_array_equal(stream.download(out), np.arange(100_000))
    assert alive() is not None
    device.trim()
    assert alive() is None


def test_registrations_are_shared_and_partial_overlaps_refused(device, stream, ledger):
    array = np.arange(10_000)
    with device.register(array[:6000]):
        inner, wrapped = device.register(array[10:20]), device.wrap(array[30:40])
        with pytest.raises(ValueError, match="overlaps one that is registered"):
            device.register(array[5000:])
    del inner
    device.trim()
    assert wrapped.pinned
    assert device.memory().registered_bytes == 48_000
    assert len(ledger.calls("register")) == 1
    del wrapped
    np.testing.assert_array_equal(stream.download(device.register(array)), array)
    assert device.memory().locked_bytes - device.memory().cached_pinned_bytes == 0


def test_neighbours_in_one_page_are_registered_apart(device, stream):
    array = np.arange(64)
    first, second = device.register(array[:32]), device.register(array[32:])
    del first
    device.trim()
    assert stream.download(second).tolist() == list(range(32, 64))


def test_a_read_only_file_and_a_bytearray_can_be_registered(device, stream, tmp_path):
    np.save(tmp_path / "a b.npy", np.arange(5000.0))
    mapped = device.register(np.load(tmp_path / "a b.npy", mmap_mode="r"))
    assert stream.download(mapped)[-1] == 4999
    with pytest.raises(ValueError, match="read-only"):
        stream.fill(mapped, 0)
    data = bytearray(16)
    stream.fill(device.register(data), 7)
    with pytest.raises(BufferError):
        data.extend(bytes(MIB))
    stream.synchronize()
    assert data == bytes([7] * 16)


@pytest.mark.only("cuda")
def test_memory_that_is_pinned_already_is_not_registered_again(device, ledger):
    pinned = device.pinned(100, "uint8")
    assert device.register(pinned.numpy()).ptr == device.wrap(pinned.numpy()).ptr == pinned.ptr
    assert not ledger.calls("register")


@pytest.mark.parametrize(
    ("array", "error", "cause"),
    [
        (np.zeros((4, 4))[:, :2], ValueError, "not C-contiguous"),
        (np.zeros(4, ">f4"), TypeError, "byte order"),
        (np.zeros(4, object), TypeError, "plain bytes"),
        ([1, 2], TypeError, "no memory to share"),
    ],
)
def test_what_cannot_be_registered_is_refused(device, array, error, cause):
    with pytest.raises(error, match=cause):
        device.register(array)


def test_a_full_cap_waits_for_pending_work_but_not_for_ever(device, stream, gate, limit, monkeypatch):
    limit(3 * MIB)
    out = device.empty(2 * MIB, "uint8")
    gate.stall(stream)
    stream.copy(out, device.pinned(2 * MIB, "uint8"))
    monkeypatch.setattr(memory, "RECLAIM_SECONDS", GLANCE)
    with pytest.raises(cb.OutOfMemory, match=r"2,097,1\d\d in use"):
        device.pinned(2 * MIB, "uint8")
    monkeypatch.undo()
    monkeypatch.setattr(memory.gc, "collect", gate.open)  # so the work ends only once an attempt has failed
    assert device.pinned(2 * MIB, "uint8").pinned


def test_a_copy_keeps_its_deadline_while_it_cannot_empty_a_full_cache(device, stream, other, gate, limit):
    out, values = device.empty(4, "int64"), np.arange(4)
    device.pinned(4 * MIB, "uint8")
    limit(device.memory().locked_bytes)
    gate.stall(other)
    with pytest.raises(cb.Timeout, match="4,194,304 cached.*still busy"):
        stream.copy(out, values, timeout=GLANCE)
    gate.open()
    stream.copy(out, values)
    assert stream.download(out).tolist() == [0, 1, 2, 3]


@pytest.mark.only("host")
def test_a_registration_that_was_dropped_on_another_device_is_out_of_the_way(device):
    array, far = np.zeros(9999), cb.Device("host:1")
    far.register(array[:100])
    assert device.register(array).pinned
    far.register(array)
    device.trim()
    assert device.memory().locked_bytes == far.memory().locked_bytes == 0


@pytest.mark.parametrize("call", ["register", "unregister", "free_pinned"])
def test_ctrl_c_after_a_slow_driver_call_loses_nothing(device, stream, ledger, monkeypatch, call):
    def interrupted(*args):
        monkeypatch.undo()
        getattr(backend_of(device), call)(*args)
        raise KeyboardInterrupt

    def work():
        device.register(np.arange(9999)), device.pinned(9999, "uint8")
        device.trim()

    monkeypatch.setattr(backend_of(device), call, interrupted)
    with pytest.raises(KeyboardInterrupt):
        work()
    assert stream.download(device.register(np.arange(9999)))[-1] == 9998
    device.trim()
    assert device.memory().locked_bytes == ledger.locked_bytes() == 0


@pytest.mark.only("host")
def test_memory_that_another_devices_stream_has_finished_with_is_reclaimed(device, limit):
    limit(3 * MIB)
    far = cb.Device("host:1").stream()
    far.fill(device.pinned(2 * MIB, "uint8"), 0)
    assert device.pinned(2 * MIB, "uint8").pinned


def test_a_request_that_only_rounding_puts_past_the_cap_says_so(device, limit):
    limit(3_000_000)
    with pytest.raises(cb.OutOfMemory, match="Rounded up, the block takes 3,145,728"):
        device.pinned(3_000_000, "uint8")


@pytest.mark.parametrize("nbytes", [4096, (9 << 20) + 1])
def test_pinned_memory_is_whole_on_both_sides_of_a_fork(device, nbytes):
    code = """
        import os, sys
        import cudabind as cb
        stream = cb.Device(sys.argv[1]).stream()
        pinned = stream.device.pinned(int(sys.argv[2]), "uint8")
        array, (go, going) = pinned.numpy(), os.pipe()
        array[:] = 1
        if not (child := os.fork()):
            os.read(go, 1)
            os._exit(int(array[-1]))
        array[:-1] = 2
        seen = stream.download(stream.upload(pinned))[:-1]
        os.write(going, b" ")
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), seen.min(), seen.max())
    """
    assert run_python(code, device, nbytes) == "1 2 2"


@pytest.mark.parametrize("read", [np.array, np.from_dlpack, memoryview])
@pytest.mark.parametrize("checked", [False, True])
def test_an_export_waits_for_a_write_through_another_buffer_over_the_memory(
    device, stream, gate, read, checked
):
    array = np.zeros(8, "int32")
    with checking(checked):
        whole, part = device.register(array), device.register(array[2:4])
        gate.stall(stream)
        stream.fill(whole, 7)
        threading.Timer(GLANCE, gate.open).start()
        assert read(part).tolist() == [7, 7]
