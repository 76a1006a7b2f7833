"""Scattered blocks, strided copies and new pinned memory, beside the link and the peers."""

import ctypes
import statistics
import time

import numpy as np
import pytest
import torch
from cuda import core
from cuda.bindings import driver
from cuda.core.utils import copy_batch

from support.timing import race

BLOCKS, POOL = 4096, 9 << 30
SIZES = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 512 << 10, 2 << 20]
WAYS = ("to the GPU", "from the GPU")


@pytest.fixture(scope="module")
def pools(device):
    host, gpu = device.pinned(POOL, "uint8"), device.empty(POOL, "uint8")
    core.Device(device.index).set_current()
    yield {"to the GPU": (gpu, host), "from the GPU": (host, gpu)}
    host.close(), gpu.close(), device.trim()


def rates(calls, nbytes, stream, rounds=5, together=1):
    """GB/s, of so many calls in a row and one wait."""
    names = {"calls": calls, "stream": stream}
    statements = {name: f"calls[{name!r}](); " * together + "stream.synchronize()" for name in calls}
    times = race(statements, names, 1, rounds, torch.cuda.synchronize)
    return {name: together * nbytes / seconds / 1e9 for name, seconds in times.items()}


def scattered(dst, src, size, stream):
    """Each contender's call. The peers' arguments are made beforehand."""
    slots = min(POOL // size, 4 * BLOCKS)
    dst, src = (side[: slots * size].view((slots, size)) for side in (dst, src))
    to, of = (np.random.default_rng(seed).permutation(slots)[:BLOCKS] for seed in (0, 1))
    table = np.array([dst.ptr + to * size, src.ptr + of * size, np.full(BLOCKS, size)])
    in_order, first = driver.CUmemcpyAttributes(), ctypes.c_size_t(0)
    in_order.srcAccessOrder = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    numbers = [*(row.ctypes.data for row in table), BLOCKS, in_order.getPtr(), ctypes.addressof(first), 1]
    batch, arguments = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync_v2, [*numbers, stream.handle]
    theirs = [[core.Buffer.from_handle(int(at), size) for at in row] for row in table[:2]]
    their_stream, pairs = (
        core.Device().create_stream(stream),
        [(dst[i], src[j]) for i, j in zip(to, of, strict=True)],
    )

    def by_driver(keep=(table, in_order, first)):
        assert not batch(*map(ctypes.c_size_t, arguments))

    return {
        "copy_rows": lambda: stream.copy_rows(dst, src, to, of),
        "copy_many": lambda: stream.copy_many(pairs),
        "cuMemcpyBatchAsync": by_driver,
        "cuda.core": lambda: copy_batch(their_stream, theirs[1], theirs[0]),
        "link": lambda: stream.copy(dst[:BLOCKS], src[:BLOCKS]),
    }


def test_scattered_blocks(score, stream, pools):
    for way, (dst, src) in pools.items():
        for size in SIZES:
            calls, work = scattered(dst, src, size, stream), f"blocks of {size >> 10} KiB {way}"
            small = size <= 64 << 10
            it = rates(calls, BLOCKS * size, stream, 5 if small else 2, 8 if small else 1)
            alone = rates({"alone": calls["copy_rows"]}, BLOCKS * size, stream, 15) if small else {}
            score.show(work, it | alone, "GB/s")
            score.hold(f"{work}: against the link", it["copy_rows"] / it["link"], at_least=0.85)
            best = max(it["cuMemcpyBatchAsync"], it["cuda.core"])
            score.hold(f"{work}: against the best peer", it["copy_rows"] / best, at_least=0.97)
    score.require_all_met()


def product_seconds(matrix, busy, stream):
    """Of a product, while the calls in `busy` keep the stream at work."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    time.sleep(0.05)  # so that every run starts as cool
    for call in busy:
        call()
    start.record()
    for _ in range(10):
        matrix @ matrix
    end.record()
    end.synchronize()
    overlapped = not stream.done()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 10e3, overlapped


def test_a_product_beside_scattered_blocks(score, stream, pools):
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    for way, (dst, src) in pools.items():
        for size in (4 << 10, 64 << 10, 2 << 20):
            copy = scattered(dst, src, size, stream)["copy_rows"]
            calls = -(-(2 << 30) // (BLOCKS * size))
            runs = {"alone": [], "beside": [copy] * calls}
            results = [
                {name: product_seconds(matrix, busy, stream) for name, busy in runs.items()} for _ in range(5)
            ]
            assert all(each["beside"][1] for each in results)
            alone, beside = (statistics.median(each[name][0] for each in results) for name in runs)
            score.hold(f"a product beside blocks of {size >> 10} KiB {way}", beside / alone, at_most=1.15)
    score.require_all_met()


def test_a_matrixs_columns(score, stream, pools):
    gpu, host = (side[: 1 << 30].view((16384, -1), "float32") for side in pools["to the GPU"])
    for width in (4096, 256, 64):
        columns, packed = gpu[:, 1024 : 1024 + width], host.view(-1)[: 16384 * width].view((16384, width))
        whole = gpu.view(-1)[: packed.size]
        for way, step in zip(WAYS, (1, -1), strict=True):
            sides = {"cudabind": (columns, packed), "link": (whole, packed)}
            calls = {name: lambda pair=pair[::step]: stream.copy(*pair) for name, pair in sides.items()}
            dst, src = map(torch.from_dlpack, (columns, packed)[::step])
            calls["torch"] = lambda dst=dst, src=src: (
                dst.copy_(src, True),
                torch.cuda.current_stream().synchronize(),
            )
            it = rates(calls, packed.nbytes, stream, 9, 4)
            score.show(f"{width} of 16384 columns {way}", it, "GB/s")
            bound = 0.95 if width == 4096 else None
            score.hold(
                f"{width} columns {way}: against the link", it["cudabind"] / it["link"], at_least=bound
            )
    score.require_all_met()


def test_a_transposing_copy(score, device):
    with device.wrap_stream(torch.cuda.current_stream()) as stream:
        for dtype in (torch.float32, torch.bfloat16, torch.uint8):
            src, dst = (torch.zeros(16384, 16384, device="cuda", dtype=dtype) for _ in range(2))
            calls = {
                "cudabind": lambda dst=dst, src=src: stream.copy(dst, src.T),
                "torch": lambda dst=dst, src=src: dst.copy_(src.T),
                "plain": lambda dst=dst, src=src: dst.copy_(src),
            }
            it = rates(calls, 2 * src.nbytes, stream, 9, 4)
            score.show(f"transposing {dtype}, read plus written", it, "GB/s")
            score.hold(f"transposing {dtype}: against torch", it["cudabind"] / it["torch"], at_least=2)
    score.require_all_met()


def test_rows_within_the_gpu(score, device):
    with device.wrap_stream(torch.cuda.current_stream()) as stream:
        for width in (32, 256, 4096):
            table = torch.zeros((1 << 29) // width, width, device="cuda")
            rows = torch.randperm(len(table), device="cuda")[: len(table) // 4]
            out = table[rows]
            calls = {
                "cudabind": lambda it=(out, table, None, rows): stream.copy_rows(*it),
                "torch": lambda it=(table, 0, rows), out=out: torch.index_select(*it, out=out),
            }
            score.show(
                f"gathering rows of {4 * width} bytes", rates(calls, 2 * out.nbytes, stream, 9, 4), "GB/s"
            )


def test_pinning(score, device):
    nbytes, times = 4 << 30, {"cudabind": [], "cuMemHostAlloc": []}
    torch.cuda.synchronize()
    for _ in range(3):
        device.trim()
        start = time.perf_counter()
        ours = device.pinned(nbytes, "uint8")
        middle = time.perf_counter()
        code, theirs = driver.cuMemHostAlloc(nbytes, 0)
        times["cudabind"].append(middle - start), times["cuMemHostAlloc"].append(time.perf_counter() - middle)
        assert not code
        driver.cuMemFreeHost(theirs), ours.close()
    it = {name: nbytes / statistics.median(each) / 1e9 for name, each in times.items()}
    score.show("pinning 4 GiB", it, "GB/s")
    score.hold("pinning 4 GiB: against cuMemHostAlloc", it["cudabind"] / it["cuMemHostAlloc"], at_least=5)
    score.require_all_met()


def test_a_download_into_a_new_array(score, stream, pools):
    host, gpu = (side[: 512 << 20] for side in pools["from the GPU"])
    tensor, kept = torch.from_dlpack(gpu), []  # freeing an array is no part of its download
    calls = {
        "cudabind": lambda: kept.append(stream.download(gpu)),
        "torch": lambda: kept.append(tensor.cpu()),
        "link": lambda: stream.copy(host, gpu),
    }
    it = rates(calls, gpu.nbytes, stream, 7)
    score.show("512 MiB into a new array", it, "GB/s")
    score.hold("512 MiB into a new array: against the link", it["cudabind"] / it["link"], at_least=0.35)
    score.require_all_met()
