"""Every public call that enqueues, allocates or views, with keywords too, beside the peers that have it."""

import os

import cuda.core
import cupy
import numpy as np
import pytest
import torch
from cuda.core.utils import StridedMemoryView

import cudabind as cb
from support.kernels import AXPY
from support.timing import race

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

CALLS, ROUNDS = 200, 51
CORE, CUPY, TORCH = "cuda.core", "CuPy", "torch"
LAUNCH = "launch(core_stream, config, core_kernel, {}, {}, a, n)"
ON_BUFFERS, ON_TENSORS = LAUNCH.format("y_ptr", "x_ptr"), LAUNCH.format("ty.data_ptr()", "tx.data_ptr()")

# cudabind's statement and, if there is a peer: its name, its statement, and the most time against it.
# `stream` is torch's current one.
EVERY_CALL = {
    "record": ("stream.record(event)", CORE, "core_stream.record(core_event)", 1.05),
    "record, by keyword": ("stream.record(event=event)", CORE, "core_stream.record(event=core_event)", 1.05),
    "record a new event": ("stream.record()", CORE, "core_stream.record()", 1.05),
    "make an event": ("device.event(timing=False)", CORE, "core.create_event()", 1.05),
    "wait for an event": ("other.wait(event)", CORE, "core_other.wait(core_event)", 1.05),
    "wait for a stream": ("other.wait(stream)", CORE, "core_other.wait(core_stream)", 1.05),
    "query": ("event.done()", CORE, "core_event.is_done", 1.05),
    "copy": ("stream.copy(y, x)", CORE, "core_y.copy_from(core_x, stream=core_stream)", 1.05),
    "copy, pinned": ("stream.copy(y, host)", CORE, "core_y.copy_from(core_host, stream=core_stream)", 1.05),
    "copy, with a timeout": (
        "stream.copy(dst=y, src=host, timeout=1)",
        *(CORE, "core_y.copy_from(core_host, stream=core_stream)", 1.05),
    ),
    "fill with 0": ("stream.fill(y, 0)", CORE, "core_y.fill(0, stream=core_stream)", 1.05),
    "fill with 1.5": ("stream.fill(y, value=1.5)", CORE, "core_y.fill(pattern, stream=core_stream)", 1.05),
    "launch": ("stream.launch(AXPY, 1, 128, y, x, 2.0, 128)", CORE, ON_BUFFERS, 1.05),
    "launch, with shared_bytes": (
        "stream.launch(AXPY, (1, 1), (128, 1), y, x, a, n, shared_bytes=0)",
        *(CORE, ON_BUFFERS, 1.05),
    ),
    "replay": ("stream.replay(graph)", CORE, "core_graph.launch(core_stream)", 1.05),
    "allocate and free": ("device.empty(1 << 18, 'f4')", CUPY, "pool.malloc(1 << 20)", 1.1),
    "allocate on a stream": (
        "device.empty((512, 512), 'f4', stream=stream)",
        CUPY,
        "pool.malloc(1 << 20)",
        1.1,
    ),
    "allocate pinned": ("device.pinned(1 << 18, 'f4')", CUPY, "pinned_pool.malloc(1 << 20)", 1.1),
    "zeros": ("device.zeros(128, 'f4', stream)", TORCH, "torch.zeros(128, device=gpu)", None),
    "slice": ("y[8:24]", CUPY, "cy[8:24]", None),
    "view": ("y.view((2, -1))", TORCH, "ty.view(2, -1)", None),
    "numpy": ("host.numpy()",),
    "submit": ("stream.submit(len, (), writes=[y])",),
    "mark": ("stream.mark()",),
    "upload": ("stream.upload(array)", TORCH, "torch.from_numpy(array).to(gpu, non_blocking=True)", None),
    "gemm": (
        "blas.gemm(square, square, product)",
        TORCH,
        "torch.mm(t_square, t_square, out=t_product)",
        None,
    ),
    "random fill": ("random.uniform(y)", TORCH, "ty.uniform_()", None),
    "take a torch tensor": ("device.wrap(ty, stream)", CORE, "view(ty, stream_ptr=-1)", 2),
    "take one for another stream": ("device.wrap(ty, other)",),
    "give a buffer to torch": ("torch.from_dlpack(y)", CUPY, "torch.from_dlpack(cy)", 1.05),
    "copy between torch tensors": ("stream.copy(ty, tx)", TORCH, "ty.copy_(tx)", 0.7),
    "fill a torch tensor": ("stream.fill(ty, 0)", TORCH, "ty.zero_()", None),
    "launch on torch tensors": ("stream.launch(AXPY, 1, 128, ty, tx, 2.0, 128)", CORE, ON_TENSORS, 1.05),
}


