import numpy as np
import pytest

import cudabind as cb
from support.gate import Gate
from support.internals import backend_of
from support.kernels import AXPY, axpy
from support.running import GLANCE, PATIENCE, all_succeed


@pytest.fixture
def ones(stream):
    AXPY.load(stream.device)
    with stream.upload(np.ones(100, "float32")) as buffer:
        stream.synchronize()
        yield buffer


@pytest.fixture
def total(device):
    with device.zeros(100, "float32") as buffer:
        yield buffer


def test_capture_runs_nothing_and_each_replay_runs_all(device, stream, other, ones, total):
    seen = device.pinned(100, "float32")
    with stream.capture() as graph:
        assert stream.capturing
        axpy(stream, total, ones, 2)
        stream.copy(seen, total)
    assert not stream.download(total).any()
    stream.replay(graph)
    stream.fill(ones, 10)
    other.wait(stream)
    other.replay(graph)
    other.synchronize()
    assert (seen.numpy() == 22).all()


def test_a_graph_keeps_what_it_captured(device, stream, ones, total):
    with stream.capture() as graph:
        scratch = device.zeros(100, "float32", stream)
        axpy(stream, scratch, ones, 3)
        axpy(stream, total, scratch)
    del scratch
    ones.close()
    assert device.memory().device_bytes == 1200
    stream.replay(graph)
    stream.replay(graph)
    assert (stream.download(total) == 6).all()
    graph.close()
    assert device.memory().device_bytes == 400


def test_a_capture_forks_and_joins(stream, other, ones, total):
    with stream.capture() as graph:
        stream.fill(total, 1)
        other.wait(stream)
        axpy(other, total, ones, 4)
        stream.wait(other)
    assert not other.capturing
    stream.replay(graph)
    assert (stream.download(total) == 5).all()


def test_unjoined_work_is_refused_and_both_streams_recover(stream, other, total):
    def fork():
        with stream.capture():
            other.wait(stream)
            other.fill(total, 1)

    with pytest.raises(cb.CaptureError, match="(?i)unjoined"):
        fork()
    assert not other.download(total).any()
    assert not stream.download(total).any()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda stream, buffer, earlier: stream.synchronize(),
        lambda stream, buffer, earlier: stream.download(buffer),
        lambda stream, buffer, earlier: stream.upload([1]),
        lambda stream, buffer, earlier: stream.record().synchronize(),
        lambda stream, buffer, earlier: stream.wait(earlier),
        lambda stream, buffer, earlier: stream.capture().__enter__(),
    ],
)
def test_what_cannot_be_captured_is_refused_and_the_stream_recovers(stream, total, misuse):
    def capture():
        earlier = stream.record()
        with stream.capture():
            stream.fill(total, 1)
            misuse(stream, total, earlier)

    with pytest.raises(cb.CaptureError, match="captur"):
        capture()
    assert not stream.download(total).any()


def test_other_threads_go_on_during_a_capture(device, stream, ones, total):
    def work(_):
        with device.stream() as own:
            result = own.download(own.upload(np.arange(5000))).sum()
        device.synchronize()
        device.memory()
        return result

    with stream.capture() as graph:
        axpy(stream, total, ones)
        assert all_succeed(work, [0]) == [sum(range(5000))]
        axpy(stream, total, ones)
    stream.replay(graph)
    assert (stream.download(total) == 2).all()


def test_a_kernel_may_be_loaded_during_a_capture(device, stream):
    kernel = cb.Kernel("__global__ void late(int* x) { *x = 8; }", twin=lambda x: x.fill(8))
    out = device.zeros(1, "int32")
    with stream.capture() as graph:
        stream.launch(kernel, 1, 1, out)
    stream.replay(graph)
    assert stream.download(out) == 8


def test_an_empty_graph_replays(stream):
    with stream.capture() as graph:
        pass
    stream.replay(graph)
    stream.synchronize()
    assert stream.done()


