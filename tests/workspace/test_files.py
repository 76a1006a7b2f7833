import gc
import os

import numpy as np
import pytest

import cudabind as cb


def test_a_file_holds_what_was_put_in_its_buffers(device, stream, tmp_path):
    path = tmp_path / "données 1.bin"
    with cb.Workspace(device, 4096, memory="file", path=path) as workspace:
        workspace.zeros(3, "int8")
        stream.copy(workspace.empty(10, "int32"), stream.upload(np.arange(10, dtype="int32")))
    workspace.close()
    assert path.read_bytes() == bytes(256) + np.arange(10, dtype="int32").tobytes() + bytes(4096 - 296)


def test_an_existing_file_is_never_changed(device, stream, tmp_path):
    path = tmp_path / "stored"
    path.write_bytes(contents := bytes(range(250)) * 4)
    path.chmod(0o444)
    with pytest.raises(FileExistsError):
        cb.Workspace(device, 9999, memory="file", path=path)
    with pytest.raises(ValueError, match="has 1,000 bytes, but the workspace needs 1,001"):
        cb.Workspace(device, 1001, memory="file", path=path, existing=True)
    with cb.Workspace(device, 1000, memory="file", path=path, existing=True, overflow="fail") as workspace:
        buffer = workspace.empty(1000, "uint8")
        assert stream.download(stream.upload(buffer)).tobytes() == contents
        buffer.numpy()[:] = 0
    workspace.close()
    assert path.read_bytes() == contents


@pytest.mark.parametrize("nbytes", [0, 256])
@pytest.mark.parametrize("closed", [True, False])
def test_a_file_that_lacks_buffers_of_the_last_cycle_is_warned_of(device, tmp_path, nbytes, closed):
    with cb.Workspace(device, nbytes, memory="file", path=tmp_path / "short") as workspace:
        workspace.zeros(512, "uint8")
    end, workspace = [workspace], None
    with pytest.warns(RuntimeWarning, match="short lacks 512 bytes"):
        end[0].close() if closed else (end.clear(), gc.collect())


def test_a_buffer_past_the_end_of_an_existing_file_is_warned_of(device, tmp_path):
    (path := tmp_path / "stored").write_bytes(bytes(300))
    with cb.Workspace(device, memory="file", path=path, existing=True) as workspace:
        workspace.empty(200, "uint8")
        with pytest.warns(RuntimeWarning, match="no room for a buffer of 100 bytes at offset 256"):
            workspace.empty(100, "uint8")


@pytest.mark.filterwarnings("error")
def test_a_file_grows_to_the_learned_size(device, tmp_path):
    workspace = cb.Workspace(device, memory="file", path=tmp_path / "grown", overallocate=0)
    for value in (1, 2):
        with workspace:
            np.from_dlpack(workspace.empty(512, "uint8"))[:] = value
    workspace.close()
    assert (tmp_path / "grown").read_bytes() == bytes([2] * 512)


def test_a_file_that_regrows_waits_for_work_on_its_old_mapping(device, stream, gate, tmp_path):
    workspace = cb.Workspace(device, 256, memory="file", path=tmp_path / "f", overflow="regrow", timeout=0)
    gate.stall(stream)
    with workspace:
        workspace.empty(4, "int8").used_on(stream)
        workspace.empty(8192, "int8")
    with pytest.raises(cb.Timeout):
        workspace.__enter__()
    with pytest.warns(RuntimeWarning, match="lacks 8,192 bytes"):
        workspace.close()


def test_max_bytes_bounds_an_existing_file(device, tmp_path):
    (path := tmp_path / "stored").write_bytes(bytes(range(200)))
    with cb.Workspace(device, memory="file", path=path, existing=True, max_bytes=np.int64(100)) as workspace:
        assert workspace.stats().nbytes == 100
        assert workspace.empty(3, "uint8").numpy().tolist() == [0, 1, 2]


def test_mapped_memory_can_be_detached_but_a_device_cannot_address_it(device, stream):
    with cb.Workspace(device, 256, memory="file") as workspace:
        buffer = workspace.zeros(4, "float32")
        detached, array = workspace.detach(buffer), buffer.numpy()
        with pytest.raises(ValueError, match="cannot address"):
            stream.fill(buffer, 1)
    workspace.close()
    assert detached.numpy().tolist() == array.tolist() == [0] * 4


def test_a_stream_can_be_declared_for_mapped_memory(device, stream, gate):
    gate.stall(stream)
    for _ in range(2):
        with cb.Workspace(device, 256, memory="file") as workspace:
            workspace.empty(4, "int8").used_on(stream)
    assert workspace.stats().cycles == 1


def test_a_full_disk_is_an_error_that_leaves_no_file(device, tmp_path, monkeypatch):
    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match="No space"):
        cb.Workspace(device, 4096, memory="file", path=tmp_path / "file")
    assert not list(tmp_path.iterdir())
