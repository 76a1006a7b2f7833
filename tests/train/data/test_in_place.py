import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from cudabind import train
from cudabind.train.data.prefetch import in_place
from support.feeding import as_indexed, assert_same_batches, downloaded
from support.running import GLANCE


def images(rows=300, width=4096):
    return np.random.default_rng(0).integers(0, 256, (rows, width), "uint8")


@given(
    width=st.sampled_from([1, 3, 15, 16, 17, 127, 128, 132, 784, 4099, 70_001]),
    start=st.integers(0, 130),
    gap=st.sampled_from([0, 1, 4, 16]),
    step=st.sampled_from([1, 2, -1]),
    batch_size=st.sampled_from([1, 7, 64]),
)
def test_rows_of_any_size_and_alignment_are_gathered(stream, width, start, gap, step, batch_size):
    whole = images(1, start + 40 * (width + gap))[0]
    arrays = whole[start:].reshape(40, -1)[::step, gap:], np.arange(40.0)[::step]
    source = train.ArraySource(arrays, batch_size, shuffle=True, epochs=2)
    with train.Prefetcher(source, stream, in_place=True) as batches:
        assert_same_batches(
            downloaded(stream, batches), as_indexed(arrays, batch_size, shuffle=True, epochs=2)
        )
        assert batches.stats().in_place


def test_fields_of_one_record_array_share_its_registration(stream):
    records = np.zeros(9, [("label", "int8"), ("image", "float32", (2, 3))])
    records["label"], records["image"] = np.arange(9), np.arange(54).reshape(9, 2, 3)
    arrays = records["image"], records["label"]
    with train.Prefetcher(train.ArraySource(arrays, 4, epochs=1), stream, in_place=True) as batches:
        assert_same_batches(downloaded(stream, batches), as_indexed(arrays, 4, epochs=1))
        assert stream.device.memory().registered_bytes == records.nbytes


@pytest.fixture
def locked(stream, monkeypatch):
    """The bytes that a prefetcher locks by its own choice. A host device chooses as a GPU does, here."""
    monkeypatch.setattr(in_place, "has_a_link", lambda _: True)

    def locked(array, batch_size=64, epochs=2, **settings):
        arrays = array, np.arange(len(array)).astype(">i4")
        source = train.ArraySource(arrays, batch_size, shuffle=True, epochs=epochs)
        with train.Prefetcher(source, stream, **settings) as batches:
            expected = as_indexed([np.asarray(it) for it in arrays], batch_size, shuffle=True, epochs=epochs)
            assert_same_batches(downloaded(stream, batches), expected)
            nbytes = stream.device.memory().registered_bytes
            assert batches.stats().in_place == bool(nbytes)
        stream.device.synchronize()
        return nbytes

    return locked


def test_long_rows_are_read_in_place_and_the_whole_allocation_is_locked(locked):
    array = images()
    assert locked(array) == locked(array[:200]) == array.nbytes


def test_a_read_only_array_is_read_in_place(locked):
    array = images()
    array.flags.writeable = False
    assert locked(array) == array.nbytes


def test_nothing_is_locked_where_that_would_not_pay_or_not_be_safe(locked, tmp_path):
    np.save(tmp_path / "images.npy", images())
    assert not locked(images(), in_place=False)
    assert not locked(images(), epochs=1)
    assert not locked(images(), batch_size=4)
    assert not locked(images(9000, 64), batch_size=4096)
    assert not locked(images()[:100])
    assert not locked(np.asfortranarray(images()))
    assert not locked(images().astype(">u2"))
    assert not locked(np.load(tmp_path / "images.npy", "r"))
    assert not locked(np.frombuffer(images().tobytes(), "uint8").reshape(300, -1))


def test_an_array_that_is_locked_already_is_used_as_it_is(device, locked):
    with device.register(array := images()):
        assert locked(array[:100], epochs=1) == array.nbytes


def test_a_dataset_is_not_locked_past_the_cap(device, stream, locked, limit, ledger):
    array = images(1000)
    limit(array.nbytes + 3 * 64 * 4096)  # but no room would be left for anything else
    assert not locked(array)
    assert not ledger.calls("register")
    limit(array.nbytes - 1)
    with pytest.raises(cb.OutOfMemory, match="pinned_limit"):
        train.Prefetcher(train.ArraySource(array, 64), stream, in_place=True)
    limit(2 * array.nbytes)
    assert locked(array) == locked(images(1000)) == array.nbytes  # the second takes the place of the first


