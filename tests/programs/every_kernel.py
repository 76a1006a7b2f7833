"""Launches every kernel of cudabind and its samples, at awkward sizes and alignments, for compute-sanitizer.

Usage: every_kernel.py DEVICE WHAT, where that is "small", "large", or a planted "overrun" or "race".
"""

import importlib
import itertools
import math
import pkgutil
import re
import sys
import time
from collections import Counter
from contextlib import suppress

import numpy as np

import cudabind as cb
from cudabind import train
from cudabind._backends.cuda.facts import GpuFacts
from cudabind._engine.values import REDUCE_OPS
from cudabind.core.copy import strided
from cudabind.core.memory import heaps
from cudabind.train.distributed.exchanges.encoded import Encoder
from support.collectives import DTYPES
from support.running import ROOT

SIZES = (1, 3, 255, 257, 1031)
REALS, HALVES = ("float32", "float64"), ("bfloat16", "float16")
PATIENCE = 120
RANDOM = np.random.default_rng(0)

OVERRUN = cb.Kernel("__global__ void planted_overrun(float* x, int count) { x[count] = 1; }")
RACE = cb.Kernel(
    """
    __global__ void planted_race(int* out) {
        __shared__ int cells[64];
        cells[threadIdx.x] = out[threadIdx.x];
        out[threadIdx.x] = cells[63 - threadIdx.x];
    }
    """
)


def allocate_exactly():
    """A pool, a size class or a parameter's spare room would each make an overrun look legal."""
    attribute = GpuFacts.attribute
    GpuFacts.attribute = lambda it, name: "pools" not in name and attribute(it, name)
    for heap in (heaps.DeviceHeap, heaps.PinnedHeap):
        heap.size_class = lambda self, nbytes: nbytes


def leave_room_for(parts):
    module = sys.modules[train.Parameters.__module__]
    assert module.MOST_PARTS
    module.MOST_PARTS = parts


def product_kernels():
    """Each with the name of its variant."""
    samples = [path for path in (ROOT / "samples").glob("*.py") if "__global__" in path.read_text()]
    sys.path.append(str(ROOT / "samples"))
    names = [module.name for module in pkgutil.walk_packages(cb.__path__, "cudabind.")]
    found = {}
    for name in [*names, *(path.stem for path in samples)]:
        for value in list(vars(importlib.import_module(name)).values()):
            for variant, each in value.items() if type(value) is dict else [("", value)]:
                if type(each) is cb.Kernel:
                    found[each] = variant
    text = "".join(path.read_text() for path in [*(ROOT / "cudabind").rglob("*.py"), *samples])
    assert set(re.findall(r"__global__ void (\w+)", text)) == {each.name for each in found}
    return found


def count_launches():
    counts, launch = Counter(), cb.Stream.launch

    def counted(stream, kernel, grid, *rest, **keywords):
        launch(stream, kernel, grid, *rest, **keywords)
        counts[kernel] += bool(np.prod(grid))

    def counted_over(stream, kernel, *rest, usual=strided.launch_over):
        usual(stream, kernel, *rest)
        counts[kernel] += 1

    cb.Stream.launch, strided.launch_over = counted, counted_over
    return counts


def noise(stream, shape, dtype="float32"):
    return stream.upload(RANDOM.normal(size=shape).astype(dtype))


def tail(stream, count, dtype, skip):
    """A view that starts off its allocation's alignment, and ends where that ends."""
    return stream.upload(np.ones(count + skip, dtype))[skip:]


def fills(stream):
    """These are the driver's, so the values are what there is to check."""
    for dtype, count in itertools.product(("u1", "f2", "f4", "f8", "c16"), SIZES):
        whole = stream.upload(np.ones(count + 2, dtype))
        stream.fill(whole[1:-1], 3)
        assert stream.download(whole).tolist() == [1, *[3] * count, 1]


def random_fills(stream):
    with cb.Random(stream, 0) as random:
        for dtype, count, skip in itertools.product(REALS, (*SIZES, 2, 514), (0, 1)):
            random.uniform(tail(stream, count, dtype, skip))
            random.normal(tail(stream, count, dtype, skip))


