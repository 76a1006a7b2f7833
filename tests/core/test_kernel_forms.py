"""Templates, structs, large shared memory, clusters, cooperative launches, and compiled kernels."""

import ctypes
import struct

import numpy as np
import pytest

import cudabind as cb
from support.kernels import AXPY
from support.ledger import live_bytes
from support.running import PATIENCE

TEMPLATE = """
namespace ops {
template <typename T, int STEP = 1, class Factor = T>
__global__ void scale(T* y, const T* __restrict__ x, Factor a) { y[threadIdx.x] = a * x[threadIdx.x * STEP]; }
}
"""


@pytest.mark.parametrize(
    ("name", "dtype", "step", "shown"),
    [
        ("ops::scale<double>", "float64", 1, "(double* y, double* x, double a)"),
        ("ops::scale<unsigned short, 2, int>", "uint16", 2, "(unsigned short* y, unsigned short* x, int a)"),
    ],
)
def test_a_template_takes_its_arguments_from_the_name(device, stream, name, dtype, step, shown):
    kernel = cb.Kernel(TEMPLATE, name, twin=lambda y, x, a: np.copyto(y, a * x[::step][:4]))
    assert repr(kernel) == name + shown
    stream.launch(kernel, 1, 4, y := device.empty(4, dtype), stream.upload(np.arange(8, dtype=dtype)), 3)
    assert stream.download(y).tolist() == list(range(0, 12 * step, 3 * step))


def test_a_template_without_its_arguments_is_refused():
    with pytest.raises(ValueError, match='give its arguments, as name="scale<...>"'):
        cb.Kernel(TEMPLATE)


def _line_twin(tag, line, out):
    bias, slope, count = line if isinstance(line, tuple) else struct.unpack("b7xdh6x", bytes(line))
    out[:count] = tag + bias + slope * np.arange(count)


LINE = cb.Kernel(
    """
    struct Line { signed char bias; double slope; short count; };
    __global__ void line(char tag, Line line, double* out) {
        if (threadIdx.x < line.count) out[threadIdx.x] = tag + line.bias + line.slope * threadIdx.x;
    }
    """,
    twin=_line_twin,
)
RECORD = np.dtype([("bias", "i1"), ("slope", "f8"), ("count", "i2")], align=True)


class Line(ctypes.Structure):
    _fields_ = (("bias", ctypes.c_int8), ("slope", ctypes.c_double), ("count", ctypes.c_int16))


@pytest.mark.parametrize(
    "line",
    [
        (np.int8(-2), np.float64(0.5), np.int16(3)),
        np.array([(-2, 0.5, 3)], RECORD),
        np.array([(-2, 0.5, 3)], RECORD)[0],
        Line(-2, 0.5, 3),
        bytes(Line(-2, 0.5, 3)),
    ],
    ids=lambda line: type(line).__name__,
)
def test_a_struct_is_passed_by_value(device, stream, line):
    out = device.zeros(4, "float64", stream)
    sequence = cb.PreparedSequence(stream.launch, LINE, 1, 32, 10, line, out)
    assert stream.download(out).tolist() == [8, 8.5, 9, 0]
    stream.fill(out, 0)
    sequence.enqueue()
    assert stream.download(out).tolist() == [8, 8.5, 9, 0]


VIEWS = cb.Kernel(
    """
    template <class T> struct View { T* data; int size; };
    struct Pair { View<int> to; View<const int> from; };
    __global__ void move(const Pair pair) {
        if (threadIdx.x < pair.to.size) pair.to.data[threadIdx.x] = pair.from.data[threadIdx.x];
    }
    """,
    twin=lambda pair: np.copyto(pair[0][0], pair[1][0]),
)


def test_arrays_in_a_struct_are_kept_alive(device, stream, gate):
    VIEWS.load(device)
    out, source = device.empty(3, "int32", stream), stream.upload(np.array([4, 5, 6], "int32"))
    stream.synchronize()
    gate.stall(stream)
    stream.launch(VIEWS, 1, 32, ((out, np.int32(3)), (source, np.int32(3))))
    source.close()
    assert live_bytes(device)[0] == 24
    gate.open()
    assert stream.download(out, PATIENCE).tolist() == [4, 5, 6]
    assert live_bytes(device)[0] == 12


