"""`save_tensors`, read back by the safetensors package."""

import errno
import os
import signal
import threading
import zlib

import numpy as np
import pytest
import safetensors.numpy

import cudabind as cb
from cudabind.core.memory.allocator import Loan
from cudabind.files import saving
from support.internals import allocator_of
from support.layouts import PLACES, Placed, noise
from support.running import GLANCE, PATIENCE, run_python, start_python


def saved(path):
    return {
        name: (it.shape, it.dtype, it.tobytes()) for name, it in safetensors.numpy.load_file(path).items()
    }


@pytest.fixture(params=["on the device", "in pinned memory", "nowhere"])
def room(request, device, monkeypatch, limit):
    if request.param != "on the device":
        monkeypatch.setattr(cb.Device, "has_room", lambda *args: False)
    if request.param == "nowhere":
        device.trim()
        limit(4 << 20)
    return request.param


def test_arrays_of_any_kind_are_saved_as_they_were(stream, tmp_path, room, monkeypatch):
    monkeypatch.setattr(saving, "_CHUNK", 100_000)
    shapes = {"uint8": (7,), "float64": (), "int16": (0, 2), "float32": (30, 50), "complex64": (3, 2)}
    placed = {
        f"{place} {dtype} {turned}": Placed(
            stream, place, shape, dtype, range(len(shape))[:: -1 if turned else 1], seed=len(place)
        )
        for place in PLACES
        for dtype, shape in shapes.items()
        for turned in (False, True)
    } | {"large": Placed(stream, "device", (5 << 20,), "int32")}
    pieces = {name: {} for name in placed}
    future = cb.save_tensors(
        tmp_path / "file",
        {name: it.view for name, it in placed.items()},
        stream,
        {"größe": '"7"'},
        inspect=lambda name, offset, data: pieces[name].update({offset: data.tobytes()}),
        finish=lambda: {"crc": str(zlib.crc32(b"".join(it for _, it in sorted(pieces["large"].items()))))},
    )
    for it in placed.values():
        it.view.fill(0) if isinstance(it.view, np.ndarray) else stream.fill(it.view, 0)
    future.result(PATIENCE)
    assert saved(tmp_path / "file") == {
        name: (it.model.shape, it.model.dtype, it.model.tobytes()) for name, it in placed.items()
    }
    assert all(
        b"".join(it for _, it in sorted(pieces[name].items())) == placed[name].model.tobytes()
        for name in placed
    )
    with safetensors.safe_open(tmp_path / "file", "numpy") as file:
        assert file.metadata() == {"größe": '"7"', "crc": str(zlib.crc32(placed["large"].model.tobytes()))}
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.parametrize("has_room", [True, False])
def test_it_returns_at_once_and_takes_its_point_of_the_stream(
    device, stream, tmp_path, gate, monkeypatch, has_room
):
    monkeypatch.setattr(cb.Device, "has_room", lambda *args: has_room)
    first, second = (device.zeros(1000, "int32", stream) for _ in range(2))
    cb.save_tensors(tmp_path / "warm", {"a": first, "b": second}, stream).result(PATIENCE)
    gate.stall(stream)
    stream.fill(first, 1), stream.fill(second, 2)
    future = cb.save_tensors(path := tmp_path / "file", {"a": first, "b": second}, stream, unchanged=["b"])
    assert (future.copied is None) == has_room
    if future.copied:
        stream.wait(future.copied)
    stream.fill(first, 3), stream.fill(second, 3)
    first.close()
    assert not any([future.done(), future.cancel(), path.exists()])
    gate.open()
    future.result(PATIENCE)
    assert {name: set(it.tolist()) for name, it in safetensors.numpy.load_file(path).items()} == {
        "a": {1},
        "b": {2},
    }


def test_without_a_stream_it_writes_host_arrays_at_once(tmp_path):
    path = tmp_path / "file"
    assert cb.save_tensors(path, {"x": np.arange(3, dtype=">i4")[::-1]}, None).done()
    assert safetensors.numpy.load_file(path)["x"].tolist() == [2, 1, 0]
    cb.save_tensors(path, {}, None).result()
    assert saved(path) == {}


