"""How a snapshot's state leaves the device, and comes back."""

import threading
import zlib
from contextlib import contextmanager
from types import MappingProxyType

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import cudabind as cb
from cudabind import train
from cudabind.core.copy import strided
from cudabind.files import saving
from cudabind.train.distributed import peers
from cudabind.train.snapshots import file
from support.rules import Regression, samples, uploaded
from support.running import PATIENCE
from support.sharing import EXCHANGES, Layered


@given(st.dictionaries(st.text(max_size=3), st.binary(max_size=300)), st.integers(1, 64), st.randoms())
def test_the_checksum_of_pieces_is_that_of_the_whole(tensors, step, random):
    digest, crc = (
        file.Digest({name: ((len(it),), np.dtype("u1")) for name, it in tensors.items()}),
        zlib.crc32(b"head"),
    )
    pieces = [
        (name, at, np.frombuffer(it[at : at + step], "u1"))
        for name, it in tensors.items()
        for at in range(0, len(it), step)
    ]
    for piece in random.sample(pieces, len(pieces)):
        digest.add(*piece)
    for name, it in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} uint8 [{len(it)}]".encode() + it, crc)
    assert digest.checksum("head") == f"{crc:08x}"


def solver_for(model, stream, **settings):
    return train.Solver(
        model, uploaded(stream, [samples(8)]) * 40, train.Adam(0.1), stream=stream, **settings
    )


def arrays_of(snapshot):
    return {name: it.tobytes() for name, it in (snapshot.weights | snapshot.optimizer).items()}


@contextmanager
def copies_stalled(gate, monkeypatch, but):
    """Those of a save, on any stream `but` this one."""

    def stalled(own, *args, usual=strided.copy_as_bytes):
        if own is not but:
            gate.stall(own)
        usual(own, *args)

    with monkeypatch.context() as patch:
        patch.setattr(strided, "copy_as_bytes", stalled)
        yield


class Marking(Regression):
    """Its mark is behind the latest pass that was enqueued or replayed."""

    def __init__(self, stream, counts):
        super().__init__(stream)
        if counts:
            self.loss_count = stream.upload(np.array([3]))

    def forward_backward(self, stream, batch):
        loss = super().forward_backward(stream, batch)
        self.mark = stream.mark()
        return loss


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize(("iter_size", "graphs"), [(1, True), (1, False), (2, True)])
def test_without_room_only_the_update_waits_for_the_copy(
    stream, tmp_path, gate, monkeypatch, iter_size, graphs, counts
):
    def built(*callbacks):
        return solver_for(
            Marking(stream, counts), stream, iter_size=iter_size, graphs=graphs, callbacks=callbacks
        )

    with built(usual := train.History()) as solver:
        expected = [solver.step(6) and arrays_of(solver.snapshot()) for _ in range(3)]

    monkeypatch.setattr(cb.Device, "has_room", lambda *args: False)
    with built(snapshots := train.Snapshots(tmp_path, 6), history := train.History()) as solver:
        for _ in range(2):  # the second time, the pass is a replay
            solver.step(6 - solver.iteration % 6 - 1)
            solver.synchronize()
            gate.shut()
            with copies_stalled(gate, monkeypatch, but=stream):
                solver.step(1)
            solver.step(1)
            solver.model.mark.synchronize(PATIENCE)
            assert not stream.done()
            gate.open()
            snapshots.wait()
        assert solver.replaying == graphs
        solver.step(5)
        snapshots.wait()
        assert [arrays_of(train.Snapshot.read(path)) for path in snapshots.paths] == expected
    assert history.steps == usual.steps


