"""Arrays and streams, to and from the real torch, CuPy, JAX, numba and cuda.core."""

import gc

import cupy
import jax
import numba.cuda
import numpy as np
import pytest
import torch

import cudabind as cb
import share_with_frameworks
from adapters import Core, CuPy, Jax, Numba, Torch, read, same_dtype
from support.ordering import assert_held_back
from support.running import all_succeed

WITH_STREAMS = [Torch, CuPy, Numba, Core]
VALUES = np.arange(5000, dtype="float32")


def frameworks(*kinds):
    return pytest.mark.parametrize("theirs", kinds, indirect=True)


def samples(theirs):
    for dtype in theirs.dtypes:
        for shape in [(), (0, 3), (2, 3, 4)]:
            yield np.asarray(np.random.default_rng(0).integers(0, 5, shape).astype(dtype))


@frameworks(*WITH_STREAMS, Jax)
def test_their_arrays_are_wrapped_in_place(device, stream, theirs):
    for expected in samples(theirs):
        array = theirs.make(expected)
        wrapped = device.wrap(array, stream)
        assert wrapped.ptr == theirs.address(array) or not expected.size
        assert wrapped.readonly == isinstance(theirs, Jax)
        np.testing.assert_array_equal(stream.download(wrapped), expected.reshape(array.shape), strict=True)


@frameworks(*WITH_STREAMS, Jax)
def test_they_take_our_buffers_in_place(stream, theirs):
    for expected in samples(theirs):
        buffer = stream.upload(expected)
        array = theirs.take(buffer)
        assert tuple(array.shape) == expected.shape
        assert same_dtype(array.dtype, expected.dtype)
        assert theirs.address(array) == buffer.ptr or not expected.size
        buffer.close()
        stream.synchronize()
        stream.device.zeros(expected.shape, expected.dtype)
        np.testing.assert_array_equal(read(theirs.address(array), expected), expected)


@frameworks(Torch, CuPy, Numba)
def test_our_stream_waits_for_their_work(device, stream, gate, theirs):
    with theirs.on(side := theirs.new_stream()):
        array, source = theirs.make(VALUES * 0), theirs.make(VALUES)
        theirs.assign(source, theirs.make(VALUES))  # loads what it needs
        gate.stall(device.wrap_stream(side))
        theirs.assign(array, source)
        copy = stream.upload(array)
    assert_held_back(stream)
    gate.open()
    np.testing.assert_array_equal(stream.download(copy), VALUES)


@frameworks(Torch, CuPy, Core)
def test_their_stream_waits_for_our_work(device, stream, gate, theirs):
    with theirs.on(side := theirs.new_stream()):
        buffer, out = device.zeros(5000, "float32"), theirs.make(VALUES)
        theirs.assign(out, theirs.make(VALUES * 0))
        gate.stall(stream)
        stream.copy(buffer, VALUES)
        theirs.assign(out, theirs.take(buffer))
    assert_held_back(device.wrap_stream(side))
    gate.open()
    np.testing.assert_array_equal(read(theirs.address(out), VALUES), VALUES)


@pytest.mark.parametrize(
    "values_of",
    [lambda it: numba.cuda.as_cuda_array(it).copy_to_host(), lambda it: cupy.asarray(it).get()],
    ids=["numba", "CuPy"],
)
def test_a_consumer_of_the_cuda_array_interface_sees_pending_work(device, stream, values_of):
    buffer, ballast = device.zeros(5000, "float32"), device.empty(1 << 30, "uint8")
    values_of(buffer)
    for _ in range(200):  # it waits on the host, so a gate could not be opened
        stream.fill(ballast, 1)
    stream.copy(buffer, VALUES)
    assert not stream.done()
    np.testing.assert_array_equal(values_of(buffer), VALUES)


def test_work_is_ordered_through_jax_and_back_and_its_input_is_kept(device, stream, other, gate):
    double = jax.jit(lambda x: 2 * x)
    other.download(double(jax.numpy.from_dlpack(stream.upload(VALUES))))
    buffer = device.zeros(5000, "float32")
    address = buffer.ptr
    gate.stall(stream)
    stream.copy(buffer, VALUES)
    wrapped = device.wrap(double(jax.numpy.from_dlpack(buffer)), other)
    del buffer
    assert_held_back(other)
    assert device.empty(5000, "float32").ptr != address
    gate.open()
    np.testing.assert_array_equal(other.download(wrapped), 2 * VALUES)