def test_a_failure_leaves_the_old_file_and_frees_the_copy(device, stream, tmp_path, gate, monkeypatch):
    (path := tmp_path / "file").write_bytes(b"old")
    tensors = {"x": stream.upload(noise((1000,), "float32"))}

    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    futures = [
        (cb.save_tensors(path, tensors, stream, finish=lambda: 1 / 0), ZeroDivisionError, "zero"),
        (cb.save_tensors(path, tensors, stream, finish=lambda: {"a": "b" * 2000}), ValueError, "its room"),
    ]
    [future.exception(PATIENCE) for future, *_ in futures]
    monkeypatch.setattr(os, "pwrite", full)
    futures.append((cb.save_tensors(path, tensors, stream), OSError, "No space left.*file'"))
    futures[-1][0].exception(PATIENCE)
    gate.stall(stream)
    futures.append((cb.save_tensors(path, tensors, stream, timeout=GLANCE), cb.Timeout, "busy"))
    futures[-1][0].exception(PATIENCE)
    gate.open()
    for future, error, cause in futures:
        with pytest.raises(error, match=cause):
            future.result(PATIENCE)
    device.synchronize()
    assert (os.listdir(tmp_path), path.read_bytes(), device.memory().device_bytes) == (["file"], b"old", 4000)


def test_bad_arguments_are_refused_at_once(device, stream, tmp_path):
    good, threads = device.zeros(1, "uint8", stream), threading.active_count()
    for path, tensors, metadata, error, cause in [
        ("file", {"x": device.empty(1, "complex128")}, None, TypeError, "'x' is complex128"),
        ("file", {3: good}, None, TypeError, "must be a string"),
        ("file", {"__metadata__": good}, None, TypeError, "other than __metadata__"),
        ("file", {"x": good}, {"step": 3}, TypeError, "strings to strings"),
        ("missing/file", {"x": good}, None, FileNotFoundError, "missing"),
        ("", {"x": good}, None, IsADirectoryError, tmp_path.name),
    ]:
        with pytest.raises(error, match=cause):
            cb.save_tensors(tmp_path / path, tensors, stream, metadata)
    with pytest.raises(cb.CaptureError), stream.capture():
        cb.save_tensors(tmp_path / "file", {"x": good}, stream)
    assert os.listdir(tmp_path) == []
    assert threading.active_count() <= threads


PROGRAM = """
import os, signal, sys
import numpy as np
import cudabind as cb
stream = cb.Device(sys.argv[1]).stream()
inspect = lambda *args: sys.argv[3] == "killed" and os.kill(os.getpid(), signal.SIGKILL)
cb.save_tensors(sys.argv[2], {"x": stream.upload(np.ones(10 << 20))}, stream, inspect=inspect)
"""


def test_a_program_that_ends_finishes_its_file_and_a_killed_one_leaves_the_old(device, tmp_path):
    run_python(PROGRAM, device, path := tmp_path / "file", "ends")
    assert (safetensors.numpy.load_file(path)["x"] == 1).all()
    path.write_bytes(b"old")
    with start_python("-c", PROGRAM, device, path, "killed") as process:
        assert process.wait(PATIENCE) == -signal.SIGKILL
    assert path.read_bytes() == b"old"


@pytest.mark.only("cuda")
def test_the_copy_goes_back_to_the_system_while_the_stream_is_busy(device, stream, tmp_path, gate):
    tensors = {"x": device.zeros(256 << 20, "uint8", stream)}
    device.trim()
    future = cb.save_tensors(tmp_path / "file", tensors, stream)
    gate.stall(stream)
    future.result(PATIENCE)
    memory = device.memory()
    assert memory.device_bytes == 256 << 20
    assert memory.cached_device_bytes < 128 << 20


def test_the_last_save_to_a_path_wins_and_keeps_its_permissions(stream, tmp_path):
    path, second_is_written = tmp_path / "file", threading.Event()
    path.touch(0o600)
    first = cb.save_tensors(
        path, {"x": stream.upload([1])}, stream, finish=lambda: {"": str(second_is_written.wait(PATIENCE))}
    )
    second = cb.save_tensors(path, {"x": stream.upload([2])}, stream)
    second.result(PATIENCE)
    second_is_written.set()
    first.result(PATIENCE)
    assert (safetensors.numpy.load_file(path)["x"], path.stat().st_mode & 0o777) == (2, 0o600)


