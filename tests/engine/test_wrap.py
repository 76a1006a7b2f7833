"""Taking other libraries' arrays. tests/frameworks does so with the real ones."""

import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import cudabind as cb
from support.internals import backend_of
from support.kernels import AXPY, axpy
from support.ledger import live_bytes
from support.running import GLANCE


class Versioned:
    """Shows nothing of an array but DLPack."""

    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Legacy(Versioned):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Interface:
    """Shows nothing of a buffer but `__cuda_array_interface__`."""

    def __init__(self, buffer, **changes):
        self.buffer = buffer
        self.__cuda_array_interface__ = buffer.__cuda_array_interface__ | changes


DTYPES = ["bool", "int8", "uint64", "float16", "bfloat16", "float8_e5m2", "float32", "complex128"]
SHAPES = [(), (0, 3), (2, 1, 4)]


def sample(shape, dtype):
    return np.random.default_rng(0).integers(0, 5, shape).astype(getattr(ml_dtypes, dtype, dtype))


@pytest.mark.parametrize("protocol", [Versioned, Legacy])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_dlpack_brings_a_buffer_back_unchanged(device, stream, other, protocol, shape):
    for dtype in DTYPES:
        buffer = stream.upload(sample(shape, dtype))
        wrapped = device.wrap(protocol(buffer), other)
        assert wrapped.ptr == buffer.ptr or not buffer.size
        np.testing.assert_array_equal(other.download(wrapped), sample(shape, dtype), strict=True)