@pytest.mark.parametrize(
    ("theirs", "default_stream"),
    [(Torch, True), *((kind, False) for kind in WITH_STREAMS)],
    indirect=["theirs"],
)
def test_memory_that_they_still_use_is_not_reused(device, stream, gate, theirs, default_stream):
    with theirs.on(side := torch.cuda.default_stream() if default_stream else theirs.new_stream()):
        buffer, out = stream.upload(VALUES), theirs.make(VALUES)
        theirs.assign(out, theirs.make(VALUES * 0))
        stream.synchronize()
        array = theirs.take(buffer)
        if isinstance(theirs, Numba | Core):  # which name no stream, or only a number
            buffer.used_on(side)
        gate.stall(device.wrap_stream(side))
        theirs.assign(out, array)
    del array, buffer
    device.memory()
    junk = [device.zeros(5000, "float32", stream) for _ in range(3)]
    stream.synchronize(5)
    assert device.memory().device_bytes == 4 * VALUES.nbytes
    gate.open()
    np.testing.assert_array_equal(read(theirs.address(out), VALUES), VALUES)
    assert device.memory().device_bytes == len(junk) * VALUES.nbytes


@frameworks(Torch, CuPy)
def test_their_memory_is_not_reused_while_we_use_it(device, stream, gate, theirs):
    array, out = theirs.make(VALUES), device.empty(5000, "float32")
    address = theirs.address(array)
    gate.stall(stream)
    stream.copy(out, array)
    del array
    assert theirs.address(theirs.make(VALUES * 0)) != address
    gate.open()
    np.testing.assert_array_equal(stream.download(out), VALUES)


@frameworks(*WITH_STREAMS)
def test_they_work_on_our_stream(device, stream, gate, theirs):
    source, out = theirs.make(VALUES), theirs.make(VALUES * 0)
    theirs.assign(out, theirs.make(VALUES * 0))
    wrapped = device.wrap(out)
    with theirs.on(adopted := theirs.adopt(stream)):
        gate.stall(stream)
        stream.fill(wrapped, -1)
        stream.submit(theirs.assign, out, source)
    assert device.wrap_stream(adopted).handle == stream.handle
    gate.open()
    np.testing.assert_array_equal(stream.download(wrapped), VALUES)


@frameworks(CuPy, Core)
def test_a_stream_that_its_owner_drops_or_closes_is_never_touched_again(device, theirs):
    buffers = [device.zeros(9, "float32") for _ in range(200)]
    for index, buffer in enumerate(buffers):
        with theirs.on(side := theirs.new_stream()):
            theirs.take(buffer)
        if index % 2 and isinstance(theirs, Core):
            buffer.used_on(side)
            side.close()
    del buffers, buffer, side
    gc.collect()
    device.synchronize()
    assert device.memory().device_bytes == 0


@frameworks(Torch, CuPy, Numba)
def test_a_strided_gpu_array_is_copied(device, stream, theirs):
    values, buffer = np.arange(16, dtype="float32").reshape(4, 4), device.zeros((4, 2), "float32")
    stream.copy(buffer, theirs.make(values)[:, :2])
    np.testing.assert_array_equal(stream.download(buffer), values[:, :2])


def test_torchs_host_tensors(device, stream):
    tensor = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)
    buffer, landing = stream.upload(tensor.T), torch.zeros(3, 4, dtype=torch.bfloat16)
    stream.copy(landing.T, buffer)
    assert torch.equal(landing, tensor)
    pinned = tensor.pin_memory()
    assert device.wrap(pinned).pinned
    assert device.wrap(pinned).ptr == device.register(pinned).ptr == pinned.data_ptr()
    assert device.register(tensor).ptr == tensor.data_ptr()
    assert torch.from_numpy(device.pinned(4, "int32").numpy()).is_pinned()


