import fcntl
import os
import shutil
import sys

import h5py
import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.data.sources import hdf5
from support.feeding import as_indexed, assert_same_batches, downloaded

ORDER = {"shuffle": True, "seed": 2, "epochs": 2}
IMAGES = np.random.default_rng(0).integers(0, 999, (23, 5, 4), "int16")
LABELS = np.arange(23) / 2


def stored(**settings):
    def store(file, name, array):
        chunks = settings.get("chunks")
        fitted = {"chunks": chunks[: array.ndim]} if isinstance(chunks, tuple) else {}
        grows = {"maxshape": (None, *array.shape[1:])} if settings else {}
        file.create_dataset(name, data=array, **settings | fitted | grows)

    return store


def one_a_sample(file, name, array):
    group = file.create_group(name)
    for row in range(len(array)):
        group[f"{name}_{row}"] = array[row, ...]


def linked(file, name, array):
    other = f"{file.filename}.{name}"
    with h5py.File(other, "w", userblock_size=1024) as target:
        target["inner"] = array
    file[name] = h5py.ExternalLink(os.path.basename(other), "inner")


# With the reader that each must get, since a slower one would give the same rows.
STORAGE = {
    "contiguous": (stored(), "ndarray"),
    "linked": (linked, "ndarray"),
    "chunked": (stored(chunks=(4, 5, 4)), "Selected"),
    "gzip": (stored(chunks=(1, 5, 4), compression="gzip"), "Inflated"),
    "gzip, shuffled, in tiles": (stored(chunks=(4, 2, 3), compression="gzip", shuffle=True), "Inflated"),
    "gzip with checksums": (stored(chunks=True, compression="gzip", fletcher32=True), "Selected"),
    "lzf": (stored(chunks=True, compression="lzf"), "Selected"),
    "one dataset a sample": (one_a_sample, "Samples"),
}


@pytest.fixture(autouse=True)
def _nothing_is_small(monkeypatch):
    monkeypatch.setattr(hdf5, "_MOST_BYTES_DECODED", 0)


@pytest.fixture
def save(tmp_path):
    def save(storage="contiguous", name="my données.h5", **arrays):
        with h5py.File(path := tmp_path / name, "w", userblock_size=512) as file:
            for key, array in (arrays or {"x": IMAGES, "y": LABELS}).items():
                STORAGE[storage][0](file, key, array)
        return path

    return save


def reader_of(source):
    return type(source._contents._columns[0].parts[0].rows).__name__


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("storage", STORAGE)
def test_every_kind_of_storage_gives_an_array_sources_batches(stream, save, storage, byte_order):
    path = save(storage, x=IMAGES.astype(f"{byte_order}i2"), y=LABELS)
    path.chmod(0o444)
    with train.HDF5Source(path, ["x", "y"], 8, threads=3, **ORDER) as source:
        assert reader_of(source) == STORAGE[storage][1]
        with train.Prefetcher(source, stream) as batches:
            assert_same_batches(downloaded(stream, batches), as_indexed((IMAGES, LABELS), 8, **ORDER))


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_few_rows_or_none_are_shared_out(save, storage, rows):
    path, order = save(storage, x=IMAGES[:rows]), {"epochs": 1, "rank": 1, "size": 2}
    assert_same_batches(train.HDF5Source(str(path), "x", 8, **order), as_indexed([IMAGES[:rows]], 8, **order))


@pytest.mark.parametrize("kinds", [["contiguous"] * 4, ["one dataset a sample", "gzip", "linked", "chunked"]])
def test_batches_span_files(save, kinds):
    spans = np.s_[:0, :9, 9:10, 10:]
    paths = [
        save(kind, f"{at}.h5", x=IMAGES[spans[at]], y=LABELS[spans[at]]) for at, kind in enumerate(kinds)
    ]
    assert_same_batches(
        train.HDF5Source(paths, ("x", "y"), 8, **ORDER), as_indexed((IMAGES, LABELS), 8, **ORDER)
    )