@pytest.fixture(scope="module")
def names(device):
    core, theirs = cuda.core.Device(0), torch.cuda.Stream()
    core.set_current()
    stream, core_stream = device.wrap_stream(theirs), core.create_stream()
    y, x, host = device.zeros(128, "f4"), device.zeros(128, "f4"), device.pinned(128, "f4")
    buffers = {"y": y, "x": x, "host": host}
    cubin = cb.Kernel('extern "C" ' + AXPY._program.code).compile(f"sm_{core.arch}")
    AXPY.load(device)
    with stream.capture() as graph:
        stream.launch(AXPY, 1, 128, y, x, 2.0, 128)
    names = {
        **{"device": device, "stream": stream, "other": device.stream(), "event": stream.record()},
        **{**buffers, "y_ptr": y.ptr, "x_ptr": x.ptr, "graph": graph, "AXPY": AXPY},
        **{"a": np.float32(2), "n": np.int32(128), "array": np.zeros(128, "f4")},
        **{"blas": cb.Blas(stream), "random": cb.Random(stream, 0), "pattern": np.float32(1.5).tobytes()},
        **{name: device.zeros((8, 8), "f4") for name in ("square", "product")},
        **{"core": core, "core_stream": core_stream, "core_other": core.create_stream()},
        **{"core_event": core_stream.record(), "view": StridedMemoryView.from_any_interface},
        **{f"core_{name}": cuda.core.Buffer.from_handle(it.ptr, 512) for name, it in buffers.items()},
        **{"launch": cuda.core.launch, "config": cuda.core.LaunchConfig(grid=1, block=128)},
        "core_kernel": cuda.core.ObjectCode.from_cubin(cubin).get_kernel("axpy"),
        **{"pool": cupy.get_default_memory_pool(), "pinned_pool": cupy.get_default_pinned_memory_pool()},
        **{"cy": cupy.zeros(128, "f4"), "torch": torch, "gpu": torch.device("cuda")},
        **{name: torch.zeros(128, device="cuda") for name in ("ty", "tx")},
        **{name: torch.zeros(8, 8, device="cuda") for name in ("t_square", "t_product")},
    }  # fmt: skip
    builder = core.create_graph_builder().begin_building()
    eval(ON_BUFFERS, names | {"core_stream": builder})
    names["core_graph"] = builder.end_building().complete()
    with torch.cuda.stream(theirs), cupy.cuda.Stream.from_external(theirs):
        yield names


def nanoseconds(score, work, names, statements):
    times = race(statements, names, CALLS, ROUNDS, torch.cuda.synchronize)
    score.show(work, times := {name: time * 1e9 for name, time in times.items()}, "ns")
    return times


@pytest.mark.parametrize("work", EVERY_CALL)
def test_call(score, names, work):
    ours, peer, theirs, most = (*EVERY_CALL[work], None, None, None)[:4]
    times = nanoseconds(score, work, names, {"cudabind": ours} | ({peer: theirs} if peer else {}))
    if peer:
        score.hold(f"{work}: time against {peer}", times["cudabind"] / times[peer], at_most=most)
    score.require_all_met()


@pytest.mark.parametrize("framework", ["cupy", "jax.numpy"])
def test_taking_an_array_costs_little_more_than_its_export(score, names, framework):
    array = pytest.importorskip(framework).zeros(128, "float32")
    export = "it.__dlpack_device__(), it.__dlpack__(stream=handle, max_version=(1, 3), copy=False)"
    statements = {"cudabind": "device.wrap(it, stream)", "its export": export}
    given = names | {"it": array, "handle": names["stream"].handle}
    times = nanoseconds(score, f"take an array of {framework}", given, statements)
    score.hold(
        f"{framework}: microseconds over its export",
        (times["cudabind"] - times["its export"]) / 1e3,
        at_most=2,
    )
    score.require_all_met()
