"""Memory in use is never freed, and all else is."""

import gc
import weakref

import pytest

import cudabind as cb
from support.internals import allocator_of
from support.kernels import AXPY, axpy
from support.ledger import live_bytes
from support.running import run_python

COUNT = 1 << 14

BATCH = 256  # operations that a stream lets go of at once


def scribble(device, stream):
    """Overwrite whatever memory of the tests' size is free."""
    gc.collect()
    device.memory()
    junk = [allocate(COUNT, "float32") for allocate in (device.empty, device.pinned) for _ in range(4)]
    for buffer in junk:
        stream.fill(buffer, -1)
    stream.synchronize()
    return junk


def by_copy(stream, out, source):
    stream.copy(out, source)


def by_view(stream, out, source):
    stream.copy(out[1:], source[1:])
    stream.copy(out[0], source[0])


def by_graph(stream, out, source):
    with stream.capture() as graph:
        stream.copy(out, source)
    with graph:
        stream.replay(graph)


@pytest.mark.parametrize("kind", ["empty", "pinned"])
@pytest.mark.parametrize("release", ["drop", "close"])
@pytest.mark.parametrize("use", [by_copy, by_view, axpy, by_graph])
def test_a_stalled_stream_keeps_its_operands(device, stream, other, gate, kind, release, use):
    AXPY.load(device)
    out, source = device.zeros(COUNT, "float32"), getattr(device, kind)(COUNT, "float32")
    stream.fill(source, 5)
    stream.synchronize()
    gate.stall(stream)
    use(stream, out, source)
    if release == "close":
        source.close()
    del source
    assert sum(live_bytes(device)) >= 2 * out.nbytes
    junk = scribble(device, other)
    gate.open()
    assert (stream.download(out) == 5).all()
    del junk
    assert device.memory().device_bytes == out.nbytes


def test_a_dropped_stream_finishes_its_work(device, other, gate):
    out, source = device.zeros(COUNT, "float32"), device.empty(COUNT, "float32")
    stream = device.stream()
    stream.fill(source, 5)
    gate.stall(stream)
    stream.copy(out, source)
    copied = stream.record()
    del stream, source
    scribble(device, other)
    gate.open()
    other.wait(copied)
    assert (other.download(out) == 5).all()


def test_a_stream_keeps_what_was_submitted(stream, gate):
    class Foreign:
        pass

    foreign = Foreign()
    alive = weakref.ref(foreign)
    gate.stall(stream)
    stream.submit(lambda _: None, foreign)
    del foreign
    stream.device.memory()
    assert alive() is not None
    gate.open()
    stream.synchronize()
    assert alive() is None


@pytest.mark.parametrize(
    "submit",
    [
        lambda stream, buffer: stream.submit(lambda batch: batch[0].ptr, (buffer,)),
        lambda stream, buffer: stream.submit(len, [(buffer,)]),
        lambda stream, buffer: stream.submit(len, {"x": buffer}),
        lambda stream, buffer: stream.submit(int, reads=[buffer]),
        lambda stream, buffer: stream.submit(int, writes=[buffer]),
    ],
)
def test_submit_keeps_the_memory_of_a_buffer_that_is_closed(device, stream, gate, submit):
    gate.stall(stream)
    with device.empty(100, "uint8") as buffer:
        submit(stream, buffer)
    assert device.memory().device_bytes == 100
    gate.open()
    stream.synchronize()
    assert device.memory().device_bytes == 0


def test_a_finalizer_in_a_cycle_can_still_use_what_it_owns(device):
    seen = []

    class Owner:
        def __init__(self):
            self.cycle, self.stream = self, device.stream()
            self.buffer = self.stream.upload([7])
            self.stream.synchronize()

        def __del__(self):
            seen.append(device.memory().device_bytes)
            seen.append(self.stream.download(self.buffer).item())

    Owner()
    gc.collect()
    assert seen == [8, 7]


def test_an_object_that_captured_its_own_method_is_collected(device, stream):
    class Owner:
        def __init__(self):
            self.buffer = device.empty(100, "uint8")
            with stream.capture() as self.graph:
                stream.submit(self.work)
                self.event = stream.record()

        def work(self):
            pass

    Owner()
    gc.collect()
    assert device.memory().device_bytes == 0


def test_a_stream_that_is_never_synchronized_lets_go(device, stream):
    finished = device.event()
    for _ in range(20 * BATCH):
        stream.fill(device.empty(1, "uint8"), 0)
        stream.record(finished).synchronize()
    # Asking the device would make the stream reclaim.
    assert allocator_of(device).statistics().device_bytes <= 2 * BATCH + 1