@pytest.mark.only("host")
def test_a_host_device_stages_unless_told_otherwise(stream):
    with train.Prefetcher(train.ArraySource(images(), 64), stream) as batches:
        assert not batches.stats().in_place


def test_what_cannot_be_read_in_place_is_refused_when_that_is_demanded(stream):
    with pytest.raises(ValueError, match="array 1 cannot be read in place"):
        train.Prefetcher(train.ArraySource((np.ones(3), np.ones(3, ">f4")), 2), stream, in_place=True)
    with pytest.raises(ValueError, match="needs an ArraySource"):
        train.Prefetcher([np.ones(3)], stream, in_place=True)


def is_locked(device, array):
    """For an array that is larger than all the slots."""
    return device.memory().locked_bytes >= array.nbytes


def test_the_last_to_close_unlocks_the_array(device, stream):
    source = train.ArraySource(array := images(), 64)
    with train.Prefetcher(source, stream, in_place=True) as first:
        with train.Prefetcher(source, stream, in_place=True) as second:
            next(second)
        assert device.memory().registered_bytes == array.nbytes
        (kept,) = next(first)
    assert not is_locked(device, array)
    assert (stream.download(kept) == array[:64]).all()


def test_closing_leaves_the_programs_own_registration(device, stream):
    with device.register(array := images()):
        train.Prefetcher(train.ArraySource(array, 64), stream, in_place=True).close()
        assert not device.unregister(array)
        assert is_locked(device, array)
    assert device.unregister(array[5:9])
    assert not is_locked(device, array)


def test_a_prefetcher_whose_slots_fail_leaves_nothing_locked(stream):
    with pytest.raises(ZeroDivisionError):
        train.Prefetcher(train.ArraySource(array := images(), 2), stream, in_place=True, wrap=lambda _: 1 / 0)
    assert not is_locked(stream.device, array)


def test_a_refused_prefetcher_leaves_nothing_locked(stream):
    array = images()
    with pytest.raises(ValueError, match="array 1 cannot be read in place"):
        train.Prefetcher(train.ArraySource((array, np.ones(300, ">f4")), 2), stream, in_place=True)
    assert not is_locked(stream.device, array)


def test_closing_behind_a_stalled_stream_says_that_the_array_stays_locked(stream, gate, monkeypatch):
    monkeypatch.setattr(in_place, "_UNLOCK_SECONDS", GLANCE)
    batches = train.Prefetcher(train.ArraySource(array := images(), 64), stream, in_place=True)
    gate.stall(stream)
    with pytest.warns(RuntimeWarning, match="stay page-locked"):
        batches.close()
    gate.open()
    assert stream.device.unregister(array)


@pytest.mark.only("host")
def test_several_workers_unlock_once_none_can_be_in_a_collective(device):
    array = images()

    def work(worker):
        source = train.ArraySource(array, 8, rank=worker.rank, size=worker.size)
        with train.Prefetcher(source, worker.stream, in_place=True) as batches:
            next(batches)
        worker.comm.barrier()
        return is_locked(device, array)

    assert train.run_workers([device, device], work) == [True, True]
    assert not is_locked(device, array)


def test_a_loop_over_shards_does_not_pile_them_up(device, locked):
    for _ in range(4):
        nbytes = locked(images(1000))
        assert device.memory().locked_bytes < nbytes


def test_the_cpu_gathers_only_while_the_consumer_is_far_ahead(stream, gate, monkeypatch):
    monkeypatch.setattr(in_place, "has_a_link", lambda _: True)
    arrays = images(), np.arange(300), images(width=1000)
    expected = as_indexed(arrays, 64, shuffle=True, epochs=4)
    kept = [[stream.device.empty(it.shape, it.dtype) for it in batch] for batch in expected]
    with train.Prefetcher(
        train.ArraySource(arrays, 64, shuffle=True, epochs=4), stream, timeout=GLANCE
    ) as batches:
        detours = []
        for slot in batches._open().ring:
            gather = slot.detour.gather
            slot.detour = slot.detour._replace(
                gather=lambda rows, it=gather: detours.append(rows) or it(rows)
            )
        for number, copies in enumerate(kept):
            if number == 10:
                gate.stall(stream)
            if number == 15:
                assert not detours
                with pytest.raises(cb.Timeout):
                    next(batches)
                gate.open()
                stream.device.synchronize()
            for copy, field in zip(copies, next(batches), strict=True):
                stream.copy(copy, field)
            del field  # or the spare slot would come into play
            if not 10 <= number < 15:
                stream.device.synchronize()
    assert detours == [64]
    assert_same_batches(downloaded(stream, kept), expected)
