import numpy as np
import pytest

import cudabind as cb
from support.kernels import AXPY, SCALARS, axpy


def test_a_kernel_computes(stream):
    x, y = np.random.default_rng(0).random((2, 1001), "float32")
    result = stream.upload(y)
    axpy(stream, result, stream.upload(x), 2.5)
    np.testing.assert_allclose(stream.download(result), y + 2.5 * x.astype("float64"), rtol=1e-6)


def test_scalars_take_their_declared_width(device, stream):
    values = [True, -7, -(2**40), 65535, 0.1, 2**32 - 1, 0.1, 2**50]
    out = device.empty(8, "float64")
    stream.launch(SCALARS, 1, 1, out, *values)
    values[6] = float(np.float32(0.1))
    assert stream.download(out).tolist() == values


def test_geometry_and_shared_memory_reach_the_kernel(device, stream):
    def twin(out):
        out[:] = 2, 3, 4, 5, 6, 7, 1024

    source = """
        extern "C" __global__ void geometry(unsigned* out) {
            asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(out[6]));
            out[0] = gridDim.x, out[1] = gridDim.y, out[2] = gridDim.z;
            out[3] = blockDim.x, out[4] = blockDim.y, out[5] = blockDim.z;
        }
    """
    out = device.zeros(7, "uint32")
    stream.launch(cb.Kernel(source, twin=twin), (2, 3, 4), (5, 6, 7), out, shared_bytes=1024)
    assert stream.download(out).tolist() == [2, 3, 4, 5, 6, 7, 1024]


def test_an_empty_grid_does_nothing(device, stream):
    y = stream.upload(np.ones(4, "float32"))
    stream.launch(AXPY, 0, 128, y, y, 1.0, 4)
    assert (stream.download(y) == 1).all()


def test_bad_launches_are_refused(device, stream):
    x = device.zeros(4, "float32")
    for error, cause, arguments in [
        (TypeError, "takes 4 arguments, but got 3", (1, 1, x, x, 1.0)),
        (TypeError, r"dtype mismatch: axpy's argument x is float\*", (1, 1, x, x.view(4, "int32"), 1.0, 4)),
        (TypeError, "argument x must be a Buffer or an array", (1, 1, x, [0.0] * 4, 1.0, 4)),
        (TypeError, "count is int, which cannot hold 4.0", (1, 1, x, x, 1.0, 4.0)),
        (ValueError, "count is int, which cannot hold 2147483648", (1, 1, x, x, 1.0, 2**31)),
        (ValueError, "block 2048", (1, 2048, x, x, 1.0, 4)),
        (ValueError, "grid -1", (-1, 1, x, x, 1.0, 4)),
        (ValueError, "device mismatch", (1, 1, x, cb.Device("host:1").empty(4, "float32"), 1.0, 4)),
    ]:
        with pytest.raises(error, match=cause):
            stream.launch(AXPY, *arguments)


@pytest.mark.parametrize(
    ("source", "signature"),
    [
        ("__global__ void f() {}", "f()"),
        ("\ufeff__global__ void f(void)\r\n{}", "f()"),
        ('extern "C" __global__ void __launch_bounds__(2 * (64)) f(unsigned n) {}', "f(unsigned n)"),
        ("// __global__ void g() {}\n__global__ void f(int /* a, b */ c) {}", "f(int c)"),
        ("__global__ void f(const float *__restrict__ x, int y[], long) {}", "f(float* x, int* y, long #2)"),
    ],
)
def test_the_signature_is_read_from_the_source(source, signature):
    assert repr(cb.Kernel(source)) == signature


def test_a_source_that_is_unclear_is_refused():
    two = "__global__ void f() {} __global__ void g(int n) {}"
    assert repr(cb.Kernel(two, "g")) == "g(int n)"
    with pytest.raises(ValueError, match="defines: f, g"):
        cb.Kernel(two)
    with pytest.raises(ValueError, match="cannot take `Pair& p`"):
        cb.Kernel("__global__ void f(Pair& p) {}")


@pytest.mark.only("cuda")
def test_a_kernel_that_does_not_compile_shows_the_log(stream):
    with pytest.raises(cb.CompileError, match=r'(?s)broken does not compile.*"nowhere" is undefined'):
        stream.launch(cb.Kernel("__global__ void broken() { nowhere++; }"), 1, 1)


@pytest.mark.only("host")
def test_a_host_device_asks_for_a_twin(stream):
    with pytest.raises(cb.Unavailable, match="twin="):
        stream.launch(cb.Kernel("__global__ void f() {}"), 1, 1)


@pytest.mark.only("host")
def test_a_twin_cannot_write_through_a_const_pointer(device, stream):
    kernel = cb.Kernel("__global__ void f(const int* x) {}", twin=lambda x: x.fill(0))
    stream.launch(kernel, 1, 1, device.empty(1, "int32"))
    with pytest.raises(cb.Error, match="read-only"):
        stream.synchronize()