def test_finished_work_is_let_go_while_later_work_is_pending(device, stream, gate):
    with type(gate)(device) as later:
        gate.stall(stream)
        stream.fill(device.empty(1000, "uint8"), 0)
        first_done = stream.record()
        assert device.memory().device_bytes == 1000
        later.stall(stream)
        stream.fill(device.empty(7, "uint8"), 0)
        assert device.memory().device_bytes == 1007
        gate.open()
        first_done.synchronize()
        for _ in range(100_000):  # the stream's own marker is just behind the event
            if device.memory().device_bytes != 1007:
                break
        assert device.memory().device_bytes == 7


def test_closed_objects_say_so(device, stream):
    buffer, event, closed_stream, live = (
        device.empty(1, "float32"),
        device.event(),
        device.stream(),
        device.empty(1, "float32"),
    )
    with stream.capture() as graph:
        stream.fill(live, 0)
    for each in (buffer, event, closed_stream, graph) * 2:
        each.close()
    uses = {
        "Buffer": [
            lambda: buffer.ptr,
            lambda: buffer[:],
            lambda: buffer.__dlpack__(),
            lambda: stream.fill(buffer, 0),
            lambda: stream.copy(live, buffer),
            lambda: stream.download(buffer),
            lambda: axpy(stream, live, buffer),
        ],
        "Event": [event.done, event.synchronize, lambda: stream.record(event), lambda: stream.wait(event)],
        "Stream": [
            closed_stream.synchronize,
            closed_stream.record,
            lambda: closed_stream.fill(live, 0),
            lambda: closed_stream.upload([1]),
            lambda: stream.wait(closed_stream),
            lambda: cb.Blas(closed_stream),
        ],
        "Graph": [lambda: stream.replay(graph)],
    }
    for name, calls in uses.items():
        for call in calls:
            with pytest.raises(cb.Closed, match=f"{name}.* is closed"):
                call()


def test_a_program_that_closes_nothing_exits_cleanly(device):
    code = """
        import sys
        import numpy as np
        import cudabind as cb
        from cudabind import train
        device = cb.Device(sys.argv[1])
        stream = device.stream()
        blas, comms = cb.Blas(stream), cb.Comm.init_all([device])
        batches = train.Prefetcher(train.ArraySource(np.ones((99, 4), "float32"), 4), stream)
        (x,), y = next(batches), device.empty((4, 4), "float32")
        capsule = y.__dlpack__()
        a, b = (device.zeros((1000, 1000), "float32") for _ in range(2))
        blas.gemm(a, a, b)
        first = stream.record()
        for _ in range(100):
            blas.gemm(a, a, b)
        first.synchronize()
        print("end")
    """
    assert run_python(code, device) == "end"


@pytest.mark.parametrize(
    "make",
    [cb.Device.stream, cb.Device.event, lambda it: it.empty(1, "u1"), lambda it: it.pinned(1, "u1").numpy()],
)
def test_the_leak_check_sees_a_leak(device, ledger, make):
    before = ledger.census()
    kept = make(device)
    assert ledger.leaks_since(before, patience=0)
    del kept
    assert not ledger.leaks_since(before)


FINALIZED_MIDWAY = """
import gc
import cudabind as cb

device = cb.Device("host")
stream, buffer = device.stream(), device.zeros(4, "int32")
fill, sequence = cb.PreparedSequence(stream.fill, buffer, 1), cb.PreparedSequence()

class Garbage:
    "Each leaves the next, and uses up the spare lists, so that any allocation runs the collector."

    def __init__(self, left):
        self.left, self.cycle = left, self

    def __del__(self):
        if self.left:
            Garbage(self.left - 1)
            kept.extend([] for _ in range(100))
        else:
            {inner}

for allocations in range(12):
    for _ in range(100):
        stream.fill(buffer, 1)
        sequence.extend(fill)
    stream.record().synchronize()
    kept = []
    gc.collect()
    Garbage(allocations)
    kept.extend([] for _ in range(100))
    gc.set_threshold(1, 10**6, 10**6)
    {outer}
    gc.set_threshold(700, 10, 10)
    for _ in range(allocations + 1):
        gc.collect(1)
print(stream.download(buffer).tolist())
"""


@pytest.mark.only("host")
@pytest.mark.parametrize(
    ("outer", "inner"),
    [("stream.synchronize()", "stream.synchronize()"), ("sequence.enqueue()", "sequence.clear()")],
)
def test_a_finalizer_may_change_a_list_that_the_engine_is_copying(outer, inner):
    program = FINALIZED_MIDWAY.format(outer=outer, inner=inner)
    assert run_python(program, PYTHONMALLOC="debug").strip() == "[1, 1, 1, 1]"