@pytest.mark.only("host")
@pytest.mark.parametrize("protocol", [Versioned, Legacy, memoryview, np.asarray])
@pytest.mark.parametrize("dtype", ["bool", "float16", "int64"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_host_device_works_in_numpys_memory(device, stream, protocol, dtype, shape):
    array = np.zeros(shape, dtype)
    wrapped = device.wrap(protocol(array))
    assert (wrapped.shape, wrapped.dtype) == (shape, dtype)
    stream.fill(wrapped, 1)
    stream.synchronize()
    np.testing.assert_array_equal(array, np.ones(shape, dtype))


@given(data=st.data(), protocol=st.sampled_from([Versioned, memoryview, np.asarray]))
def test_any_layout_is_moved_right_and_wrapped_right(stream, data, protocol):
    base = np.arange(120, dtype="int16").reshape(4, 5, 6).transpose(data.draw(st.permutations(range(3))))
    array = np.asarray(base[data.draw(arrays.basic_indices(base.shape, allow_newaxis=True))])
    expected, host = array.copy(), cb.Device("host")
    buffer = stream.upload(protocol(array))
    array[...] = 0
    stream.copy(protocol(array), buffer)
    np.testing.assert_array_equal(array, expected)
    with host.stream() as own:
        np.testing.assert_array_equal(own.download(host.wrap(protocol(array))), expected, strict=True)


@pytest.mark.parametrize(
    ("array", "error", "cause"),
    [
        (np.zeros(4, ">i4"), TypeError, "byte order"),
        (np.zeros(9, "uint8")[1:].view("float32"), ValueError, "not aligned"),
        (np.zeros(2, object), TypeError, "plain bytes"),
        ("text", TypeError, "no memory to share"),
        (type("Metal", (), {"__dlpack_device__": lambda _: (8, 0)})(), ValueError, "DLPack type 8"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(device, array, error, cause):
    with pytest.raises(error, match=cause):
        device.wrap(array)


@pytest.mark.only("cuda")
def test_a_gpu_does_not_wrap_pageable_memory(device):
    with pytest.raises(ValueError, match="pageable host memory.*device.register"):
        device.wrap(np.zeros(4))


def test_a_wrapped_array_lives_until_its_work_is_done(device, stream, gate):
    wrapped = device.wrap(Versioned(device.zeros(100, "uint8")))
    gate.stall(stream)
    stream.fill(wrapped, 1)
    del wrapped
    assert live_bytes(device)[0] == 100
    gate.open()
    stream.synchronize()
    assert live_bytes(device)[0] == 0


def test_read_only_memory_is_never_written(device, stream):
    array = np.ones(4, "float32")
    array.flags.writeable = False
    fixed, free = device.register(array), device.zeros(4, "float32")
    AXPY.load(device)
    for misuse in (
        lambda: stream.copy(fixed, free),
        lambda: stream.copy(fixed[1:], np.zeros(3, "float32")),
        lambda: stream.fill(fixed, 0),
        lambda: axpy(stream, fixed, free),
        lambda: stream.submit(int, writes=[fixed]),
        lambda: fixed.numpy().fill(0),
        lambda: np.from_dlpack(fixed).fill(0),
        lambda: stream.fill(device.wrap(Versioned(fixed)), 0),
    ):
        with pytest.raises(ValueError, match="read-only"):
            misuse()
    with pytest.raises(BufferError, match="read-only"):
        fixed.__dlpack__()
    axpy(stream, free, fixed)
    assert stream.download(free).tolist() == array.tolist() == [1] * 4


def test_two_wrappings_of_one_array_are_seen_to_overlap(device, stream):
    buffer = device.zeros(8, "int32")
    with pytest.raises(ValueError, match="overlap"):
        stream.copy(device.wrap(Versioned(buffer[:4])), device.wrap(Versioned(buffer[2:6])))


def test_pinned_memory_has_the_buffer_protocol(device, tmp_path):
    with device.pinned((2, 3), "float16") as buffer:
        buffer.numpy()[:] = 1.5
        view = memoryview(buffer)
        assert np.asarray(buffer).ctypes.data == buffer.ptr
        (tmp_path / "file").write_bytes(buffer)
    assert (view.shape, view.format, live_bytes(device)[1]) == ((2, 3), "e", 12)
    assert bytes(view) == (tmp_path / "file").read_bytes() == np.full(6, 1.5, "float16").tobytes()
    assert np.asarray(device.pinned(2, "bfloat16")).dtype == ml_dtypes.bfloat16
    with pytest.raises(TypeError, match="device memory"):
        memoryview(device.empty(1, "uint8"))


@pytest.mark.parametrize("make", ["empty", "pinned"])
def test_memory_is_kept_for_work_on_a_declared_stream(device, stream, other, gate, make):
    buffer = getattr(device, make)(1000, "uint8")
    address, export = buffer.ptr, buffer.__dlpack__(stream=-1)
    buffer[500:].used_on(stream)
    del buffer
    gate.stall(stream)  # stands for the other framework's work, which comes after the declaration
    del export
    device.memory()
    assert getattr(device, make)(1000, "uint8").ptr != address
    gate.open()
    stream.synchronize()
    assert getattr(device, make)(1000, "uint8").ptr == address


@pytest.mark.only("host")  # on a GPU no Python runs there
def test_ctrl_c_while_dropping_leaves_no_declared_stream_out(device, stream, other, gate, monkeypatch):
    def interrupted(handle):
        raise KeyboardInterrupt

    buffer = device.empty(100, "uint8")
    gate.stall(other)
    buffer.used_on(stream), buffer.used_on(other)
    with monkeypatch.context() as patch:
        patch.setattr(backend_of(device), "is_capturing", interrupted)
        with pytest.raises(KeyboardInterrupt):
            buffer.close()
    assert live_bytes(device)[0] == 100


def test_a_wrapped_array_is_kept_for_a_declared_stream_that_is_closed(device, gate):
    array, stream = np.zeros(10), cb.Device("host").stream()
    alive, wrapped = weakref.ref(array), stream.device.wrap(array)
    wrapped.used_on(stream)
    gate.stall(stream)
    stream.close()
    del array, wrapped
    stream.device.memory()
    assert alive() is not None
    gate.open()
    stream.device.synchronize()
    assert alive() is None


@pytest.mark.parametrize("pending", ["fill", "allocation"])
def test_a_wrapped_buffer_is_ready_like_any_other_array(device, stream, other, gate, pending):
    gate.stall(stream)
    buffer = device.empty(4, "int8", stream if pending == "allocation" else None)
    if pending == "fill":
        stream.fill(buffer, 1)
    with pytest.raises(cb.Timeout):
        device.wrap(buffer, timeout=GLANCE)
    device.wrap(buffer, other)
    with pytest.raises(cb.Timeout):
        other.synchronize(GLANCE)


@pytest.mark.only("host")
def test_a_host_buffer_has_no_cuda_array_interface(device):
    assert not hasattr(device.empty(1, "uint8"), "__cuda_array_interface__")


@pytest.mark.only("cuda")
def test_the_default_stream_can_be_wrapped_but_not_the_per_thread_one(device):
    with device.wrap_stream(0) as default:
        default.record(default.record()).synchronize()
        assert default.download(default.upload([5])) == [5]
    with pytest.raises(ValueError, match="per-thread"):
        device.wrap_stream(2)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("protocol", [Versioned, Legacy, Interface])
@pytest.mark.parametrize("producers", [1, 2])
def test_an_import_is_ordered_after_its_producers(device, stream, other, gate, protocol, producers):
    buffer, second = device.zeros(2, "int32"), device.stream()
    gate.stall(stream)
    stream.fill(buffer[0], 5)
    (second if producers == 2 else stream).fill(buffer[1], 6)
    wrapped = device.wrap(protocol(buffer), other)
    with pytest.raises(cb.Timeout):
        other.synchronize(GLANCE)
    with pytest.raises(cb.Timeout):
        device.wrap(protocol(buffer), timeout=GLANCE)
    gate.open()
    assert other.download(wrapped).tolist() == [5, 6]


@pytest.mark.only("cuda")
def test_the_cuda_array_interface_keeps_its_memory_and_its_stream(device, other):
    with device.stream() as stream, stream.upload(np.zeros(3, [("a", "i4"), ("b", "f4")])) as buffer:
        consumer = Interface(buffer)
    assert live_bytes(device)[0] == 24
    assert other.download(consumer).dtype.names == ("a", "b")
    assert device.empty((0, 2), "int8").__cuda_array_interface__["data"] == (0, False)


@pytest.mark.only("cuda")
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"strides": (6,)}, "not aligned"),
        ({"typestr": ">i4"}, "byte order"),
        ({"mask": object()}, "masked"),
        ({"data": (4096, False)}, "cannot address"),
    ],
)
def test_a_bad_cuda_array_interface_is_refused(device, stream, changes, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        stream.download(Interface(device.empty(4, "int32"), **changes))


def test_an_error_names_the_operand_that_was_refused(device, stream):
    with pytest.raises(ValueError, match="(?s)not aligned.*That array is fill's destination"):
        stream.fill(device.pinned(9, "uint8").numpy()[1:].view("float32"), 0)
