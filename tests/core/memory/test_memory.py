from contextlib import nullcontext

import numpy as np
import pytest

import cudabind as cb
from cudabind._backends.cuda.backend import CudaBackend
from cudabind._backends.cuda.facts import GpuFacts
from cudabind._engine import Resources
from cudabind.core.memory import heaps
from cudabind.core.memory.allocator import Allocator
from support.internals import allocator_of, backend_of
from support.ledger import live_bytes
from support.running import all_succeed


def test_statistics_follow_allocations(device):
    on_device, pinned = device.empty(1000, "float32"), device.pinned(500, "float32")
    assert live_bytes(device) == (4000, 2000)
    on_device.close()
    del pinned
    memory = device.memory()
    assert live_bytes(device) == (0, 0)
    assert memory.peak_device_bytes >= 4000
    assert memory.cached_pinned_bytes >= 2000
    device.trim()
    assert device.memory().cached_device_bytes == device.memory().cached_pinned_bytes == 0


@pytest.mark.parametrize("kind", ["device", "pinned"])
@pytest.mark.parametrize("nbytes", [1 << 50, 1 << 70])
def test_running_out_of_memory_says_how_much(device, stream, kind, nbytes):
    allocate = device.empty if kind == "device" else device.pinned
    held = allocate(1234, "uint8")
    with pytest.raises(
        cb.OutOfMemory, match=f"out of {kind} memory: {nbytes:,} bytes.*1,234 in use and .* cached"
    ):
        allocate(nbytes, "uint8")
    stream.fill(held, 3)
    assert (stream.download(held) == 3).all()


@pytest.mark.parametrize("failures", [1, 2])
def test_a_failed_allocation_reclaims_and_retries_once(device, monkeypatch, failures):
    cycle = [device.empty(5000, "uint8")]
    cycle.append(cycle)
    del cycle
    held_at_attempts, allocate = [], backend_of(device).allocate

    def failing(*args):
        held_at_attempts.append(allocator_of(device).device.live + allocator_of(device).device.cached)
        if len(held_at_attempts) <= failures:
            raise MemoryError
        return allocate(*args)

    monkeypatch.setattr(backend_of(device), "allocate", failing)
    with pytest.raises(cb.OutOfMemory) if failures == 2 else nullcontext():
        device.empty(100, "uint8")
    assert held_at_attempts[1:] == [0]


@pytest.mark.only("cuda")
def test_a_loop_that_runs_ahead_of_a_full_gpu_waits_for_its_own_memory(device, stream):
    share = int(backend_of(device).capacity * 0.6)
    for value in range(2):
        buffer = device.empty(share, "uint8", stream)
        for _ in range(10):
            stream.fill(buffer, value)
        last = buffer[-1:] if value else None
        del buffer
    with pytest.raises(cb.OutOfMemory, match=f"{share:,} in use"):
        device.empty(share, "uint8")
    assert stream.download(last) == 1


def test_small_blocks_are_cached_within_a_bound(device, ledger, monkeypatch):
    monkeypatch.setattr(allocator_of(device).device, "most", 100_000)
    for nbytes in range(1000, 50_000, 1000):
        assert len({device.empty(nbytes, "uint8").ptr for _ in range(3)}) == 1
        assert allocator_of(device).device.cached <= 100_000
    assert len(ledger.calls("allocate")) == 49


@pytest.mark.only("cuda")
def test_without_a_pool_memory_is_freed_only_by_trim(device, stream, gate, monkeypatch):
    attribute = GpuFacts.attribute
    monkeypatch.setattr(GpuFacts, "attribute", lambda it, name: "pools" not in name and attribute(it, name))
    resources = Resources()
    allocator = Allocator(CudaBackend(device.index), resources, "a GPU without pools")
    block = allocator.allocate(allocator.device, 2 * heaps.MOST_CACHED)
    assert allocator.backend.locate(block.value.address, 1) == str(device)
    gate.stall(stream)
    del block
    resources.collect()
    assert allocator.statistics().cached_device_bytes == 2 * heaps.MOST_CACHED
    gate.open()
    allocator.trim()
    assert allocator.statistics().cached_device_bytes == 0
    allocator.backend.destroy_stream(allocator.backend._pool_stream)  # a back end is made to last


def test_dropping_memory_never_waits_on_any_thread(device, stream, gate):
    def some():
        large = device.empty(2 * heaps.LARGEST_CACHED, "uint8")
        return [large, device.empty(9, "uint8"), device.pinned(9, "uint8"), device.register(np.ones(9))]

    def drop(buffers):
        while buffers:
            buffers.pop().close()

    here, there = some(), some()
    gate.stall(stream)
    drop(here)
    all_succeed(drop, [there])
    assert device.memory().device_bytes == device.memory().registered_bytes == 0
    assert not stream.done()


def test_zeros_are_ready_for_any_stream(device, stream, other):
    for _ in range(3):  # so that dirty memory comes round again
        stream.fill(device.empty(5000, "int32"), -1)
        stream.synchronize()
        assert not other.download(device.zeros(5000, "int32")).any()
        assert not stream.download(device.zeros(5000, "int32", stream)).any()


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "cause"),
    [
        (-1, "float32", ValueError, "negative"),
        ((2, 1.5), "float32", TypeError, "integer"),
        ((2, 1.0), "float32", TypeError, "integer"),
        (2, object, TypeError, "plain bytes"),
        (2, ">f4", TypeError, "byte order"),
    ],
)
def test_bad_shapes_and_dtypes_are_refused(device, shape, dtype, error, cause):
    device.empty((2, 1), "float32")
    with pytest.raises(error, match=cause):
        device.empty(shape, dtype)


@pytest.mark.only("host")
def test_host_memory_is_poisoned(device, stream):
    assert np.isnan(stream.download(device.empty(16, "float32"))).all()
    with device.pinned(16, "float32") as first:
        first.numpy()[:] = 1
        address = first.ptr
    second = device.pinned(16, "float32")
    assert second.ptr == address
    assert np.isnan(second.numpy()).all()


def test_threads_allocate_and_drop_without_sharing_memory(device):
    def work(value):
        with device.stream() as stream:
            out = device.empty((200, 64), "int32")
            for row in range(200):
                scratch = device.empty(64, "int32", stream if row % 2 else None)
                stream.fill(scratch, value + row)
                stream.copy(out[row], scratch)
            return (stream.download(out) == value + np.arange(200)[:, None]).all()

    assert all(all_succeed(work, [0, 1000, 2000, 3000]))