def test_a_struct_of_unknown_layout_is_refused(device, stream):
    out = device.empty(4, "float64")
    for line, cause in [((1, 0.5, 3), "cannot take int"), (0.5, "cannot take float"), (out, "is no pointer")]:
        with pytest.raises(TypeError, match=f"argument line .*{cause}"):
            stream.launch(LINE, 1, 32, 0, line, out)


@pytest.mark.only("cuda")
def test_a_struct_of_another_size_is_refused(device, stream):
    with pytest.raises(ValueError, match="Line of 24 bytes, but got 16"):
        stream.launch(LINE, 1, 32, 0, (np.int8(0), np.float64(0)), device.empty(4, "float64"))


REVERSE = cb.Kernel(
    """
    __global__ void reverse(int* x, int count) {
        __shared__ int last;
        extern __shared__ int held[];
        last = count - 1;
        for (int i = threadIdx.x; i < count; i += blockDim.x) held[i] = x[i];
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += blockDim.x) x[i] = held[last - i];
    }
    """,
    twin=lambda x, count: np.copyto(x, x[::-1]),
)


def test_shared_memory_goes_up_to_the_devices_limit(device, stream):
    most = device.attribute("max_shared_memory_per_block_optin") if device.kind == "cuda" else 227 << 10
    for count in (12 << 10, most // 4 - 16):
        x = stream.upload(np.arange(count, dtype="int32"))
        stream.launch(REVERSE, 1, 256, x, count, shared_bytes=4 * count)
        np.testing.assert_array_equal(stream.download(x), np.arange(count)[::-1])
    with pytest.raises(ValueError, match="shared_bytes can be at most"):
        stream.launch(REVERSE, 1, 256, x, count, shared_bytes=most + 1)


RANKS = cb.Kernel(
    """
    __global__ void ranks(int* out, int size) {
    #if __CUDA_ARCH__ >= 900
        asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.y * gridDim.x + blockIdx.x]));
    #endif
    }
    """,
    twin=lambda out, size: np.copyto(out, np.arange(out.size) % size),
)


@pytest.mark.parametrize("size", [1, 2, 8, 16])
def test_blocks_are_launched_in_clusters(device, stream, size):
    if device.kind == "cuda" and device.compute_capability[0] not in (9, 10):
        pytest.skip("needs a GPU with clusters of 16")
    RANKS.load(device)
    out = device.empty(64, "int32")
    with stream.capture() as graph:
        stream.launch(RANKS, (32, 2), 1, out, size, cluster=size)
    stream.replay(graph)
    np.testing.assert_array_equal(stream.download(out), np.arange(64) % size)


@pytest.mark.parametrize(
    ("cluster", "cause"), [(3, "whole number"), ((1, 2), "whole"), (0, "1 to 16"), (32, "1 to 16")]
)
def test_a_bad_cluster_is_refused(device, stream, cluster, cause):
    with pytest.raises(ValueError, match=cause):
        stream.launch(RANKS, 32, 1, device.empty(64, "int32"), 1, cluster=cluster)


ROTATE = """
#include <cooperative_groups.h>
__global__ void rotate(int* x) {
    const int next = x[(blockIdx.x + 1) % gridDim.x];
    cooperative_groups::this_grid().sync();
    x[blockIdx.x] = next;
}
"""


def test_the_blocks_of_a_cooperative_launch_wait_for_each_other(device, stream):
    kernel, count = (
        cb.Kernel(ROTATE, twin=lambda x: np.copyto(x, np.roll(x, -1))),
        device.multiprocessor_count,
    )
    stream.launch(kernel, count, 1, x := stream.upload(np.arange(count, dtype="int32")), cooperative=True)
    np.testing.assert_array_equal(stream.download(x, PATIENCE), np.roll(np.arange(count), -1))
    if device.kind == "cuda":
        with pytest.raises(cb.CudaError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
            stream.launch(kernel, 100 * count, 1024, x, cooperative=True)


PTX = """
.version 7.0
.target sm_50
.address_size 64
.visible .entry put(.param .u64 out, .param .u32 value) {
    .reg .u64 %to; .reg .u32 %it;
    ld.param.u64 %to, [out]; ld.param.u32 %it, [value];
    st.u32 [%to], %it;
    ret;
}
"""


@pytest.mark.parametrize("form", ["text", "bytes", "a file from Windows"])
def test_ptx_is_loaded(device, stream, tmp_path, form):
    (path := tmp_path / "put.ptx").write_bytes(PTX.replace("\n", "\r\n").encode("utf-8-sig"))
    image = {"text": PTX, "bytes": PTX.encode() + b"\0"}.get(form, path)
    kernel = cb.Kernel.from_binary(image, "put", "(int*, int)", twin=lambda out, value: out.fill(value))
    stream.launch(kernel, 1, 1, out := device.empty(1, "int32"), -7)
    assert stream.download(out) == -7
    with pytest.raises(TypeError, match="no source"):
        kernel.compile("sm_90")


@pytest.mark.parametrize(
    ("image", "error", "cause"),
    [
        (b"", ValueError, "not a cubin, a fatbin or PTX"),
        ("__global__ void f() {\n}", ValueError, "not a cubin, a fatbin or PTX"),
        (b"\x7fELF" + bytes(20), ValueError, "truncated"),
        (b"\x7fELF" + bytes(100), ValueError, "for a CPU"),
        (struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 1000), ValueError, "truncated"),
        ("missing.cubin", FileNotFoundError, "missing.cubin"),
        (3, TypeError, "an image is bytes"),
    ],
)
def test_a_bad_image_is_refused_at_once(image, error, cause):
    with pytest.raises(error, match=cause):
        cb.Kernel.from_binary(image, "f", "")


@pytest.mark.parametrize("kernel", [0, None, "f", AXPY, np.zeros(1)], ids=lambda it: type(it).__name__)
def test_only_a_kernel_is_wrapped(kernel):
    with pytest.raises(TypeError, match="another library's kernel"):
        cb.Kernel.wrap(kernel, "")


@pytest.mark.only("cuda")
@pytest.mark.parametrize(
    ("image", "name", "signature", "error", "cause"),
    [
        (PTX, "put", "int* out", ValueError, "1 parameters, but its binary has 2, of 8, 4 bytes"),
        (PTX, "put", "int* out, long value", ValueError, "8 bytes for value, but its binary has 4"),
        (PTX, "get", "int*, int", ValueError, "no kernel named get. It has: put"),
        (
            PTX.replace("ret", "nonsense"),
            "put",
            "int*, int",
            cb.CompileError,
            "(?s)put does not load.*nonsense",
        ),
    ],
    ids=["count", "size", "name", "code"],
)
def test_a_binary_that_disagrees_is_refused(device, image, name, signature, error, cause):
    with pytest.raises(error, match=cause):
        cb.Kernel.from_binary(image, name, signature).load(device)


def test_a_view_in_a_struct_keeps_its_strides(stream):
    source = """
        struct Column { int* data; long long step; };
        __global__ void clear(Column it) { it.data[threadIdx.x * it.step] = 0; }
    """
    matrix = stream.upload(np.ones((3, 2), "int32"))
    stream.launch(cb.Kernel(source, twin=lambda it: it[0].fill(0)), 1, 3, (matrix[::-1, 1], np.int64(-2)))
    assert stream.download(matrix).tolist() == [[1, 0]] * 3


def test_signatures_are_read_as_cpp_means_them(device, stream):
    shifted = cb.Kernel("template <int N = 1 << 4, class T = float> __global__ void k(T* x) {}", "k<>")
    assert repr(shifted) == "k<>(float* x)"
    pointing = cb.Kernel("template <class T> __global__ void k(const T x) {}", "k<float*>", twin=len)
    whole = device.empty(1, "float32")
    with pytest.raises(ValueError, match="read-only"):
        stream.launch(pointing, 1, 1, device.wrap_pointer(whole.ptr, 1, "float32", readonly=True))
    twice = "namespace a { __global__ void k(float* x) {} } namespace b { __global__ void k(double* x) {} }"
    with pytest.raises(ValueError, match="several kernels named k"):
        cb.Kernel(twice, "a::k")
    with pytest.raises(ValueError, match="3 template parameters, not 4"):
        cb.Kernel(TEMPLATE, "ops::scale<float, 1, float, 2>")


def test_a_numpy_scalar_is_a_value_although_it_has_dlpack(stream):
    class Scalar(np.float32):  # as all are from NumPy 2.6 on
        def __dlpack__(self, **options):
            raise BufferError

    source = "struct One { float value; }; __global__ void put(float* out, One it) { *out = it.value; }"
    kernel, out = cb.Kernel(source, twin=lambda out, it: out.fill(it[0])), stream.upload(Scalar(1))
    stream.launch(kernel, 1, 1, out, (Scalar(2),))
    assert stream.download(out) == 2