def test_ctrl_c_as_the_writer_starts_leaves_it_its_file(stream, tmp_path, monkeypatch):
    def start(thread, usual=threading.Thread.start):
        usual(thread)
        if thread.name == "cudabind save":
            writers.append(thread)
            assert writing.wait(PATIENCE)
            raise KeyboardInterrupt

    writing, released, writers = threading.Event(), threading.Event(), []
    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        cb.save_tensors(
            tmp_path / "file",
            {"x": stream.upload([1])},
            stream,
            finish=lambda: (writing.set(), released.wait(PATIENCE))[0],
        )
    with open(tmp_path / "log", "wb"):
        released.set()
        writers[0].join(PATIENCE)
    assert ((tmp_path / "log").read_bytes(), list(saved(tmp_path / "file"))) == (b"", ["x"])


def test_a_failure_that_nobody_asks_for_is_a_warning(device, tmp_path):
    code = """
        import sys
        import cudabind as cb
        sys.stderr = sys.stdout
        stream = cb.Device(sys.argv[1]).stream()
        cb.save_tensors(sys.argv[2], {"x": stream.upload([1])}, stream, finish=lambda: sys.exit(3))
    """
    assert "save_tensors failed, and nobody asked" in run_python(code, device, tmp_path / "file")


def test_an_allocation_waits_for_the_memory_of_a_save(device, stream, tmp_path, limit, monkeypatch):
    def wait(loan, timeout, usual=Loan.wait):
        is_short.set()
        usual(loan, timeout)

    is_short = threading.Event()
    monkeypatch.setattr(cb.Device, "has_room", lambda *args: False)
    monkeypatch.setattr(Loan, "wait", wait)
    tensors = {"x": device.zeros(3 << 20, "uint8", stream)}
    device.trim()
    limit(4 << 20)
    future = cb.save_tensors(
        tmp_path / "file", tensors, stream, inspect=lambda *args: is_short.wait(PATIENCE)
    )
    assert device.pinned(2 << 20, "uint8").nbytes == 2 << 20
    future.result(PATIENCE)
    assert is_short.is_set()


def test_inspection_stays_within_the_pinned_cap(device, stream, tmp_path, limit):
    tensors, sizes = {"x": device.zeros(20 << 20, "uint8", stream)}, []
    device.trim()
    limit(2 << 20)
    cb.save_tensors(tmp_path / "file", tensors, stream, inspect=lambda *it: sizes.append(len(it[2]))).result(
        PATIENCE
    )
    cb.load_tensors(tmp_path / "file", stream, inspect=lambda *it: sizes.append(len(it[2])))
    assert sum(sizes) == 40 << 20


def test_a_save_leaves_other_streams_their_staging_slots(device, stream, other, tmp_path):
    def pinned_bytes():
        return allocator_of(device).statistics().pinned_bytes

    tensors = {"x": device.zeros(100, "uint8", stream)}
    device.trim()
    other.download(other.upload([1]))
    before = pinned_bytes()
    cb.save_tensors(tmp_path / "file", tensors, stream).result(PATIENCE)
    assert pinned_bytes() >= before > 0


def test_a_small_save_locks_little_memory(device, stream, tmp_path):
    tensors = {"x": device.zeros(100, "uint8", stream)}
    device.trim()
    before = device.memory().locked_bytes
    cb.save_tensors(tmp_path / "file", tensors, stream).result(PATIENCE)
    assert device.memory().locked_bytes - before <= 4096


def test_a_save_without_a_stream_waits_for_work_that_writes_its_arrays(device, stream, gate, tmp_path):
    pinned, path = device.pinned(4, "int32"), tmp_path / "file"
    (array := pinned.numpy())[:] = 0
    gate.stall(stream)
    stream.fill(pinned, 7)
    with pytest.raises(cb.Timeout):
        cb.save_tensors(path, {"a": array}, None, timeout=GLANCE).result()
    threading.Timer(GLANCE, gate.open).start()
    cb.save_tensors(path, {"a": array}, None).result()
    assert safetensors.numpy.load_file(path)["a"].tolist() == [7] * 4
