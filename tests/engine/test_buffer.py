"""A buffer's views."""

import copy

import numpy as np
import pytest

import cudabind as cb
from support.ledger import live_bytes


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
    with pytest.raises(IndexError, match="too many indices"):
        buffer[0, 0]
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