class Stateful(Layered):
    """Each pass writes its buffers, which differ between ranks."""

    replayable = False
    axes = MappingProxyType({"turned": (1, 0)})

    def __init__(self, stream, rank):
        super().__init__(stream)
        device, self.passes = stream.device, 10 * rank
        self.buffers = {
            "odd": device.zeros(3, "int8", stream),
            "turned": stream.upload(np.arange(6.0).reshape(2, 3)),
            "gaps": device.zeros(10, "float32", stream)[::2],
            "scalar": device.zeros((), "int64", stream),
            "empty": device.zeros(0, "float32", stream),
        }

    def forward_backward(self, stream, batch):
        self.passes += 1
        for name, buffer in self.buffers.items():
            stream.fill(buffer[0] if name == "turned" else buffer, self.passes)
        return super().forward_backward(stream, batch)


class Latest(train.Callback):
    def on_attach(self, solver):
        self.weights = solver.stream.device.zeros(
            solver.model.parameters.weights.size, "float64", solver.stream
        )

    def on_step_end(self, solver):
        solver.stream.copy(self.weights, solver.model.parameters.weights)

    def state_dict(self):
        return {"weights": self.weights, "some": self.weights[:6:2]}

    def load_state_dict(self, state):
        pass


@pytest.fixture
def on_device(monkeypatch):
    """The names of the tensors that the latest save was given as buffers."""

    def save(path, tensors, *args, usual=file.save_tensors, **options):
        names[:] = [name for name, it in tensors.items() if isinstance(it, cb.Buffer)]
        return usual(path, tensors, *args, **options)

    names = []
    monkeypatch.setattr(file, "save_tensors", save)
    return names


