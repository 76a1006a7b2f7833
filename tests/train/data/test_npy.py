import os
import resource
import signal
import subprocess

import numpy as np
import pytest

from cudabind import train
from support.feeding import as_indexed, assert_same_batches, downloaded
from support.running import PATIENCE, start_python

ORDER = {"shuffle": True, "seed": 2, "epochs": 2, "rank": 1, "size": 2}
IMAGES = np.random.default_rng(0).integers(0, 999, (23, 5, 4), "int16")
SAVED = {
    "plain": IMAGES,
    "fortran": np.asfortranarray(IMAGES),
    "fortran, big-endian": np.asfortranarray(IMAGES.astype(">f8")),
    "fortran, long rows of text": np.asfortranarray(np.arange(3 * 60_000).astype("S7").reshape(3, -1)),
    "big-endian": IMAGES.astype(">i2"),
    "big-endian, complex": (IMAGES + 1j).astype(">c8"),
    "big-endian text": IMAGES.astype(">U3"),
    "records": np.array([(row, row / 2) for row in range(23)], [("número", ">i4"), ("b", "f8")]),
    "fewer than a batch": IMAGES[:3],
    "empty": IMAGES[:0],
}


@pytest.fixture
def save(tmp_path):
    def save(name, array):
        np.save(path := tmp_path / name, array)
        return path

    return save


@pytest.mark.parametrize("kind", SAVED)
def test_files_as_users_save_them_are_read(stream, save, kind):
    arrays = SAVED[kind], np.arange(len(SAVED[kind]))
    paths = [save("my données.npy", arrays[0]), str(save("labels.npy", arrays[1]))]
    paths[0].chmod(0o444)
    with train.NpySource(tuple(paths), 4, **ORDER) as source, train.Prefetcher(source, stream) as batches:
        assert_same_batches(downloaded(stream, batches), as_indexed(arrays, 4, **ORDER))


@pytest.mark.parametrize("last", ["plain", "fortran", "big-endian"])
def test_a_field_may_run_through_several_files(save, last):
    shards = [save("0.npy", IMAGES[:9]), save("1.npy", IMAGES[:0]), save("2.npy", SAVED[last][9:])]
    source = train.NpySource((shards, save("labels.npy", np.arange(23))), 4, **ORDER)
    assert_same_batches(source, as_indexed((IMAGES, np.arange(23)), 4, **ORDER))


def test_a_file_far_larger_than_memory_is_not_loaded(stream, tmp_path):
    rows = 2 * os.sysconf("SC_PHYS_PAGES")
    sparse = np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", "uint8", (rows, 4096))
    (chosen,) = next(iter(train.ArraySource(np.arange(rows), 8, shuffle=True)))
    sparse[chosen] = np.arange(1, 9)[:, None]
    with train.Prefetcher(train.NpySource(tmp_path / "huge.npy", 8, shuffle=True), stream) as batches:
        assert (np.arange(1, 9) == stream.download(*next(batches)).T).all()
    (tmp_path / "huge.npy").unlink()


def test_closing_unmaps_the_file(save):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    with train.NpySource(path := save("images.npy", IMAGES), 4) as source:
        assert is_mapped()
    assert not is_mapped()
    assert source.batches_per_epoch == 6


def test_a_missing_file_is_named_with_those_present(save, tmp_path):
    save("train.npy", IMAGES)
    for missing in ("trian.npy", "deeper/train.npy"):
        with pytest.raises(FileNotFoundError, match=f"has train.npy.*{missing}"):
            train.NpySource(tmp_path / missing, 4)


@pytest.mark.parametrize("length", [0, 4, 60, 128, 1000])
def test_a_truncated_file_is_named(save, length):
    os.truncate(path := save("images.npy", IMAGES), length)
    with pytest.raises(ValueError, match=f"images.npy is truncated: it ends after {length} bytes"):
        train.NpySource(path, 4)


def test_a_file_that_shrinks_in_use_raises_and_does_not_kill_the_process(save):
    batches = iter(train.NpySource(path := save("images.npy", np.ones((8, 9000))), 4))
    next(batches)
    np.save(path, np.ones(1))
    with pytest.raises(OSError, match="images.npy was truncated while in use"):
        next(batches)


@pytest.mark.parametrize("again", [IMAGES + 1, IMAGES / 2], ids=["the same size", "larger"])
def test_a_file_that_is_saved_again_is_named(save, again):
    batches = iter(train.NpySource(path := save("images.npy", IMAGES), 4))
    next(batches)
    np.save(path.rename(path.with_name("moved.npy")), again)
    with pytest.raises(OSError, match="images.npy was written to while in use"):
        next(batches)


def test_a_file_that_is_replaced_or_deleted_gives_its_old_rows(save):
    source = train.NpySource(path := save("images.npy", IMAGES), 4, **ORDER)
    path.chmod(0o444)
    save("new.npy", IMAGES / 2).replace(path)
    assert_same_batches(source, as_indexed([IMAGES], 4, **ORDER))
    path.unlink()
    assert_same_batches(source, as_indexed([IMAGES], 4, **ORDER))


