"""Bandwidth between host and GPU. Every timed copy is waited for."""

import resource
from pathlib import Path

import numpy as np
import pytest
import torch
from cuda.bindings import driver

from support.timing import race

SIZES = [1 << power for power in range(10, 31)]
HEADLINE = 512 << 20


def label(nbytes):
    unit = (nbytes.bit_length() - 1) // 10
    return f"{nbytes >> 10 * unit} {' KMG'[unit]}iB"


def test_pinned_copies(score, device, stream, other):
    nbytes = 256 << 20
    torch.cuda.synchronize()  # makes the context current, for the driver's own calls
    names = {"cu": driver, "n": nbytes, "up": stream, "down": other}
    for i in (0, 1):
        names[f"gpu{i}"], names[f"host{i}"] = device.empty(nbytes, "uint8"), device.pinned(nbytes, "uint8")
        names[f"raw_gpu{i}"] = driver.cuMemAlloc(nbytes)[1]
        names[f"raw_host{i}"] = driver.cuMemHostAlloc(nbytes, 0)[1]
        names[f"raw{i}"] = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)[1]
    ours = [("up.copy(gpu0, host0)", "up.synchronize()"), ("down.copy(host1, gpu1)", "down.synchronize()")]
    raw = [
        ("cu.cuMemcpyHtoDAsync(raw_gpu0, raw_host0, n, raw0)", "cu.cuStreamSynchronize(raw0)"),
        ("cu.cuMemcpyDtoHAsync(raw_host1, raw_gpu1, n, raw1)", "cu.cuStreamSynchronize(raw1)"),
    ]
    for way, used in {"to the GPU": [0], "from the GPU": [1], "both ways": [0, 1]}.items():
        statements = {
            name: "; ".join(calls[i][step] for step in (0, 1) for i in used)
            for name, calls in {"cudabind": ours, "driver": raw}.items()
        }
        times = race(statements, names, 1, 31, torch.cuda.synchronize)
        score.show(f"pinned {way}", {name: len(used) * nbytes / t / 1e9 for name, t in times.items()}, "GB/s")
        score.hold(
            f"pinned {way}: bandwidth against the driver", times["driver"] / times["cudabind"], at_least=0.98
        )
    for i in (0, 1):
        driver.cuMemFree(names[f"raw_gpu{i}"])
        driver.cuMemFreeHost(names[f"raw_host{i}"])
    score.require_all_met()


PAGEABLE = {
    "to the GPU": {
        "cudabind": "stream.copy(gpu, array); stream.synchronize()",
        "torch": "gpu_tensor.copy_(tensor)",
        "torch, non-blocking": "gpu_tensor.copy_(tensor, True); torch_stream.synchronize()",
        "pinned": "stream.copy(gpu, pinned); stream.synchronize()",
    },
    "from the GPU": {
        "cudabind": "stream.copy(array, gpu)",
        "torch": "tensor.copy_(gpu_tensor)",
        "pinned": "stream.copy(pinned, gpu); stream.synchronize()",
    },
}


def check(statement, names, up):
    """The timed statement does copy: a destination that was spoiled equals its source afterwards."""
    tensor, gpu_tensor = names["tensor"], names["gpu_tensor"]
    expected = tensor.cuda()
    gpu_tensor.copy_(expected)
    (gpu_tensor if up else tensor).fill_(7)
    torch.cuda.synchronize()
    exec(statement, names)
    assert torch.equal(gpu_tensor if up else tensor.cuda(), expected)


def test_pageable_copies(score, device, stream, request):
    words = np.random.default_rng(0).integers(0, 1 << 63, SIZES[-1] // 8)
    whole, pinned = words.view("uint8"), device.pinned(SIZES[-1], "uint8")
    gpu = stream.upload(whole)
    stream.copy(pinned, gpu)
    stream.synchronize()
    bandwidths = {way: {} for way in PAGEABLE}
    for way, statements in PAGEABLE.items():
        for nbytes in SIZES:
            names = {
                "stream": stream,
                "array": whole[:nbytes],
                "gpu": gpu[:nbytes],
                "pinned": pinned[:nbytes],
            }
            names["tensor"], names["gpu_tensor"] = (
                torch.from_numpy(whole[:nbytes]),
                torch.from_dlpack(gpu[:nbytes]),
            )
            names["torch_stream"] = torch.cuda.current_stream()
            check(statements["cudabind"], names, up=way == "to the GPU")
            calls, rounds = max(min((16 << 20) // nbytes, 20), 1), 41 if nbytes < 16 << 20 else 7
            times = race(statements, names, calls, rounds, torch.cuda.synchronize)
            times["torch"] = min(times["torch"], times.pop("torch, non-blocking", np.inf))
            score.show(f"pageable {way}, {label(nbytes)}", {name: t * 1e6 for name, t in times.items()}, "us")
            bandwidths[way][nbytes] = {name: nbytes / time / 1e9 for name, time in times.items()}

    for way, by_size in bandwidths.items():
        large, up = by_size[HEADLINE], way == "to the GPU"
        score.show(f"pageable {way}, 512 MiB", large, "GB/s")
        against = f"512 MiB pageable {way}: bandwidth against"
        score.hold(f"{against} pinned", large["cudabind"] / large["pinned"], at_least=0.75 if up else None)
        score.hold(f"{against} torch", large["cudabind"] / large["torch"], at_least=5 if up else 3)
        ratio, worst = max((each["torch"] / each["cudabind"], nbytes) for nbytes, each in by_size.items())
        score.hold(f"pageable {way}: time against torch, at worst ({label(worst)})", ratio, at_most=1.1)
    if path := request.config.getoption("plot"):
        plot(bandwidths, path)
    score.require_all_met()


def plot(bandwidths, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    styles = {
        "pinned": {"label": "pinned memory (the limit)", "color": "0.55", "linestyle": "--"},
        "cudabind": {"label": "cudabind", "color": "tab:blue", "marker": "o", "markersize": 4},
        "torch": {"label": "torch", "color": "tab:orange", "marker": "s", "markersize": 4},
    }
    for axes, (way, by_size) in zip(figure.subplots(1, 2, sharey=True), bandwidths.items(), strict=True):
        for name, style in styles.items():
            axes.plot(SIZES, [each[name] for each in by_size.values()], **style)
        axes.set(xscale="log", title=f"NumPy memory {way}")
        ticks = [1 << power for power in range(10, 31, 5)]
        axes.set_xticks(ticks, map(label, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel=f"GB/s on an {torch.cuda.get_device_name()}", ylim=(0, None))
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


@pytest.mark.parametrize("kind", ["pinned", "pageable"])
def test_a_million_small_copies_keep_memory_flat(score, device, stream, kind):
    source = device.pinned(1024, "uint8") if kind == "pinned" else np.ones(1024, "uint8")
    target, samples = device.empty(1024, "uint8"), []
    for _ in range(10):
        for _ in range(100_000):
            stream.copy(target, source)
        samples.append(resident_bytes())  # which counts pinned memory too
    growth = max(samples) - samples[0]
    score.show(
        f"a million {kind} copies, never synchronized", {"growth after the first tenth": growth / 1024}, "KiB"
    )
    assert growth < 4 << 20  # five bytes a copy