@frameworks(Torch, CuPy, Jax)
def test_a_thread_without_a_context_takes_their_arrays(stream, theirs):
    array = theirs.make(VALUES)
    [values] = all_succeed(lambda _: stream.download(array), [0])
    np.testing.assert_array_equal(values, VALUES)


def test_each_takes_a_pinned_buffer_in_place(device):
    torch.cuda.init()
    buffer, core = device.pinned(4, "int32"), Core()
    tensor, view = torch.from_dlpack(buffer), core.take(buffer)
    assert tensor.is_pinned()
    assert view.is_device_accessible
    addresses = tensor.data_ptr(), view.ptr, np.from_dlpack(buffer).ctypes.data, cupy.asarray(buffer).data.ptr
    assert set(addresses) == {buffer.ptr}


def test_managed_memory_is_wrapped(device, stream):
    array = cupy.ndarray(4, "int32", cupy.cuda.malloc_managed(16))
    stream.fill(device.wrap(array, stream), 3)
    stream.synchronize()
    assert array.tolist() == [3] * 4


def test_another_threads_global_torch_capture_survives(device, stream):
    tensor, graph, event = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph(), stream.record()
    declared = device.empty(4, "float32")
    torch.from_dlpack(declared)
    tensor += 1

    def work(_):
        declared.close()
        stream.record(event).done()
        return stream.download(stream.upload(np.ones(1 << 20))).sum(), device.memory()

    with torch.cuda.graph(graph):
        tensor += 1
        assert all_succeed(work, [0])[0][0] == 1 << 20
        with pytest.raises(cb.CaptureError):
            device.wrap_stream(torch.cuda.current_stream()).upload([1])
    graph.replay()
    assert tensor.tolist() == [3] * 4


@pytest.mark.parametrize(
    ("theirs", "take"),
    [(Torch, torch.from_dlpack), (CuPy, cupy.from_dlpack), (CuPy, cupy.asarray)],
    indirect=["theirs"],
    ids=["torch", "CuPy", "CuPy's asarray"],
)
def test_a_strict_capture_gives_buffers_only_to_a_stream_that_captures(device, stream, theirs, take):
    source, out = stream.upload(VALUES), device.zeros(5000, "float32")
    with theirs.on(adopted := theirs.adopt(stream)):
        theirs.assign(take(out), take(source))  # loads what it needs
    stream.fill(out, 0)
    stream.synchronize()
    with stream.capture(strict=True) as graph:
        with pytest.raises(cb.CaptureError, match="default stream is outside the capture"):
            take(out)
        with theirs.on(adopted):
            theirs.assign(take(out), take(source))
    assert not stream.download(out).any()
    stream.replay(graph)
    np.testing.assert_array_equal(stream.download(out), VALUES)


def test_a_strict_capture_lets_numba_choose_its_stream_later(device, stream):
    buffer = device.empty(4, "float32")
    torch.cuda.init()
    with stream.capture(strict=True):
        assert Numba().address(Numba().take(buffer)) == buffer.ptr


def test_sizes_past_4_gib(device, stream):
    count = (1 << 29) + 1001
    array = np.arange(count, dtype="int64")
    buffer = stream.upload(array)
    flat = buffer.view(-1, "uint8")
    for theirs in (Torch(), CuPy(), Numba(), Core(), Jax()):
        taken = theirs.take(flat)
        wrapped = device.wrap(taken, stream)
        assert (taken.shape[0], wrapped.ptr, wrapped.nbytes) == (8 * count, buffer.ptr, 8 * count)
    tensor = torch.from_dlpack(buffer)
    assert torch.equal(tensor, torch.arange(count, device="cuda"))
    tensor.neg_()
    stream.copy(array, tensor)
    assert array[-1] == 1 - count
    assert array.sum() == -count * (count - 1) // 2
    stream.copy(buffer, device.register(array))
    stream.fill(flat[1:], 1)
    assert stream.download(flat[-1]) == 1


def test_the_sample(capsys):
    share_with_frameworks.main()
    assert capsys.readouterr().out.splitlines() == [
        "torch shares our memory: True",
        "squared by CuPy: [ 1.  4.  9. 16.]",
        "in CuPy's memory: [ 9. 16.  7.  7.]",
        "summed by torch: 30.0",
    ]