def test_a_batch_may_be_larger_than_one_selection(save):
    rows, order = np.arange(700), {"shuffle": True, "epochs": 1}
    assert_same_batches(
        train.HDF5Source(save("lzf", x=rows), "x", 600, **order), as_indexed([rows], 600, **order)
    )


def test_small_compressed_datasets_are_decoded_once_within_a_bound(save, monkeypatch):
    monkeypatch.setattr(hdf5, "_MOST_BYTES_DECODED", 4 * IMAGES.nbytes)
    source = train.HDF5Source([save("gzip", x=IMAGES)] * 5, "x", 8, **ORDER)
    assert [type(part.rows).__name__ for part in source._contents._columns[0].parts][3:] == [
        "ndarray",
        "Inflated",
    ]
    assert_same_batches(source, as_indexed([np.concatenate([IMAGES] * 5)], 8, **ORDER))


def test_what_hdf5_must_fill_in_or_convert_is_read_as_h5py_reads_it(tmp_path):
    narrow = h5py.h5t.STD_I16LE.copy()
    narrow.set_precision(12)
    narrow.set_offset(2)
    with h5py.File(path := tmp_path / "odd.h5", "w", userblock_size=512) as file:
        file.create_dataset("unwritten", (6, 2), "int8", fillvalue=7)
        file.create_dataset("holes", (6, 2), "int8", chunks=(2, 2), compression="gzip", fillvalue=7)[:2] = 1
        raw = file.create_dataset("skipped", data=np.ones((6, 2), "int8"), chunks=(2, 2), compression="gzip")
        raw.id.write_direct_chunk((2, 0), bytes([2, 3, 4, 5]), filter_mask=1)
        file.create_dataset("narrow", (6,), h5py.Datatype(narrow))[:] = np.arange(-3, 3)
        file.create_dataset("vectors", (6,), np.dtype(("f4", 3)))[:] = np.arange(18).reshape(6, 3)
        file["flags"] = np.arange(6) % 2 == 0
        file["deep/records"] = np.array([(row, b"ab") for row in range(6)], [("n", ">i4"), ("s", "S3")])
        layout = h5py.VirtualLayout((6,), bool)
        layout[:] = h5py.VirtualSource(file["flags"])
        file.create_virtual_dataset("virtual", layout)
    names = ["unwritten", "holes", "skipped", "narrow", "vectors", "flags", "deep/records", "virtual"]
    with h5py.File(path) as file:
        arrays = [file[name][()] for name in names]
    assert_same_batches(train.HDF5Source(path, names, 4, **ORDER), as_indexed(arrays, 4, **ORDER))


@pytest.mark.parametrize("storage", ["contiguous", "gzip", "one dataset a sample"])
def test_closing_lets_the_file_be_written_again(save, storage):
    with train.HDF5Source(save(storage), "x", 8) as source:
        next(iter(source))
    with h5py.File(save(storage)) as file:
        assert list(file) == ["x", "y"]


def test_what_is_missing_is_named_with_what_is_present(save, tmp_path):
    path = save("one dataset a sample", name="train.h5")
    with pytest.raises(FileNotFoundError, match="has train.h5.*test.h5"):
        train.HDF5Source([path, tmp_path / "test.h5"], "x", 8)
    with pytest.raises(
        KeyError, match="no dataset 'images' in .*train.h5, which has x, y, x/x_0, .*and more"
    ):
        train.HDF5Source(path, "images", 8)


@pytest.mark.parametrize("storage", ["contiguous", "chunked"])
def test_a_truncated_file_is_named_when_opened_and_when_in_use(save, storage):
    with train.HDF5Source(path := save(storage), "x", 8) as source:
        os.truncate(path, path.stat().st_size - 100)
        with pytest.raises(OSError, match="données.h5 was truncated while in use"):
            list(source)
    with pytest.raises(OSError, match="données.h5 cannot be read as HDF5.*truncated"):
        train.HDF5Source(path, "x", 8)