def folds(stream):
    comms = cb.Comm.init_all([stream.device] * 3, PATIENCE)
    for dtype, (count, op) in itertools.product(DTYPES, zip(SIZES, REDUCE_OPS, strict=True)):
        scales = [None, tail(stream, 1, dtype, 1)] if op == "sum" and dtype in REALS else [None]
        for scale in scales:
            buffers = [tail(stream, count, dtype, comm.rank + 1) for comm in comms]
            with cb.Comm.group():
                for comm, buffer in zip(comms, buffers, strict=True):
                    comm.all_reduce(buffer, op, scale=scale, stream=stream)
    for comm in comms:
        comm.close()


def prefetch(stream, array, batch_size, transform=None):
    """In place, since only then does each field have an allocation of its own."""
    source = train.ArraySource((array,), batch_size, shuffle=True, epochs=1)
    with train.Prefetcher(source, stream, 2, transform=transform, in_place=True) as batches:
        assert sum(len(batch) for (batch,) in batches) == len(array)
    stream.device.trim()  # which unlocks the array, so that no later overrun lands in it
    assert not stream.device.memory().registered_bytes


def gathers(stream):
    for width, skip in zip((1, 15, 16, 17, 127, 129, 260, 4099), itertools.cycle((0, 1, 4, 7)), strict=False):
        rows = np.zeros(skip + 11 * width, "uint8")[skip:].reshape(11, width)
        prefetch(stream, rows, 7)
        prefetch(stream, rows[::-2, width // 2 :], 5)


def strided_copies(stream):
    for dtype, width in itertools.product(("u1", "f2", "f4", "f8", "c16"), (3, 65, 1031)):
        src, dst = (tail(stream, 13 * width, dtype, skip).view((13, width)) for skip in (1, 0))
        stream.copy(dst.view((width, 13)), src.T)
        stream.copy(dst[::-2, 1:], src[:7, :-1])
        stream.fill(dst[:, ::2], 1)
        stream.copy_many([(dst[row], src[12 - row]) for row in range(13)])
        stream.copy_rows(dst, src, *map(stream.upload, ([12, 13, -1, 0, 12], [12, 0, 1, 13, -1])))
        with suppress(IndexError, ValueError):
            stream.synchronize()


def transforms(stream):
    inputs, outputs = ("uint8", "uint16", "int16", "float16", "float32"), ("float32", "float16", "bfloat16")
    image = np.ones((3, 37, 31))
    by_pixel = {"mean": image, "std": image}
    for source, result in itertools.product(inputs, outputs):
        for shape, settings in [
            ((37, 31, 3), {"crop": (35, 30), "mirror": True, "mean": [1, 2, 3], "std": [1, 2, 3]}),
            (image.shape, {"layout": "CHW", "out_layout": "HWC", "mirror": True} | by_pixel),
            ((5, 3), {"crop": 1, "training": False}),
            ((1025,), {"scale": 2}),
        ]:
            prefetch(stream, np.ones((5, *shape), source), 3, train.Transform(dtype=result, **settings))


class Noisy:
    def __init__(self, stream, shapes, dtype):
        self.parameters = train.Parameters(stream.device, shapes, dtype=dtype)
        self._grads = {name: noise(stream, shape, dtype) for name, shape in shapes.items()}
        self._loss = tail(stream, 1, dtype, 1)

    def forward_backward(self, stream, batch):
        for name in reversed(self._grads):
            stream.copy(self.parameters.grad(name), self._grads[name])
            self.parameters.ready(name)
        return self._loss


def solve(device, size, shapes, dtype, optimizer, exchange=None, iter_size=1, steps=2, count=None):
    def work(worker):
        stream, model = worker.stream, Noisy(worker.stream, shapes, dtype)
        if count is not None:
            model.loss_count = stream.upload(np.array([worker.rank + (size == 1)], count))
            model.buffers = {"odd": stream.upload(np.full(1034, worker.rank, "int8"))[3:]}
        # Uneven, so that gradients are rescaled.
        batches = itertools.cycle([(device.zeros(rows + worker.rank, "int8", stream),) for rows in (3, 2)])
        settings = {"exchange": exchange, "iter_size": iter_size, "max_iter": steps, "graphs": False}
        with train.Solver(model, batches, optimizer, stream=stream, comm=worker.comm, **settings) as solver:
            solver.solve()
            assert solver.iteration == steps

    leave_room_for(size if isinstance(exchange, train.ShardedUpdate) else 1)
    train.run_workers([device] * size, work, timeout=PATIENCE)


def updates(stream):
    rules = train.SGD, train.AdaGrad, train.RMSProp, train.AdaDelta, train.Adam, train.AdamW
    optimizers = [train.Nesterov(0.1, 0.9), *(rule(0.1, weight_decay=0.1, clip_norm=1) for rule in rules)]
    layouts = [{"a": 1}, {"a": 63, "none": 0, "b": 65}, {"a": 4097, "b": 3}]
    for dtype, (number, optimizer) in itertools.product(REALS, enumerate(optimizers)):
        solve(stream.device, 1, layouts[number % 3], dtype, optimizer, iter_size=1 + number % 2)


def exchanges(stream):
    device, shapes = stream.device, {"a": 1031, "b": 1, "c": 257}
    for dtype in REALS:
        for exchange in (
            train.AverageGradients(bucket_bytes=1, dtype="bfloat16"),
            train.AverageParameters(2),
            train.ShardedUpdate(),
        ):
            solve(device, 3, shapes, dtype, train.Adam(0.1), exchange, steps=3)
        for iter_size, count in enumerate(("int32", "int64", *REALS)):
            buckets = train.AverageGradients(bucket_bytes=1)
            solve(device, 2, shapes, dtype, train.AdamW(0.1), buckets, 1 + iter_size % 2, count=count)
        # More parameters than a block has threads.
        solve(device, 2, {f"p{k}": 1 for k in range(257)}, dtype, train.AdamW(0.1), train.ShardedUpdate())
        solve(device, 2, shapes, dtype, train.SGD(0.1), train.EncodedUpdates(0.05))


def encodings(stream, counts=(64, 1088, 8256)):
    """A bitmap, and lists that overflow, that are exactly full and that have room left."""
    for dtype, count in itertools.product(REALS, counts):
        weights, share = stream.device.empty(count, dtype, stream), tail(stream, 1, dtype, 1)
        it = Encoder(stream, weights)
        stream.fill(it.state[0], 1)
        for room, wanted in [(0, count), (1, count), (3, 3), (count // 16 - 1, 2)]:
            for buffer in (weights, it.before, it.residual):
                stream.fill(buffer, 0)
            stream.fill(weights[count - wanted :], 1)
            message = it.encode(share, room)
            it.decode(stream.upload(message), room)
            assert np.count_nonzero(stream.download(weights)) == min(room or count, wanted)


def torch_gradients(stream, kernels):
    """Its operands are bare addresses, so it has no twin."""
    for dtype, skip in itertools.product(REALS, (0, 1)) if stream.device.kind == "cuda" else ():
        counts = [*itertools.islice(itertools.cycle((*SIZES, 4, 5003)), 16)]
        parts, loss = [tail(stream, count, dtype, skip) for count in counts], tail(stream, 1, dtype, 1)
        starts = [0, *itertools.accumulate(-(-count // 64) * 64 for count in counts[:-1])]
        grads, out = (stream.device.zeros(count, dtype, stream) for count in (starts[-1] + counts[-1], 2))
        scalars = itertools.chain(*zip([part.ptr for part in parts], starts, counts, strict=True))
        stream.launch(
            kernels["add_gradients", dtype],
            (2, 17),
            256,
            grads,
            out,
            loss.ptr,
            loss.ptr * skip,
            1,
            0,
            0,
            *scalars,
        )
        assert stream.download(grads).sum() == sum(counts)
        for kind, half in enumerate(HALVES, 1):
            parts, scale = (
                [tail(stream, count, half, skip) for count in counts],
                tail(stream, 1, "float32", 1),
            )
            scalars = itertools.chain(*zip([part.ptr for part in parts], starts, counts, strict=True))
            stream.launch(
                kernels["add_gradients", dtype], (2, 17), 256, grads, out, 0, 0, 0, scale.ptr, kind, *scalars
            )
            assert stream.download(grads).sum() == (1 + kind) * sum(counts)
    for half in HALVES:
        masters, weights, rounded = (
            noise(stream, 1028),
            tail(stream, 1028, half, 0),
            stream.device.zeros(1028, half, stream),
        )
        stream.launch(
            kernels["reconcile", ""], 2, 256, masters, weights, rounded, 257, half == "float16", True
        )
        assert (stream.download(masters) == 1).all()
    stream.launch(
        kernels["adapt_scale", ""], 1, 1, tail(stream, 2, "float32", 0), tail(stream, 1, "float32", 1)
    )


def samples(stream, kernels):
    """With the samples' own grids, but without the cuBLAS calls in between."""
    for rows, width in [(1, 1), (65, 9), (257, 7)]:
        x, delta, bias = (noise(stream, shape) for shape in [(rows, width), (rows, width), width])
        labels, loss = stream.upload(np.full(rows, width - 1, "int32")), tail(stream, 1, "float32", 1)
        stream.launch(kernels["add_bias", ""], math.ceil(x.size / 256), 256, x, bias, rows, width, True)
        stream.launch(kernels["softmax_loss", ""], 1, 256, x, labels, delta, loss, rows, width)
        grid = math.ceil(width / 8)
        stream.launch(kernels["bias_backward", ""], grid, (8, 64), delta, x, bias, rows, width, True)
        stream.launch(kernels["logistic", ""], math.ceil(x.size / 256), 256, delta, x, x.size, 1)
        stream.launch(kernels["add", ""], 1, 256, delta, x, x, x.size)  # of python -m cudabind


def large(stream):
    """Past the most blocks of each grid, where a kernel starts to loop."""
    for dtype in REALS:
        shapes = {"a": (1 << 24) // np.dtype(dtype).itemsize + 65}
        solve(stream.device, 1, shapes, dtype, train.Adam(0.1), iter_size=2, count="int32")
    encodings(stream, [(1 << 23) + 64])
    prefetch(stream, np.zeros((9, 300_001), "uint8"), 7)
    prefetch(stream, np.zeros((65_537, 1), "uint8"), 65_537, train.Transform())


def drive(stream, what):
    found, counts = product_kernels(), count_launches()
    by_name = {(kernel.name, variant): kernel for kernel, variant in found.items()}
    parts = [fills, random_fills, folds, gathers, strided_copies, transforms, updates, exchanges, encodings]
    for part in [*parts, torch_gradients, samples, *[large] * (what == "large")]:
        began = time.monotonic()
        part(stream, by_name) if part in (torch_gradients, samples) else part(stream)
        stream.device.trim(timeout=PATIENCE)
        print(f"{part.__name__}: {time.monotonic() - began:.1f} s")
    runnable = [each for each in found if each.twin or stream.device.kind == "cuda"]
    missed = [(each.name, found[each]) for each in runnable if not counts[each]]
    assert not missed, f"never launched: {missed}"
    print(f"all {len(runnable)} kernels ran, in {counts.total()} launches")


if __name__ == "__main__":
    allocate_exactly()
    name, what = sys.argv[1:]
    with cb.Device(name).stream() as stream:
        if what == "overrun":
            stream.launch(OVERRUN, 1, 1, tail(stream, 5, "float32", 0), 5)
        elif what == "race":
            stream.launch(RACE, 1, 64, tail(stream, 64, "int32", 0))
        else:
            drive(stream, what)
        stream.synchronize(PATIENCE)
