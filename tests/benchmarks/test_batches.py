"""Shuffled batches on their way to the GPU, beside the link's own speed and torch's ways of loading."""

import itertools
import os
import statistics
import time
from functools import partial

import h5py
import numpy as np
import pytest
import torch

from cudabind import train
from support.timing import race
from torch_loaders import shuffling_loader

ROWS, IMAGE, BATCH_SIZE = 16_384, (224, 224, 3), 256
AUGMENT = train.Transform(crop=208, mirror=True, mean=(124, 116, 104), std=(58, 57, 57))
CORES = len(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def data():
    images = np.empty((ROWS, *IMAGE), "uint8")
    images.reshape(-1).view("uint64")[:] = np.random.PCG64(0).random_raw(images.nbytes // 8)
    return images, np.arange(ROWS)


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    for path in tmp_path.iterdir():  # gigabytes, which pytest would keep
        path.unlink()


def rate(epoch, nbytes, rounds):
    """GB/s. Rounds follow each other at once, so that nothing is fetched ahead in a pause."""
    ends = [(epoch(), time.perf_counter())[1] for _ in range(rounds + 1)]
    return nbytes / statistics.median(np.diff(ends)) / 1e9


def pinned_rate(stream):
    gpu, pinned = stream.device.empty(256 << 20, "uint8"), stream.device.pinned(256 << 20, "uint8")
    return rate(lambda: (stream.copy(gpu, pinned), stream.synchronize()), gpu.nbytes, 21)


def cudabind_rate(stream, source, images, rounds=21, **settings):
    with source, train.Prefetcher(source, stream, **settings) as batches:

        def epoch():
            for _ in batches.epoch():
                pass
            stream.synchronize()

        result = rate(epoch, images.nbytes, rounds)
        x, rows = map(stream.download, next(batches))
    assert x.shape == (BATCH_SIZE, 3, 208, 208) if "transform" in settings else (x == images[rows]).all()
    stream.synchronize()
    stream.device.trim()  # unlocks the images, for the next contender
    return result


def ring_rate(data, threads, dtype):
    """A hand-written loop: gather into one of three pinned batches, and copy that on a side stream."""
    tensors = torch.from_numpy(data[0]).flatten(1).view(dtype), torch.from_numpy(data[1])
    pinned = [[it[:BATCH_SIZE].pin_memory() for it in tensors] for _ in range(3)]
    ring = itertools.cycle([(slot, [it.cuda() for it in slot], torch.cuda.Event()) for slot in pinned])
    side, usual = torch.cuda.Stream(), torch.get_num_threads()

    def epoch():
        with torch.cuda.stream(side):
            for rows in torch.randperm(ROWS).split(BATCH_SIZE):
                hosts, gpus, copied = next(ring)
                copied.synchronize()
                for tensor, host, gpu in zip(tensors, hosts, gpus, strict=True):
                    gpu.copy_(torch.index_select(tensor, 0, rows, out=host), non_blocking=True)
                copied.record()
        side.synchronize()

    torch.set_num_threads(threads)
    result = rate(epoch, data[0].nbytes, 3 if dtype is torch.uint8 else 9)
    torch.set_num_threads(usual)
    return result


def loader_rate(dataset, nbytes, whole_batches, workers):
    loader = shuffling_loader(dataset, BATCH_SIZE, whole_batches, workers)

    def epoch():
        for batch in loader:
            for field in batch:
                field.cuda(non_blocking=True)
        torch.cuda.synchronize()

    return rate(epoch, nbytes, 1)


def loader_rates(dataset, nbytes, settings):
    return {
        f"DataLoader, {unit}, {workers} workers": loader_rate(dataset, nbytes, unit == "batches", workers)
        for unit, workers in settings
    }


def test_from_memory(score, stream, data):
    images, source = data[0], partial(train.ArraySource, data, BATCH_SIZE, shuffle=True)
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, data))
    settings = [("rows", 0), ("batches", 0), ("rows", 4), ("rows", 8), ("batches", 8), ("rows", CORES - 2)]
    loaders = loader_rates(dataset, images.nbytes, settings)
    rings = {
        f"torch ring, {threads} threads, as {dtype}": ring_rate(data, threads, getattr(torch, dtype))
        for threads, dtype in itertools.product((CORES // 2, CORES), ("uint8", "int64"))
    }
    pinned = pinned_rate(stream)
    ours = {
        "cudabind": cudabind_rate(stream, source(), images),
        "transformed": cudabind_rate(stream, source(), images, transform=AUGMENT),
        "not in place": cudabind_rate(stream, source(), images, in_place=False),
        "DatasetSource": cudabind_rate(
            stream, train.DatasetSource(dataset, BATCH_SIZE, shuffle=True), images, 3
        ),
    }
    score.show("images from memory", {**ours, "pinned": pinned, **rings, **loaders}, "GB/s")
    plain = ours["cudabind"]
    score.hold("images from memory: of pinned bandwidth", plain / pinned, at_least=0.85)
    for dtype in ("uint8", "int64"):
        ring = max(value for name, value in rings.items() if name.endswith(dtype))
        # On a fast host, the link does not carry four times what even the uint8 ring does.
        target = 4 if dtype == "uint8" and pinned >= 4 * ring else None
        score.hold(f"images from memory: against torch's ring, as {dtype}", plain / ring, at_least=target)
    score.hold(
        "images from memory: against the fastest DataLoader", plain / max(loaders.values()), at_least=10
    )
    score.hold("images, transformed: of pinned bandwidth", ours["transformed"] / pinned, at_least=0.8)
    score.hold("images, not in place: of pinned bandwidth", ours["not in place"] / pinned)
    score.require_all_met()


def test_from_a_mapped_file(score, stream, data, scratch):
    paths = scratch / "images.npy", scratch / "labels.npy"
    for path, array in zip(paths, data, strict=True):
        np.save(path, array)
    os.sync()  # or writing it back would share the cores
    source, pinned = partial(train.NpySource, paths, BATCH_SIZE, shuffle=True), pinned_rate(stream)
    ours = {
        "plain": cudabind_rate(stream, source(), data[0]),
        "transformed": cudabind_rate(stream, source(), data[0], transform=AUGMENT),
    }
    mapped = train.ArraySource([np.load(path, "r") for path in paths], BATCH_SIZE, shuffle=True)
    locked = cudabind_rate(stream, mapped, data[0], in_place=True)
    score.show("images from a cached .npy", {**ours, "in_place=True": locked, "pinned": pinned}, "GB/s")
    for name, value in ours.items():
        score.hold(f"images from a cached .npy, {name}: of pinned bandwidth", value / pinned, at_least=0.6)
    score.require_all_met()


class H5Dataset:
    """Each worker opens the file for itself."""

    def __init__(self, path, rows):
        self.path, self.rows, self.fields = path, rows, None

    def __len__(self):
        return self.rows

    def __getitem__(self, rows):
        if self.fields is None or self.pid != os.getpid():
            file, self.pid = h5py.File(self.path), os.getpid()
            self.fields = file["x"], file["y"]
        return tuple(field[sorted(rows) if isinstance(rows, list) else rows] for field in self.fields)


@pytest.mark.parametrize("storage", ["contiguous", "gzip"])
def test_from_hdf5(score, stream, data, scratch, storage):
    compressed, (images, labels) = storage == "gzip", data
    if compressed:  # which random bytes would not be
        images, labels = images[:2048] % 4, labels[:2048]
    with h5py.File(path := scratch / "images.h5", "w") as file:
        chunks = {"chunks": (1, *IMAGE), "compression": 1} if compressed else {}
        file.create_dataset("x", data=images, **chunks)
        file["y"] = labels
    os.sync()
    settings = [("rows", 8), ("rows", CORES - 2)] + [("rows", 0), ("rows", 4), ("batches", 8)] * (
        not compressed
    )
    loaders = loader_rates(H5Dataset(path, len(images)), images.nbytes, settings)
    source = train.HDF5Source(path, ["x", "y"], BATCH_SIZE, shuffle=True)
    ours = cudabind_rate(stream, source, images, 15 if compressed else 21)
    score.show(f"images from {storage} HDF5", {"cudabind": ours, **loaders}, "GB/s")
    ratio, target = ours / max(loaders.values()), None if compressed else 2
    score.hold(f"{storage} HDF5: against the fastest DataLoader over h5py", ratio, at_least=target)
    score.require_all_met()


def test_small_batches(score, stream):
    """The loop does nothing else, so all the loading counts as the consumer's time."""
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (60_000, 28, 28), "uint8"), random.integers(0, 10, 60_000)
    source = partial(train.ArraySource, batch_size=64, shuffle=True)
    contenders = {
        "uint8": train.Prefetcher(source((images, labels)), stream),
        "uint8, not in place": train.Prefetcher(source((images, labels)), stream, in_place=False),
        "float32": train.Prefetcher(source((images.astype("float32"), labels)), stream),
        "uint8, scaled to float32": train.Prefetcher(
            source((images, labels)), stream, transform=train.Transform(scale=1 / 256)
        ),
        "uint8 as torch tensors": train.Prefetcher(source((images, labels)), stream, wrap=torch.from_dlpack),
    }
    statements = {name: f"next(contenders[{name!r}])" for name in contenders}
    times = race(statements, {"contenders": contenders}, 938, 21, stream.synchronize)
    for batches in contenders.values():
        batches.close()
    stream.device.trim()
    score.show("a batch of 64 MNIST rows", {name: seconds * 1e6 for name, seconds in times.items()}, "us")
    for name, seconds in times.items():
        score.hold(f"64 MNIST rows, {name}: of 40 us", seconds / 40e-6, at_most=None if "," in name else 1)
    score.require_all_met()