def test_a_damaged_chunk_is_named(save):
    with h5py.File(path := save("gzip"), "r+") as file:
        file["x"].id.write_direct_chunk((9, 0, 0), b"not gzip's")
    with pytest.raises(OSError, match="'x' in .*données.h5 cannot be read"):
        list(train.HDF5Source(path, "x", 8))


def test_other_bad_contents_are_named(save, tmp_path):
    (tmp_path / "text.h5").write_text("1,2,3")
    with h5py.File(path := save(), "r+") as file:
        file.update({"short": LABELS[1:], "one": 1, "names": ["a", "bc"]})
        file.update({"shapes/0": IMAGES[0], "shapes/1": IMAGES[1, 1:], "types/0": 1, "types/1": 1.5})
        file.update({"gap/0": 1, "gap/2": 1, "nested/0/image": 1})
        file.update({"early/ant1": 1, "early/bee1": 1, "late/bee1": 1, "late/cat1": 1})
        layout = h5py.VirtualLayout((2,), int)
        layout[:] = h5py.VirtualSource("gone.h5", "x", (2,))
        file.create_virtual_dataset("virtual", layout)
    for files, names, error, cause in [
        (tmp_path / "text.h5", "x", OSError, "text.h5 cannot be read as HDF5"),
        (path, ["x", "short"], ValueError, "'x' in .* has 23 rows, 'short' in .* has 22 rows"),
        ([path, save(name="wide.h5", x=IMAGES[:, 1:])], "x", ValueError, "shape changes: .*wide.h5"),
        (path, "one", ValueError, "'one' in .* is 0-d"),
        (path, "names", TypeError, "'names' in .* holds Python objects"),
        (path, "shapes", ValueError, "shape changes: a row of sample '1' of 'shapes'"),
        (path, "types", TypeError, "dtype changes: sample '1' of 'types'"),
        (path, ["types", "gap"], ValueError, "'types' in .* has '1' where 'gap' in .* has '2'"),
        (path, ["early", "late"], ValueError, "samples do not match"),
        (path, "virtual", FileNotFoundError, "gone.h5"),
        (path, "nested", ValueError, "sample '0' of 'nested' .* is not a dataset"),
        (path, [], ValueError, "at least one dataset"),
    ]:
        with pytest.raises(error, match=cause):
            list(train.HDF5Source(files, names, 8, epochs=1))


def test_without_h5py_the_extra_is_named(save, monkeypatch):
    path = save()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(cb.Unavailable, match="hdf5 extra"):
        train.HDF5Source(path, "x", 8)


def test_a_group_that_tracks_its_order_keeps_it(tmp_path):
    with h5py.File(path := tmp_path / "tracked.h5", "w") as file:
        file.create_group("x", track_order=True).update({"cat": 0, "ant": 1, "bee": 2})
        file["y"] = np.arange(3)
    assert_same_batches(train.HDF5Source(path, ("x", "y"), 3, epochs=1), [(np.arange(3), np.arange(3))])


@pytest.mark.parametrize(
    ("images", "labels"),
    [("t1_{n:03}", "seg_{n}"), ("cam0_{n}", "{n}"), ("{n}.jp2", "{n}.png"), ("{word}_img", "mask-{word}")],
)
def test_groups_pair_up_by_what_tells_their_samples_apart(tmp_path, images, labels):
    with h5py.File(path := tmp_path / "pairs.h5", "w") as file:
        for n, word in enumerate(["ant", "bee", "cat"]):
            file[f"x/{images}".format(n=n, word=word)] = n
            file[f"y/{labels}".format(n=n, word=word)] = -n
            file[f"shifted/{labels}".format(n=n + 1, word=word + "s")] = -n
    assert_same_batches(train.HDF5Source(path, ("x", "y"), 3, epochs=1), [(np.arange(3), -np.arange(3))])
    with pytest.raises(ValueError, match="samples do not match"):
        train.HDF5Source(path, ("x", "shifted"), 3)