@pytest.mark.crews("in-process", "stand-in")
@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("exchange", ["sharded", "averaging"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_with_room_all_state_crosses_the_link_while_the_steps_go_on(
    threaded, tmp_path, monkeypatch, on_device, ranks, exchange, room
):
    def chunks(contents, usual=saving._Contents.chunks):
        assert stepped.wait(PATIENCE)
        return usual(contents)

    def work(worker):
        stream, model, latest = worker.stream, Stateful(worker.stream, worker.rank), Latest()
        batches = uploaded(stream, [samples(5 + worker.rank)]) * 9
        callbacks = [snapshots := train.Snapshots(tmp_path, 4), *[latest] * (not worker.rank)]
        settings = {"comm": worker.comm, "exchange": EXCHANGES[exchange], "callbacks": callbacks}
        with train.Solver(model, batches, train.AdamW(0.1), stream=stream, **settings) as solver:
            solver.step(4)
            own = {"weights": model.parameters.weights, "squares": solver._update.state["squares"]}
            own = {name: stream.download(it) for name, it in (own | model.buffers).items()}
            solver.step(3)
            solver.synchronize()
            stepped.set()
            snapshots.wait()
        return own, {name: model.parameters.span(name) for name in model.parameters.shapes}

    stepped = threading.Event()
    monkeypatch.setattr(saving._Contents, "chunks", chunks)
    monkeypatch.setattr(peers, "_MOST_BYTES_GATHERED", 3 * 1001)
    monkeypatch.setattr(cb.Device, "has_room", lambda *args: room)
    recorded, (spans, *_) = zip(
        *threaded(ranks, lambda devices: train.run_workers(devices, work)), strict=True
    )

    snapshot = train.Snapshot.read(tmp_path / "snapshot_00000004.safetensors")
    parts = [own["squares"] for own in recorded]
    squares = np.concatenate(parts) if exchange == "sharded" else parts[0]
    for name, span in spans.items():
        assert_array_equal(snapshot.weights[name], recorded[0]["weights"][span], strict=True)
        assert_array_equal(snapshot.optimizer[f"squares/{name}"], squares[span], strict=True)
        assert snapshot.optimizer[f"steps/{name}"] == pytest.approx(4 * (name != "idle"))
    for state, own in zip(snapshot.ranks, recorded, strict=True):
        for name in ("odd", "turned", "gaps", "scalar", "empty"):
            assert_array_equal(state.buffers[name], own[name].T, strict=True)
        for name, span in spans.items() if exchange == "averaging" else ():
            for slot in ("weights", "squares"):
                assert_array_equal(state.exchange[f"{slot}/{name}"], own[slot][span], strict=True)
    assert [state.buffers["scalar"] for state in snapshot.ranks] == [4, 14, 24][:ranks]
    assert_array_equal(snapshot.callback_state("Latest")["weights"], recorded[0]["weights"], strict=True)
    assert_array_equal(snapshot.callback_state("Latest")["some"], recorded[0]["weights"][:6:2], strict=True)

    on_host = safetensors.numpy.load_file(tmp_path / "snapshot_00000004.safetensors").keys() - on_device
    if room:
        assert on_host == {"ranks/0/states/callback Latest/tree"}
    else:
        assert not [name for name in on_device if name.startswith("ranks/")]


def test_a_callback_may_write_its_state_on_another_stream_at_once(stream, other, tmp_path, gate, monkeypatch):
    def synchronize(own, timeout=None, usual=cb.Stream.synchronize):
        if not own.done():  # so only a wait for the stalled copy lets that go
            gate.open()
        usual(own, timeout)

    with solver_for(Regression(stream), stream, callbacks=[latest := Latest()]) as solver:
        solver.step(2)
        expected = stream.download(latest.weights)
        with copies_stalled(gate, monkeypatch, but=None), monkeypatch.context() as patch:
            patch.setattr(cb.Stream, "synchronize", synchronize)
            written = solver._start_saving(tmp_path / "saved")
        other.fill(latest.weights, 7)
        other.synchronize(PATIENCE)
        gate.open()
        written.result(PATIENCE)
    assert_array_equal(train.Snapshot.read(tmp_path / "saved").callback_state("Latest")["weights"], expected)


def test_pinned_buffers_are_read_at_once(device, stream, tmp_path, on_device):
    model, latest = Regression(stream), Latest()
    model.buffers = {"pinned": (pinned := device.pinned(3, "int32"))}
    pinned.numpy()[:], latest.state_dict = [1, 2, 3], lambda: pinned
    with solver_for(model, stream, callbacks=[latest]) as solver:
        solver.save(tmp_path / "saved")
    snapshot = train.Snapshot.read(tmp_path / "saved")
    assert (
        snapshot.ranks[0].buffers["pinned"].tolist()
        == snapshot.callback_state("Latest").tolist()
        == [1, 2, 3]
    )
    assert not [name for name in on_device if name.startswith("ranks/")]


def test_frozen_weights_are_downloaded_again_only_if_they_have_changed(stream, tmp_path, monkeypatch):
    def download(own, buffer, timeout=None, usual=cb.Stream.download):
        sizes.append(buffer.size)
        return usual(own, buffer, timeout)

    model, sizes = Regression(stream), []
    model.frozen = {"table": stream.upload(np.arange(1234.0))}
    monkeypatch.setattr(cb.Stream, "download", download)
    with solver_for(model, stream) as solver:
        for number, (downloads, first) in enumerate([(1, 0), (1, 0), (2, 7), (2, 7)]):
            stream.fill(model.frozen["table"][0], first)
            solver.step(1)
            solver.save(path := tmp_path / f"{number}")
            assert safetensors.numpy.load_file(path)["weights/table"].tolist() == [first, *range(1, 1234)]
            assert sizes.count(1234) == downloads


def test_a_file_is_read_whole_though_it_is_replaced_or_the_device_fills(
    device, stream, tmp_path, monkeypatch
):
    def load(path, own, *args, usual=file.load_tensors, **options):
        if own is not None:
            (tmp_path / "newer").replace(tmp_path / "latest.json")
            raise cb.OutOfMemory
        return usual(path, own, *args, **options)

    with solver_for(Regression(stream), stream) as solver:
        for name in ("latest.json", "newer"):
            solver.step(2)
            solver.save(tmp_path / name)
        monkeypatch.setattr(file, "load_tensors", load)
        solver.restore(tmp_path / "latest.json")
        assert (solver.iteration, (tmp_path / "newer").exists()) == (2, False)
