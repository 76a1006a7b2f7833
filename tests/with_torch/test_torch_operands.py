"""Every operation takes torch's tensors and dtypes as they are."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import cudabind as cb
from support.kernels import AXPY
from support.running import PATIENCE


class Subclass(torch.Tensor):
    """Has no table of C functions that cudabind would trust."""


KINDS = {
    "tensor": lambda it: it,
    "parameter": nn.Parameter,
    "in a graph": lambda it: it.requires_grad_() * 1,
    "subclass": lambda it: it.as_subclass(Subclass).requires_grad_(),
}


@pytest.fixture(params=KINDS)
def make(request, place):
    return lambda values: KINDS[request.param](torch.tensor(values, dtype=torch.float32, device=place))


def values(stream, tensor):
    stream.synchronize(PATIENCE)
    return tensor.tolist()


def test_a_fill_and_a_launch(stream, make):
    x, y = make([1, 2, 3]), make([0, 0, 0])
    stream.fill(y, 10)
    stream.launch(AXPY, 1, 32, y, x, 2.0, 3)
    assert values(stream, y) == [12, 14, 16]


def test_copies(stream, make):
    x, y = make([1, 2, 3]), make([0, 0, 0])
    stream.copy(y, stream.upload(x))
    assert values(stream, y) == [1, 2, 3]


def test_a_product_and_random_numbers(stream, make):
    a, out = make([[1, 2], [3, 4]]), make([[0, 0], [0, 0]])
    with cb.Blas(stream) as blas, cb.Random(stream, 0) as random:
        blas.gemm(a, a, out)
        random.uniform(a, 7, 8)
    assert values(stream, out) == [[7, 10], [15, 22]]
    assert all(7 <= each < 8 for row in values(stream, a) for each in row)


def test_a_collective_with_a_scale(device, stream, make):
    x = make([1, 2])
    with cb.Comm.init_all([device], PATIENCE)[0] as comm:
        comm.all_reduce(x, scale=make([3]), stream=stream)
        assert values(stream, x) == [3, 6]


def test_a_buffer_does_not_keep_the_tensors_graph(device, stream, place):
    leaf = torch.ones(3, device=place, requires_grad=True)
    buffer, alive = device.wrap(leaf * 2, stream), weakref.ref(leaf)
    del leaf
    assert alive() is None
    assert stream.download(buffer).tolist() == [2, 2, 2]


def test_a_stream_keeps_the_memory_that_a_parameter_gave_up(stream, gate, place):
    parameter = nn.Parameter(torch.zeros(1000, device=place))
    memory = weakref.ref(parameter.untyped_storage())
    gate.stall(stream)
    stream.fill(parameter, 1)
    parameter.data = torch.empty(0, device=place)
    del parameter
    gc.collect()
    assert memory() is not None
    gate.open()
    stream.synchronize(PATIENCE)
    assert memory() is None


RESIZES = {
    "freed": lambda it: it.untyped_storage().resize_(0),
    "grown": lambda it: it.resize_(1 << 20),
}


@pytest.mark.parametrize("how", RESIZES)
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_buffer_and_a_graph_refuse_memory_that_torch_has_freed(device, stream, place, how, kind):
    tensor = torch.zeros(1000, device=place).as_subclass(kind)
    buffer = device.wrap(tensor, stream)
    with stream.capture() as graph:
        stream.fill(buffer[10:], 1)
    stream.replay(graph)
    assert sum(values(stream, tensor)) == 990
    RESIZES[how](tensor)
    uses = [stream.download, torch.from_dlpack, lambda it: stream.fill(it, 0), lambda _: stream.replay(graph)]
    uses.append(lambda it: it.__cuda_array_interface__)
    for use in [*uses, cb.Buffer.numpy]:
        with pytest.raises(cb.Closed, match="torch has since freed"):
            use(buffer)


@pytest.mark.parametrize("transport", ["in-process", "nccl"])
def test_a_collective_refuses_freed_memory_and_the_communicator_goes_on(request, stream, place, transport):
    if stream.device.kind == "host" and transport == "nccl":
        request.getfixturevalue("stand_in")
    first, second, sound = (torch.ones(8, device=place) for _ in range(3))
    with cb.Comm.init_all([stream.device], transport=transport)[0] as comm:
        buffer = stream.device.wrap(first, stream)
        first.untyped_storage().resize_(0)
        with pytest.raises(cb.Closed, match="torch has since freed"):
            comm.all_reduce(buffer, stream=stream)
        with pytest.raises(cb.Closed, match="torch has since freed"), comm.group():  # noqa: PT012
            comm.all_reduce(second, stream=stream)
            second.untyped_storage().resize_(0)
        comm.all_reduce(sound, scale=3, stream=stream)
        assert values(stream, sound) == [3] * 8


@pytest.mark.only("host")
def test_a_buffer_that_submit_passed_on_refuses_freed_memory(device, stream):
    tensor, passed = torch.zeros(1000), []
    stream.submit(passed.append, device.wrap(tensor))
    stream.synchronize(PATIENCE)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(cb.Closed, match="torch has since freed"):
        stream.fill(passed[0], 1)


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_tensor_whose_memory_is_gone_is_refused(device, stream, place, kind, offset):
    whole = torch.zeros(64, device=place).as_subclass(kind)
    tensor, buffer = whole[offset : offset + 8], device.empty(8, "float32")
    negated = tensor._neg_view()
    whole.untyped_storage().resize_(0)
    uses = [stream.upload, stream.download, device.wrap, cb.as_numpy, lambda it: stream.fill(it, 2)]
    for use in [*uses, lambda it: stream.copy(it, buffer), lambda _: stream.upload(negated)]:
        with pytest.raises(ValueError, match="resized to 0 bytes"):
            use(tensor)


@pytest.mark.parametrize("lazily", [torch.Tensor.conj, torch.Tensor._neg_view])
def test_a_lazy_source_is_read_after_the_work_that_writes_it(device, stream, gate, place, lazily):
    tensor, out = torch.zeros(4, dtype=torch.complex64, device=place), device.empty(4, "complex64")
    stream.copy(out, lazily(tensor))  # which loads torch's kernel
    stream.synchronize(PATIENCE)
    gate.stall(stream)
    stream.fill(tensor, 1 + 2j)
    if device.kind == "host":
        with pytest.raises(cb.Timeout):
            stream.copy(out, lazily(tensor), timeout=0.01)
        gate.open()
    stream.copy(out, lazily(tensor))
    gate.open()
    assert stream.download(out).tolist() == lazily(torch.full((4,), 1 + 2j)).tolist()


@pytest.mark.only("host")
@pytest.mark.parametrize("how", RESIZES)
def test_queued_work_fails_on_memory_that_torch_has_freed(device, gate, how):
    tensor = torch.zeros(1 << 18)
    with device.stream() as stream:
        gate.stall(stream)
        stream.fill(tensor, 1)
        RESIZES[how](tensor)
        gate.open()
        with pytest.raises(cb.Error, match="torch has since freed"):
            stream.synchronize(PATIENCE)


def test_a_copy_and_a_download_of_tensors_are_in_order(stream, gate, make):
    x, y = make([1, 2, 3]), make([0, 0, 0])
    gate.stall(stream)
    stream.fill(x, 4)
    stream.copy(y, x)
    gate.open()
    assert stream.download(y).tolist() == [4, 4, 4]


def test_one_tensor_is_one_operand_of_submit(stream, gate, place):
    tensor = torch.zeros((), device=place)
    memory = weakref.ref(tensor.untyped_storage())
    gate.stall(stream)
    stream.submit(int, writes=tensor)
    del tensor
    assert memory() is not None


def test_shapes_are_not_mistaken_for_each_other(device, stream, place):
    memory = torch.zeros(1 << 12, dtype=torch.uint8, device=place)
    shapes = [(rows, columns) for rows in range(1, 10) for columns in range(1, 100)] + [(), (1,), (1, 1, 1)]
    for dtype in (torch.int32, torch.float32, torch.float16):
        for shape in shapes:
            buffer = device.wrap(memory.view(dtype)[: np.prod(shape, dtype=int)].view(shape), stream)
            assert (buffer.shape, f"torch.{buffer.dtype}") == (shape, str(dtype))


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (torch._neg_view, ValueError, "lazily negated"),
        (lambda it: it.cfloat().conj(), ValueError, "lazily conjugated"),
        (lambda it: torch._efficientzerotensor(5, device=it.device)[1:], ValueError, "lazily zeroed"),
        (lambda it: it.to_sparse(), BufferError, "strided"),
        (lambda it: it.to("meta"), (BufferError, ValueError), "meta"),
    ],
)
def test_a_tensor_whose_memory_is_not_its_values_is_not_written(stream, place, change, error, cause):
    with pytest.raises(error, match=cause):
        stream.fill(change(torch.ones(2, 3, device=place)), 0)


@pytest.mark.parametrize("name", ["bool", "uint8", "int64", "float16", "bfloat16", "float32", "complex64"])
def test_torchs_dtypes_are_dtypes(device, stream, name):
    buffer = device.zeros((2, 8), getattr(torch, name), stream)
    assert buffer.dtype.name == name
    assert torch.from_dlpack(buffer).dtype == getattr(torch, name)
    assert buffer.view(-1, torch.int16).dtype == np.int16


def test_a_dtype_that_only_torch_has_is_refused(device):
    with pytest.raises(TypeError, match="torch.qint8 cannot go in a buffer"):
        device.empty(1, torch.qint8)


@pytest.mark.only("cuda")
def test_an_operation_comes_after_torchs_current_stream(device, stream, gate, make):
    theirs, x, y = torch.cuda.Stream(), make([1, 2]), make([0, 0])
    AXPY.load(device)
    x.detach().mul_(1)  # whose first launch would wait for the stalled GPU
    torch.cuda.synchronize()
    with torch.cuda.stream(theirs), device.wrap_stream(theirs) as wrapped:
        gate.stall(wrapped)
        x.detach().mul_(5)
        stream.launch(AXPY, 1, 32, y, x, 1.0, 2)
        assert not stream.done()
        gate.open()
        assert values(stream, y) == [5, 10]


@pytest.mark.only("cuda")
def test_a_tensor_can_be_captured_only_on_torchs_current_stream(device, stream):
    x, y = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda")
    AXPY.load(device)
    torch.cuda.synchronize()
    with pytest.raises(cb.CaptureError, match="wrapping an array"), stream.capture():
        stream.fill(y, 1)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)), stream.capture() as graph:
        stream.launch(AXPY, 1, 32, y, x, 2.0, 2)
    del x
    stream.replay(graph), stream.replay(graph)
    assert values(stream, y) == [4, 4]


def test_a_repeat_reads_a_tensor_of_rows_anew(device, stream):
    place = "cpu" if device.kind == "host" else str(device)
    table, rows, out = (
        torch.arange(5.0, device=place),
        torch.tensor([0, 1], device=place),
        device.empty(2, "f4"),
    )
    stream, table = (
        stream if place == "cpu" else device.wrap_stream(torch.cuda.current_stream()),
        device.wrap(table),
    )
    sequence = cb.PreparedSequence(stream.copy_rows, out, table, None, rows)
    stream.synchronize()
    rows += 3
    sequence.enqueue()
    assert stream.download(out).tolist() == [3, 4]


def test_a_repeat_refuses_a_tensor_that_has_since_been_resized(device, stream):
    tensor = torch.zeros(4, device="cpu" if device.kind == "host" else str(device))
    sequence = cb.PreparedSequence(stream.fill, device.wrap(tensor, stream), 1)
    sequence.enqueue()
    stream.synchronize()
    tensor.resize_(1 << 20)
    with pytest.raises(cb.Closed, match="resize_"):
        sequence.enqueue()
