import copy

import numpy as np
import pytest

import cudabind as cb
from support.ledger import live_bytes
from support.running import all_succeed


def test_statistics_follow_allocations(device):
    on_device, pinned = device.empty(1000, "float32"), device.pinned(500, "float32")
    assert live_bytes(device) == (4000, 2000)
    on_device.close()
    del pinned
    memory = device.memory()
    assert live_bytes(device) == (0, 0)
    assert memory.peak_device_bytes >= 4000
    assert memory.cached_pinned_bytes >= 2000
    device.trim()
    assert device.memory().cached_device_bytes == device.memory().cached_pinned_bytes == 0


@pytest.mark.parametrize("kind", ["device", "pinned"])
@pytest.mark.parametrize("nbytes", [1 << 50, 1 << 70])
def test_running_out_of_memory_says_how_much(device, stream, kind, nbytes):
    allocate = device.empty if kind == "device" else device.pinned
    held = allocate(1234, "uint8")
    with pytest.raises(cb.OutOfMemory, match=f"out of {kind} memory: {nbytes:,} bytes.*1,234 in use"):
        allocate(nbytes, "uint8")
    stream.fill(held, 3)
    assert (stream.download(held) == 3).all()


def test_zeros_are_ready_for_any_stream(device, stream, other):
    for _ in range(3):  # so that dirty memory comes round again
        stream.fill(device.empty(5000, "int32"), -1)
        stream.synchronize()
        assert not other.download(device.zeros(5000, "int32")).any()
        assert not stream.download(device.zeros(5000, "int32", stream)).any()


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "cause"),
    [
        (-1, "float32", ValueError, "negative"),
        ((2, 1.5), "float32", TypeError, "integer"),
        (2, object, TypeError, "plain bytes"),
        (2, ">f4", TypeError, "byte order"),
    ],
)
def test_bad_shapes_and_dtypes_are_refused(device, shape, dtype, error, cause):
    with pytest.raises(error, match=cause):
        device.empty(shape, dtype)


@pytest.mark.parametrize(
    "index", [0, -1, 3, slice(1, 4), slice(-2, None), slice(4, 2), slice(3, 99)], ids=str
)
def test_indexing_matches_numpy(stream, index):
    array = np.arange(30, dtype="int16").reshape(5, 3, 2)
    np.testing.assert_array_equal(stream.download(stream.upload(array)[index]), array[index], strict=True)


def test_a_view_reinterprets_the_bytes(stream):
    array = np.arange(12, dtype="float32")
    view = stream.upload(array).view((2, -1), "uint16")
    np.testing.assert_array_equal(stream.download(view), array.view("uint16").reshape(2, 12), strict=True)


def test_bad_views_are_refused(device):
    buffer = device.empty(9, "uint8")
    with pytest.raises(ValueError, match="size mismatch"):
        buffer.view(2, "float32")
    with pytest.raises(ValueError, match="not aligned"):
        buffer[1:].view(2, "float32")
    with pytest.raises(ValueError, match="step 2"):
        buffer[::2]
    with pytest.raises(IndexError, match="row 9"):
        buffer[9]


def test_views_and_arrays_keep_the_memory(device, stream):
    with stream.upload(np.arange(8)) as whole:
        tail = whole[6:]
    with device.pinned(4, "int64") as pinned:
        array = pinned.numpy()
    stream.synchronize()
    assert live_bytes(device) == (64, 32)
    assert stream.download(tail).tolist() == [6, 7]
    del tail, array
    assert live_bytes(device) == (0, 0)


def test_device_memory_is_not_readable_from_the_host(device):
    buffer = device.empty(4, "float32")
    for misuse in (cb.Buffer.numpy, np.asarray, copy.copy):
        with pytest.raises(TypeError, match="stream.download"):
            misuse(buffer)


@pytest.mark.only("host")
def test_host_memory_is_poisoned(device, stream):
    assert np.isnan(stream.download(device.empty(16, "float32"))).all()
    with device.pinned(16, "float32") as first:
        first.numpy()[:] = 1
        address = first.ptr
    second = device.pinned(16, "float32")
    assert second.ptr == address
    assert np.isnan(second.numpy()).all()


def test_threads_allocate_and_drop_without_sharing_memory(device):
    def work(value):
        with device.stream() as stream:
            out = device.empty((200, 64), "int32")
            for row in range(200):
                scratch = device.empty(64, "int32", stream if row % 2 else None)
                stream.fill(scratch, value + row)
                stream.copy(out[row], scratch)
            return (stream.download(out) == value + np.arange(200)[:, None]).all()

    assert all(all_succeed(work, [0, 1000, 2000, 3000]))