SHRINKING = """
import faulthandler, os, sys
import numpy as np
from cudabind import train
from cudabind.core.copy import row_gather as gather

def shrink_first(*_):  # which is called just ahead of the copy
    os.truncate(path, 128)
    return threads

faulthandler.enable()
gather.threads_for, path, rows = shrink_first, sys.argv[1], np.ones((64, 9000))
for threads, array in [(1, rows), (4, rows), (1, np.asfortranarray(rows)), (4, rows.astype(">f8"))]:
    np.save(path, array)
    mapped = np.load(path, "r")
    try:
        next(iter(train.NpySource(path, 64)))
    except OSError as error:
        print(error, flush=True)
mapped.sum()
"""


def test_a_file_that_shrinks_during_a_read_raises_and_other_faults_stay_fatal(tmp_path):
    with start_python("-c", SHRINKING, str(tmp_path / "images.npy")) as process:
        out, err = process.communicate(timeout=PATIENCE)
    assert out.count("images.npy was truncated while in use") == 4
    assert (process.returncode, "Fatal Python error: Bus error" in err) == (-signal.SIGBUS, True)


def test_a_write_through_an_open_mapping_is_named(tmp_path):
    if subprocess.check_output(["stat", "-f", "-c%T", tmp_path]).strip() in (b"tmpfs", b"ramfs"):
        pytest.skip("pages in memory are never written back")
    writer = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "int64", (4,))
    writer[:] = 1
    batches = iter(train.NpySource(tmp_path / "x.npy", 4))
    assert next(batches)[0].tolist() == [1] * 4
    writer[:2] = 2
    with pytest.raises(OSError, match="x.npy was written to"):
        next(batches)


def test_a_file_that_is_replaced_while_it_is_opened_is_named(save, monkeypatch):
    path, other, usual = save("x.npy", np.arange(4.0)), save("y.npy", np.arange(4)), np.lib.format.open_memmap
    monkeypatch.setattr(np.lib.format, "open_memmap", lambda *args: os.replace(other, path) or usual(*args))
    with pytest.raises(OSError, match="x.npy was written to"):
        train.NpySource(path, 4)


def test_one_change_among_many_files_is_named(save):
    batches = iter(train.NpySource([save(f"{number}.npy", np.arange(2)) for number in range(20)], 40))
    next(batches), next(batches)
    save("7.npy", np.arange(2))
    with pytest.raises(OSError, match="/7.npy was written to"):
        next(batches)


def test_each_fields_own_files_are_watched(save):
    xs = [save(f"x{number}.npy", np.arange(rows)) for number, rows in enumerate([4, 0, 4])]
    ys = [save(f"y{number}.npy", np.arange(rows)) for number, rows in enumerate([6, 2])]
    source, out = train.NpySource((xs, ys), 2), [np.empty(2, int), np.empty(2, int)]
    save("y1.npy", np.arange(2))
    assert [source.read(index, out) for index in range(3)] == [2] * 3
    with pytest.raises(OSError, match="y1.npy was written to"):
        source.read(3, out)


def test_a_broken_link_is_named_as_one(tmp_path):
    (tmp_path / "x.npy").symlink_to("gone.npy")
    with pytest.raises(FileNotFoundError, match="Broken link to gone.npy.*x.npy"):
        train.NpySource(tmp_path / "x.npy", 4)


def test_a_tilde_is_the_home_folder(save, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(save("images.npy", IMAGES).parent))
    assert_same_batches(train.NpySource("~/images.npy", 4, **ORDER), as_indexed([IMAGES], 4, **ORDER))


def test_other_bad_files_are_named(save, tmp_path):
    images = save("images.npy", IMAGES)
    np.savez(tmp_path / "both.npz", IMAGES)
    (tmp_path / "rows.csv").write_text("1,2,3\n4,5,6\n")
    for fields, error, cause in [
        (save("ragged.npy", np.array([{}, []], object)), TypeError, "ragged.npy holds Python objects"),
        (save("one.npy", 1), ValueError, "one.npy is 0-d"),
        (tmp_path / "both.npz", ValueError, "both.npz is an .npz archive"),
        (tmp_path / "rows.csv", ValueError, "rows.csv is not an .npy file"),
        ([images, save("z.npy", np.ones(23))], ValueError, "list of files is one field.*give a tuple"),
        ((images, save("y.npy", np.ones(22))), ValueError, "images.npy has 23 rows, .*y.npy has 22 rows"),
        (([images, save("wide.npy", IMAGES[:, 1:])],), ValueError, "shape changes: a row of .*wide.npy"),
        (([images, save("real.npy", IMAGES / 2)],), TypeError, "dtype changes: .*real.npy is float64"),
        ([], ValueError, "list of files is empty"),
        ((), ValueError, "at least one file"),
    ]:
        with pytest.raises(error, match=cause):
            train.NpySource(fields, 4)


def test_a_list_of_files_is_one_field(save):
    [(rows,)] = train.NpySource([save("0.npy", [1, 2]), save("1.npy", [3, 4])], 4, epochs=1)
    assert rows.tolist() == [1, 2, 3, 4]


def test_too_many_files_names_the_limit(save):
    path, usual = save("images.npy", IMAGES), resource.getrlimit(resource.RLIMIT_NOFILE)
    most = len(os.listdir("/proc/self/fd")) + 20
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, usual[1]))
    try:
        with pytest.raises(OSError, match="ulimit -n"):
            train.NpySource([path] * most, 4)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
