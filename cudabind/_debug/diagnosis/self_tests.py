"""Short runs of a copy, a kernel and a collective. Each is held against NumPy, and gives its bandwidth."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
from numpy.typing import NDArray

import cudabind as cb

Floats = NDArray[np.float32]

_COUNTS = {"cuda": 32 << 20, "host": 1 << 20}  # a GPU's arrays must not fit in its cache
_REPEATS = 10


def _add(out: Floats, x: Floats, y: Floats, count: int) -> None:
    np.add(x, y, out=out)


ADD = cb.Kernel(
    """
    __global__ void add(float* out, const float* x, const float* y, int count) {
        for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
            out[i] = x[i] + y[i];
    }
    """,
    twin=_add,
)


def small_integers(device: cb.Device) -> Floats:
    """Small integers, so that sums are exact. Unseeded, so that no memory can hold the answer already."""
    return np.random.default_rng().integers(0, 256, _COUNTS[device.kind], np.uint8).astype(np.float32)


def require_equal(result: Floats, expected: Floats, what: str) -> None:
    if wrong := np.count_nonzero(result != expected):
        raise cb.Error(f"{what} is wrong: {wrong} of {expected.size} values differ from NumPy's")


def rate(work: Callable[[], object], nbytes: int, streams: Sequence[cb.Stream], timeout: float) -> float:
    """GB/s on the slowest stream. The first call, which may compile or connect, is not timed."""
    work()
    for stream in streams:
        stream.synchronize(timeout)
    starts, ends = ([stream.device.event(timing=True) for stream in streams] for _ in range(2))
    for stream, start in zip(streams, starts, strict=True):
        stream.record(start)
    for _ in range(_REPEATS):
        work()
    for stream, end in zip(streams, ends, strict=True):
        stream.record(end)
    seconds = max(end.seconds_since(start, timeout=timeout) for start, end in zip(starts, ends, strict=True))
    return _REPEATS * nbytes / seconds / 1e9


def copy(device: cb.Device, timeout: float) -> str:
    values = small_integers(device)
    first, second, third = (device.empty(values.size, values.dtype) for _ in range(3))
    pinned, result = device.pinned(values.size, values.dtype), np.zeros_like(values)
    # Each leg reads what the one before wrote, so a fault in any of them shows at the end.
    legs = {
        "NumPy to device": (first, values),
        "device to device": (second, first),
        "device to pinned": (pinned, second),
        "pinned to device": (third, pinned),
        "device to NumPy": (result, third),
    }
    with device.stream() as stream:
        rates = {
            name: rate(partial(stream.copy, dst, src, timeout=timeout), values.nbytes, [stream], timeout)
            for name, (dst, src) in legs.items()
        }
    require_equal(result, values, "the copy")
    return "\n".join(f"{speed:.1f} GB/s {name}" for name, speed in rates.items())


def kernel(device: cb.Device, timeout: float) -> str:
    x, y = small_integers(device), small_integers(device)
    with device.stream() as stream:
        out = device.empty(x.size, x.dtype)
        inputs = [stream.upload(each, timeout=timeout) for each in (x, y)]
        launch = partial(stream.launch, ADD, x.size // 1024, 256, out, *inputs, x.size)
        speed = rate(launch, 3 * x.nbytes, [stream], timeout)
        require_equal(stream.download(out, timeout), x + y, "the kernel's result")
    how = "compiled by NVRTC" if device.kind == "cuda" else "by its NumPy twin"
    return f"{speed:.1f} GB/s read and written, {how}"


def registered(device: cb.Device, timeout: float) -> str:
    values = small_integers(device)
    array, in_place = values.copy(), device.addresses_registered
    with device.stream() as stream, device.register(array) as locked:
        copied = device.empty(array.size, array.dtype)
        speed = rate(partial(stream.copy, copied, locked), array.nbytes, [stream], timeout)
        stream.copy(locked[1:], copied[:-1])
        if in_place:
            stream.fill(locked[:1], -1)
        stream.synchronize(timeout)
    device.unregister(array, timeout=timeout)
    require_equal(
        array, np.append(np.float32(-1 if in_place else values[0]), values[:-1]), "the registered array"
    )
    how = "also writes it in place" if in_place else "can only copy it"
    return f"{speed:.1f} GB/s to the device, which {how}"


def all_reduce(devices: Sequence[cb.Device], timeout: float) -> str:
    with ExitStack() as stack:
        comms = [stack.enter_context(comm) for comm in cb.Comm.init_all(devices, timeout)]
        streams = [stack.enter_context(device.stream()) for device in devices]
        expected, inputs = np.zeros(_COUNTS[devices[0].kind], np.float32), []
        for stream in streams:
            expected += (values := small_integers(stream.device))
            inputs.append(stream.upload(values, timeout=timeout))
        outs = [device.empty(expected.size, expected.dtype) for device in devices]

        def on_all_ranks() -> None:
            with cb.Comm.group():
                for comm, stream, buffer, out in zip(comms, streams, inputs, outs, strict=True):
                    comm.all_reduce(buffer, out=out, stream=stream)

        speed = rate(on_all_ranks, expected.nbytes, streams, timeout)
        for rank, (stream, out) in enumerate(zip(streams, outs, strict=True)):
            require_equal(stream.download(out, timeout), expected, f"rank {rank}'s sum")
        size, through_nccl = len(comms), comms[0].transport == "nccl"
    way = "through NCCL" if through_nccl else "in process, without NCCL"
    if size == 1:
        return f"{speed:.1f} GB/s with one rank {way}: a copy inside the device, so no link was tested"
    bus = f", which is a bus bandwidth of {speed * 2 * (size - 1) / size:.1f} GB/s" if through_nccl else ""
    return f"{speed:.1f} GB/s between {size} ranks {way}{bus}"