class Recorder:
    """Captures by itself, as another framework does."""

    def __init__(self, stream, unsound=False):
        self.backend, self.handle, self.unsound, self.calls = backend_of(stream), stream.handle, unsound, []

    def begin(self):
        self.backend.begin_capture(self.handle)

    def end(self):
        self.calls.append("end")
        graph = self.backend.end_capture(self.handle)
        if self.unsound and len(self.calls) == 1:
            self.backend.destroy_graph(graph)
            raise RuntimeError("unsound")
        self.graph, self.body = graph, self.backend.take_graph(graph)

    def replay(self, stream):
        if (table := self.backend.table) is None:
            return self.backend.replay(stream, self.body)
        assert not table.replay(self.backend.context, stream, int(self.body))

    def close(self):
        self.calls.append("close")
        self.backend.destroy_graph(self.graph)


def test_another_frameworks_graph_keeps_its_operands_and_is_closed_once(device, stream, ones, total):
    with stream.capture(by=(recorder := Recorder(stream))) as graph:
        axpy(stream, total, ones)
    ones.close()
    device.trim()
    stream.replay(graph)
    stream.replay(graph)
    graph.close()
    assert recorder.calls == ["end", "close"]
    assert (stream.download(total) == 2).all()


@pytest.mark.parametrize("unsound", [False, True])
def test_a_failed_capture_lets_the_other_framework_clean_up(device, stream, total, unsound):
    recorder = Recorder(stream, unsound)
    with pytest.raises(RuntimeError if unsound else cb.CaptureError), stream.capture(by=recorder):
        unsound or stream.download(total)
    device.trim()
    assert recorder.calls == ["end"] * (1 + unsound) + ["close"]
    assert not stream.capturing


def test_a_stream_outside_a_graph_waits_for_its_mark_and_no_further(device, stream, other, ones, total):
    with Gate(device) as before, Gate(device) as after:
        with stream.capture() as graph:
            axpy(stream, total, ones, 2)
            middle = stream.mark()
            after.stall(stream)
        assert middle.done()
        before.stall(stream)
        stream.replay(graph)
        other.wait(middle)
        with pytest.raises(cb.Timeout):
            other.synchronize(GLANCE)
        before.open()
        assert (other.download(total, PATIENCE) == 2).all()
        assert not stream.done()
    stream.synchronize()


def test_each_replay_records_a_mark_anew(device, stream, other, gate, ones, total):
    with stream.capture() as graph:
        axpy(stream, total, ones, 2)
        middle = stream.mark()
    stream.replay(graph)
    middle.synchronize()
    gate.stall(stream)
    stream.replay(graph)
    other.wait(middle)
    assert not middle.done()
    gate.open()
    assert (other.download(total) == 4).all()


def test_a_graph_counts_its_nodes_by_type(device, stream):
    x, y = device.zeros(4, "float32"), device.zeros(4, "float32")
    axpy(stream, y, x)
    with stream.capture() as empty:
        pass
    with stream.capture() as graph:
        axpy(stream, y, x)
        stream.copy(x, y)
        axpy(stream, y, x)
        stream.fill(y, 0)
    assert empty.nodes == {}
    is_real = device.kind == "cuda" and AXPY._functions[device].handle  # the stand-in driver runs twins
    assert graph.nodes == ({"kernel": 2, "memcpy": 1, "memset": 1} if is_real else {"kernel": 4})


@pytest.mark.only("cuda")
def test_another_frameworks_graph_is_launched_directly_once_it_says_so(stream, ones, total):
    with stream.capture(by=(recorder := Recorder(stream))) as graph:
        axpy(stream, total, ones)
    recorder.executable = recorder.body
    again = cb.PreparedSequence(stream.replay, graph)
    recorder.replay = None
    stream.replay(graph)
    again.enqueue()
    assert (stream.download(total) == 3).all()
