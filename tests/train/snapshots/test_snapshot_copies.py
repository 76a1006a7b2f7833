"""How a snapshot's state leaves the device, and comes back."""

import zlib
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from cudabind import train
from cudabind.core.copy import strided
from cudabind.train.snapshots import file
from cudabind.train.snapshots.digest import Digest
from support.rules import Regression, samples, uploaded
from support.running import PATIENCE


@given(st.dictionaries(st.text(max_size=3), st.binary(max_size=300)), st.integers(1, 64), st.randoms())
def test_the_checksum_of_pieces_is_that_of_the_whole(tensors, step, random):
    digest, crc = (
        Digest({name: ((len(it),), np.dtype("u1")) for name, it in tensors.items()}),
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