@pytest.mark.parametrize(
    ("images", "labels", "match"),
    [
        (["cat_2024_1", "dog_2024_2"], ["2024_1", "2024_2"], True),
        (["t1_007"], ["seg_7"], True),
        (["ant_img"], ["ant_mask"], True),
        (["7"], ["8"], False),
        ([], [], True),
    ],
)
def test_groups_that_share_no_pattern_pair_up_by_number(tmp_path, images, labels, match):
    with h5py.File(path := tmp_path / "pairs.h5", "w") as file:
        for field, names in {"x": images, "y": labels}.items():
            file.create_group(field).update(dict.fromkeys(names, 1))
    if match:
        assert len(list(train.HDF5Source(path, ("x", "y"), 1, epochs=1))) == len(images)
    else:
        with pytest.raises(ValueError, match="samples do not match"):
            train.HDF5Source(path, ("x", "y"), 1)


def test_a_virtual_dataset_needs_the_datasets_that_it_is_made_of(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file.update({"there": np.arange(4), "dangling": h5py.SoftLink("/gone")})
    with h5py.File(path := tmp_path / "whole.h5", "w") as file:
        made_of = {name: ("part.h5", name) for name in ("there", "gone", "dangling")} | {
            "nested": (".", "gone")
        }
        for name, source in made_of.items():
            layout = h5py.VirtualLayout((4,), int)
            layout[:] = h5py.VirtualSource(*source, (4,))
            file.create_virtual_dataset(name, layout)
    assert_same_batches(train.HDF5Source(path, "there", 4, epochs=1), [[np.arange(4)]])
    with pytest.raises(KeyError, match="'dangling' in .*whole.h5 needs, is behind a broken soft link"):
        train.HDF5Source(path, "dangling", 4)
    for name in ("gone", "nested"):
        with pytest.raises(KeyError, match=f"no dataset .* in .*part.h5.*'{name}' in .*whole.h5 needs it"):
            train.HDF5Source(path, name, 4)


def test_a_truncated_raw_file_is_refused(tmp_path):
    first, second = tmp_path / "first.bin", tmp_path / "second.bin"
    with h5py.File(path := tmp_path / "raw.h5", "w") as file:
        file.create_dataset(
            "x", data=np.arange(4), external=[(first, 8, 16), (second, 0, h5py.h5f.UNLIMITED)]
        )
    assert_same_batches(train.HDF5Source(path, "x", 4, epochs=1), [[np.arange(4)]])
    os.truncate(second, 15)
    with pytest.raises(OSError, match="second.bin is truncated: it has 15 bytes, and 'x' in .* needs 16"):
        train.HDF5Source(path, "x", 4)


@pytest.mark.parametrize("storage", STORAGE)
def test_a_file_that_is_overwritten_in_use_is_named(save, storage):
    batches = iter(train.HDF5Source(path := save(storage), "x", 8))
    next(batches)
    target = path.with_name(f"{path.name}.x") if storage == "linked" else path
    target.write_bytes(target.read_bytes()[::-1])
    with pytest.raises(OSError, match=f"{target.name} was written to while in use"):
        next(batches)


def test_the_files_behind_a_dataset_must_not_change_either(save, tmp_path):
    part, raw = save(name="part.h5"), tmp_path / "raw.bin"
    with h5py.File(path := tmp_path / "whole.h5", "w") as file:
        layout = h5py.VirtualLayout(LABELS.shape, float)
        layout[:] = h5py.VirtualSource(part.name, "y", LABELS.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", data=LABELS, external=[(raw, 0, h5py.h5f.UNLIMITED)])
    for name, behind in {"virtual": part, "raw": raw}.items():
        source = train.HDF5Source(path, name, 8)
        behind.write_bytes(bytes(behind.stat().st_size))
        with pytest.raises(OSError, match=f"{behind.name} was written to while in use"):
            next(iter(source))


@pytest.mark.parametrize("holder", ["a source", "h5py"])
def test_a_rewritten_file_is_not_read_through_an_old_handles_cache(save, holder):
    path, rows = save("lzf", x=LABELS), LABELS[::-1] if holder == "a source" else np.arange(999.0)
    other = save("lzf", "other.h5", x=rows)
    with train.HDF5Source(path, "x", 8) if holder == "a source" else h5py.File(path):
        train.HDF5Source(other, "x", 8).close()
        shutil.copyfile(other, path)
        with pytest.raises(OSError, match="données.h5 was written to while this process had it open"):
            train.HDF5Source(path, "x", 8)
    assert_same_batches(train.HDF5Source(path, "x", 8, **ORDER), as_indexed([rows], 8, **ORDER))


def test_a_file_that_is_replaced_while_it_is_opened_is_named(save, monkeypatch):
    path, other, usual = save(x=LABELS), save(name="other.h5", x=np.arange(23)), hdf5.MappedFile
    monkeypatch.setattr(hdf5, "MappedFile", lambda path: os.replace(other, path) or usual(path))
    with pytest.raises(OSError, match="données.h5 was written to"):
        train.HDF5Source(path, "x", 8)


def test_a_file_that_is_open_for_writing_is_refused(save):
    path = save()
    with (
        h5py.File(path, "r+"),
        pytest.raises(OSError, match="données.h5 is open for writing in this process"),
    ):
        train.HDF5Source(path, "x", 8)
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # as HDF5 does in another process
        with pytest.raises(OSError, match="données.h5 is open for writing elsewhere"):
            train.HDF5Source(path, "x", 8)


def test_a_broken_link_is_named_as_one(save):
    with h5py.File(path := save(), "r+") as file:
        file["far"] = file["samples/0"] = h5py.ExternalLink("gone.h5", "/inner")
        file.update({"near": h5py.SoftLink("/gone"), "through": h5py.SoftLink("/far")})
    for name in ("far", "/far/x", "samples", "through"):
        with pytest.raises(KeyError, match="broken external link: .* points to '/inner' in gone.h5"):
            train.HDF5Source(path, name, 8)
    with pytest.raises(KeyError, match="broken soft link, which points to '/gone'"):
        train.HDF5Source(path, "near", 8)
    with pytest.raises(KeyError, match="no dataset 'x/deeper'"):
        train.HDF5Source(path, "x/deeper", 8)


@pytest.fixture
def listed(save, tmp_path, monkeypatch):
    """Reads data/train.txt with this text, from the folder above it."""
    (tmp_path / "data").mkdir()
    save(name="data/a.h5", x=IMAGES[:9])
    save(name="data/b 2.h5", x=IMAGES[9:])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def listed(text, encoding="utf-8"):
        (tmp_path / "data/train.txt").write_bytes(text.encode(encoding))
        return train.HDF5Source("~/data/train.txt", "x", 8, **ORDER)

    return listed


@pytest.mark.parametrize(
    "text",
    [
        "data/a.h5\ndata/b 2.h5\n",
        "a.h5\n./b 2.h5",
        "\ufeffdata\\a.h5\r\n\r\n data\\b 2.h5\t\r\n",
        "# Shards\r~/data/a.h5  # the first\r'b 2.h5'\r",
        'a.h5 "b 2.h5"',
    ],
)
def test_caffes_list_of_files_is_read(listed, text):
    assert_same_batches(listed(text), as_indexed([IMAGES], 8, **ORDER))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_list_may_come_from_powershell(listed, encoding):
    assert_same_batches(listed("\ufeffa.h5\r\nb 2.h5\r\n", encoding), as_indexed([IMAGES], 8, **ORDER))


def test_a_bad_list_is_named_with_its_line(listed, save):
    with pytest.raises(FileNotFoundError, match="line 2 of .*train.txt names 'c 3.h5'.* has a.h5, b 2.h5"):
        listed("a.h5\nc 3.h5")
    with pytest.raises(OSError, match="train.txt .* lists no files"):
        listed("\n")
    with pytest.raises(OSError, match="train.txt .* in UTF-8 or UTF-16"):
        listed("données.h5", "latin-1")
    save(name="a.h5")
    with pytest.raises(ValueError, match="line 1 of .*train.txt is ambiguous"):
        listed("a.h5")
