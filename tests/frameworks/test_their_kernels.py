"""Kernels from nvcc, Triton, CuPy and cuda.core, and those frameworks' views and handles."""

import gc
import subprocess

import cupy
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from cuda import core
from cuda.bindings import driver
from cuda.core.utils import StridedMemoryView

import cudabind as cb
from support.running import PATIENCE

SOURCE = """
extern "C" __global__ void twice(float* y, const float* x, int n) { y[threadIdx.x] = n * x[threadIdx.x]; }
"""
SIGNATURE = "float* y, const float* x, int n"
VALUES = np.arange(64, dtype="float32")


def arch(device):
    return "sm_{}{}".format(*device.compute_capability)


def require_twice(stream, kernel):
    stream.launch(kernel, 1, 64, y := stream.device.empty(64, "float32"), stream.upload(VALUES), 2)
    np.testing.assert_array_equal(stream.download(y), 2 * VALUES)


def nvcc(folder, kind, target):
    (folder / "twice.cu").write_text(SOURCE)
    subprocess.run(
        ["nvcc", f"--{kind}", f"-arch={target}", "twice.cu"], cwd=folder, check=True, timeout=PATIENCE
    )
    return folder / f"twice.{kind}"


@pytest.mark.parametrize("kind", ["cubin", "ptx", "fatbin"])
def test_what_nvcc_makes_is_loaded(device, stream, tmp_path, kind):
    require_twice(stream, cb.Kernel.from_binary(nvcc(tmp_path, kind, arch(device)), "twice", SIGNATURE))


def test_a_cubin_for_another_gpu_or_cut_short_is_refused(device, tmp_path):
    image = nvcc(tmp_path, "cubin", "sm_75" if device.compute_capability >= (8, 0) else "sm_90").read_bytes()
    with pytest.raises(cb.CompileError, match=f"{device.name}.*compiled for other GPUs"):
        cb.Kernel.from_binary(image, "twice", SIGNATURE).load(device)
    with pytest.raises(ValueError, match="truncated"):
        cb.Kernel.from_binary(image[:-40], "twice", SIGNATURE)


@triton.jit
def _product(out, a, b, depth, SIDE: tl.constexpr, STEP: tl.constexpr):
    side, step, total = tl.arange(0, SIDE), tl.arange(0, STEP), tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, depth, STEP):
        left = tl.load(a + side[:, None] * depth + start + step[None, :])
        total += tl.dot(left, tl.load(b + (start + step[:, None]) * SIDE + side[None, :]))
    tl.store(out + side[:, None] * SIDE + side[None, :], total)


def test_a_cubin_of_tritons_runs_with_large_shared_memory(stream):
    a, b = (torch.randint(-3, 4, shape, device="cuda").half() for shape in ((128, 512), (512, 128)))
    out = torch.zeros(128, 128, device="cuda")
    compiled = _product.warmup(out, a, b, 512, 128, 64, grid=(1,), num_stages=3)
    facts = compiled.metadata
    assert facts.shared > 48 << 10
    signature = "float* out, const half* a, const half* b, int depth"
    with pytest.raises(ValueError, match="has 4 parameters, but its binary has 6"):
        cb.Kernel.from_binary(compiled.asm["cubin"], facts.name, signature).load(stream.device)
    kernel = cb.Kernel.from_binary(compiled.asm["cubin"], facts.name, signature + ", void*, void*")
    stream.launch(kernel, 1, 32 * facts.num_warps, out, a, b, 512, None, None, shared_bytes=facts.shared)
    np.testing.assert_array_equal(stream.download(out), a.cpu().float() @ b.cpu().float())


def of_cuda_core(device):
    core.Device(device.index).set_current()
    return (
        core.Program(SOURCE, "c++", core.ProgramOptions(arch=arch(device)))
        .compile("cubin")
        .get_kernel("twice")
    )


def test_other_libraries_kernels_are_wrapped(device, stream):
    raw, theirs = cupy.RawKernel(SOURCE, "twice"), of_cuda_core(device)
    from_module = cupy.RawModule(code=SOURCE).get_function("twice")
    for kernel in (
        raw,
        from_module,
        raw.kernel,
        raw.kernel.ptr,
        driver.CUfunction(raw.kernel.ptr),
        theirs,
        theirs.handle,
    ):
        require_twice(stream, cb.Kernel.wrap(kernel, SIGNATURE))
        with pytest.raises(ValueError, match="8 bytes for n, but its binary has 4"):
            cb.Kernel.wrap(kernel, "float*, float*, size_t n").load(device)


