"""Taking torch's tensors, and giving it buffers."""

import threading

import numpy as np
import pytest
import torch

import cudabind as cb
from cudabind import train
from support.running import GLANCE, PATIENCE

# How each is made of [1+2j, 3-4j], and its values.
LAZY = {
    "negated": (lambda z: z.conj().imag, [-2, 4]),
    "negated and contiguous": (lambda z: z[:1].conj().imag, [-2]),
    "negated bfloat16": (lambda z: torch._neg_view(z.real.bfloat16()), [-1, -3]),
    "conjugated": (lambda z: z.conj(), [1 - 2j, 3 + 4j]),
    "negated and conjugated": (lambda z: torch._neg_view(z.conj()), [-1 + 2j, -3 - 4j]),
    "zeroed": (lambda z: torch._efficientzerotensor(2, device=z.device), [0, 0]),
}
each_lazy = pytest.mark.parametrize("kind", LAZY)
each_place = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.only("cuda"))])


def lazy(kind, where="cpu"):
    make, values = LAZY[kind]
    return make(torch.tensor([1 + 2j, 3 - 4j], device=where)), values


@each_lazy
@each_place
def test_copies_take_a_lazy_tensors_values(device, stream, kind, where):
    tensor, values = lazy(kind, where)
    uploaded = stream.upload(tensor)
    assert stream.download(uploaded).tolist() == values
    for dst in (device.empty(uploaded.shape, uploaded.dtype), device.pinned(uploaded.shape, uploaded.dtype)):
        stream.copy(dst, tensor)
        assert stream.download(dst).tolist() == values
    if where == "cuda":
        assert stream.download(tensor).tolist() == values


@each_lazy
@each_place
def test_a_lazy_tensors_memory_is_never_shared(device, stream, kind, where):
    tensor, values = lazy(kind, where)
    source = stream.upload(torch.ones(tensor.shape, dtype=tensor.dtype))
    calls = [device.wrap, lambda it: device.wrap(it, stream), lambda it: stream.copy(it, source)]
    for call in calls + [device.register] * (where == "cpu"):
        with pytest.raises(ValueError, match=rf"lazily {kind.split()[0]}.*clone\(\)"):
            call(tensor)
    stream.synchronize(PATIENCE)
    assert tensor.clone().tolist() == values


@each_lazy
def test_as_numpy_gives_a_lazy_tensors_values(kind):
    tensor, values = lazy(kind)
    assert cb.as_numpy(tensor).tolist() == values


def test_lazy_tensors_inside_lists_give_their_values(stream):
    tensor, values = lazy("negated")
    assert cb.as_numpy([tensor, tensor]).tolist() == [values] * 2
    assert stream.download(stream.upload([tuple(tensor)])).tolist() == [values]


def test_other_tensors_are_not_copied():
    tensor = torch.ones(3)
    assert cb.as_numpy(tensor).ctypes.data == tensor.data_ptr()


SOURCES = {
    "arrays": lambda tensor: train.ArraySource([tensor], len(tensor)),
    "dataset": lambda tensor: train.DatasetSource(tensor, len(tensor)),
    "batches": lambda tensor: [(tensor,)],
}


@each_lazy
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_the_prefetcher_delivers_a_lazy_tensors_values(stream, kind, source):
    tensor, values = lazy(kind)
    with train.Prefetcher(source(tensor), stream) as batches:
        assert stream.download(next(batches)[0], PATIENCE).tolist() == values


@pytest.mark.parametrize("how", ["pinned", "registered"])
def test_a_pinned_buffer_becomes_a_cpu_tensor_after_its_pending_work(device, stream, gate, how):
    buffer = device.pinned(4, "float32") if how == "pinned" else device.register(np.empty(4, "float32"))
    buffer.numpy()[...] = 0
    source = stream.upload(np.arange(4, dtype="float32"))
    gate.stall(stream)
    stream.copy(buffer, source)
    opener = threading.Timer(GLANCE, gate.open)
    opener.start()
    tensor = torch.from_dlpack(buffer)
    values = tensor.tolist()
    opener.join()
    assert (values, tensor.device.type, tensor.data_ptr()) == ([0, 1, 2, 3], "cpu", buffer.ptr)