def test_a_graph_keeps_a_wrapped_kernels_module(device, stream):
    kernel, y, x = (
        cb.Kernel.wrap(of_cuda_core(device), SIGNATURE),
        device.empty(64, "float32"),
        stream.upload(VALUES),
    )
    kernel.load(device)
    with stream.capture() as graph:
        stream.launch(kernel, 1, 64, y, x, 3)
    del kernel
    gc.collect()
    stream.replay(graph)
    np.testing.assert_array_equal(stream.download(y), 3 * VALUES)


TILE = r"""
struct alignas(64) TensorMap { char bytes[128]; };
__global__ void tile(int row, const __grid_constant__ TensorMap map, float* out) {
    __shared__ alignas(128) float room[8 * 16];
    __shared__ alignas(8) unsigned long long barrier;
    const unsigned to = __cvta_generic_to_shared(room), at = __cvta_generic_to_shared(&barrier);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" :: "r"(at) : "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 512;" :: "r"(at) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" :: "r"(to), "l"(&map), "r"(16), "r"(row), "r"(at) : "memory");
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0;"
                 " @!done bra again; }" :: "r"(at) : "memory");
    for (int i = 0; i < 8 * 16; i++) out[i] = room[i];
}
"""


def test_a_tensor_map_of_cuda_cores_is_an_argument(device, stream):
    if device.compute_capability < (9, 0):
        pytest.skip("needs a GPU with tensor maps")
    core.Device(device.index).set_current()
    matrix = torch.arange(64 * 64, device="cuda", dtype=torch.float32).view(64, 64)
    torch.cuda.synchronize()
    described = StridedMemoryView.from_any_interface(matrix, stream_ptr=-1).as_tensor_map(box_dim=(8, 16))
    stream.launch(cb.Kernel(TILE), 1, 1, 5, described, out := device.empty((8, 16), "float32"))
    np.testing.assert_array_equal(stream.download(out, PATIENCE), matrix[5:13, 16:32].cpu())


def test_their_views_go_both_ways(device, stream):
    images = torch.randn(4, 16, 20, 20, device="cuda")
    last = images.contiguous(memory_format=torch.channels_last)
    for view in (last, images[:, 3:9:2], images.permute(3, 1, 0, 2), images[:, :1].expand(4, 7, 20, 20)):
        np.testing.assert_array_equal(stream.download(view), view.cpu())
        buffer = device.wrap(view, stream)
        back = torch.from_dlpack(buffer)
        assert (back.data_ptr(), back.stride()) == (view.data_ptr(), view.stride())
        np.testing.assert_array_equal(cupy.asarray(buffer[::-1]).get(), view.cpu().flip(0))
    backwards = cupy.arange(24).reshape(4, 6)[::-1, ::-2]
    np.testing.assert_array_equal(stream.download(backwards), backwards.get())


def test_rows_may_be_a_tensor_that_torch_is_still_computing(device, stream):
    table, out = torch.randn(1000, 64, device="cuda"), device.empty((300, 64), "float32")
    stream.copy_rows(out[:0], table, src_rows=[])
    torch.cuda._sleep(50_000_000)
    rows = torch.randperm(1000, device="cuda")[:300]
    stream.copy_rows(out, table, src_rows=rows)
    np.testing.assert_array_equal(stream.download(out), table[rows].cpu())


def test_the_facts_are_torchs(device):
    theirs = torch.cuda.get_device_properties(device.index)
    assert (device.name, device.compute_capability) == (theirs.name, (theirs.major, theirs.minor))
    assert (str(device.uuid), device.total_memory) == (str(theirs.uuid), theirs.total_memory)
    assert (
        device.pci_address
        == f"{theirs.pci_domain_id:04x}:{theirs.pci_bus_id:02x}:{theirs.pci_device_id:02x}.0"
    )
    assert (device.multiprocessor_count, device.attribute("l2_cache_size")) == (
        theirs.multi_processor_count,
        theirs.L2_cache_size,
    )


def test_scales_of_8_exponent_bits_are_shared(device, stream):
    scales = torch.tensor([0.25, 1, 64], device="cuda").to(torch.float8_e8m0fnu)
    assert stream.download(scales).astype("float32").tolist() == [0.25, 1, 64]
    assert torch.from_dlpack(stream.upload(scales)).dtype == torch.float8_e8m0fnu
