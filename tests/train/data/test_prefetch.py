import itertools
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from support.feeding import Counting, assert_same_batches, downloaded, our_threads
from support.ledger import live_bytes
from support.running import GLANCE, PATIENCE, run_python

WAYS = ["thread", "no thread", "in place"]


def counting(way, stream, depth):
    """Batch i is filled with i, on each way that a batch can take."""
    if way == "thread":
        return train.Prefetcher(Counting(), stream, depth)
    source = train.ArraySource(np.arange(200, dtype="int32").repeat(256), 256)
    return train.Prefetcher(source, stream, depth, in_place=way == "in place")


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_batches_arrive_as_the_source_gives_them(stream, depth):
    random = np.random.default_rng(0)
    arrays = random.integers(0, 256, (50, 3, 5), "uint8"), random.random(50), np.zeros((50, 0))
    source = train.ArraySource(arrays, 8, shuffle=True, epochs=3)
    with train.Prefetcher(source, stream, depth) as batches:
        for batch, expected in zip(batches, source, strict=True):
            for buffer, array in zip(batch, expected, strict=True):
                np.testing.assert_array_equal(stream.download(buffer), array, strict=True)
        assert next(batches, None) is None


def test_records_of_mixed_byte_order_arrive_in_this_machines(stream):
    records = np.array([(1, 2.5), (3, 4.5)], [("a", ">i4"), ("b", "<f4")])
    with train.Prefetcher(train.ArraySource(records, 2), stream) as batches:
        assert stream.download(*next(batches)).tolist() == records.tolist()


def test_the_consumer_waits_for_the_upload_on_the_device(device, stream, gate):
    stalled, seen = threading.Event(), device.zeros(256, "int32")
    entered = threading.Event()
    with train.Prefetcher(Counting(lambda _: entered.set() or stalled.wait(PATIENCE)), stream) as batches:
        assert entered.wait(PATIENCE)
        gate.stall(batches._open().ring[0].stream)
        stalled.set()
        stream.copy(seen, *next(batches))
        with pytest.raises(cb.Timeout):
            stream.synchronize(GLANCE)
        gate.open()
        assert (stream.download(seen) == 0).all()


@pytest.mark.parametrize("way", WAYS)
def test_a_slot_is_not_overwritten_before_the_consumer_is_done_with_it(device, stream, gate, way):
    seen = device.zeros((3, 256), "int32")
    with counting(way, stream, 2) as batches:
        gate.stall(stream)
        for index in range(3):
            stream.copy(seen[index], *next(batches))
        with pytest.raises(cb.Timeout):
            batches._open().ring[0].stream.synchronize(GLANCE)
        gate.open()
        assert (range(3) == stream.download(seen).T).all()


def test_pinned_memory_is_not_refilled_before_it_is_uploaded(device, stream, gate):
    seen, fifth_read = device.zeros((4, 256), "int32"), threading.Event()
    with train.Prefetcher(Counting(lambda index: index == 4 and fifth_read.set()), stream, 2) as batches:
        gate.stall(stream)
        for index in range(4):
            stream.copy(seen[index], *next(batches))
        assert not fifth_read.wait(GLANCE)
        gate.open()
        assert (range(4) == stream.download(seen).T).all()


def test_all_slots_are_allocated_before_the_thread_starts(device, stream):
    held = []
    with train.Prefetcher(Counting(lambda _: held.append(live_bytes(device))), stream, 4) as batches:
        addresses = {next(batches)[0].ptr for _ in range(30)}
    assert len(addresses) == 4
    assert set(held) == {(5120, 5120)}  # with the spare


def test_a_sources_exception_comes_in_its_place(stream):
    with train.Prefetcher(Counting(lambda index: 1 / (2 - index)), stream) as batches:
        assert [stream.download(*next(batches))[0] for _ in range(2)] == [0, 1]
        with pytest.raises(ZeroDivisionError) as caught:
            next(batches)
        assert "read" in [entry.name for entry in caught.traceback]
        assert next(batches, None) is None


def test_a_timeout_loses_no_batch(stream):
    ready = threading.Event()
    with train.Prefetcher(Counting(lambda _: ready.wait(PATIENCE)), stream, timeout=0.3) as batches:
        with pytest.raises(cb.Timeout, match="no batch came"):
            next(batches)
        ready.set()
        assert stream.download(*next(batches))[0] == 0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.filterwarnings("ignore:.*stay page-locked")
def test_closing_does_not_wait_for_a_stalled_stream_and_spoils_no_batch(
    device, stream, gate, way, monkeypatch
):
    monkeypatch.setattr("cudabind.train.data.prefetch.in_place._UNLOCK_SECONDS", 0)
    seen = device.zeros((4, 256), "int32")
    with counting(way, stream, 2) as batches:
        gate.stall(stream)
        for index in range(4):
            stream.copy(seen[index], *next(batches))
    for thread in our_threads():
        thread.join(5)  # well before the gate would give way
    assert not our_threads()
    with pytest.raises(cb.Closed, match="Prefetcher"):
        next(batches)
    gate.open()
    assert (range(4) == stream.download(seen).T).all()


def test_closing_abandons_a_stuck_source(stream):
    entered, released, finished = threading.Event(), threading.Event(), []

    def stuck(_):
        entered.set()
        finished.append(released.wait(PATIENCE))

    with train.Prefetcher(Counting(stuck), stream):
        assert entered.wait(PATIENCE)
    assert not finished
    released.set()


def test_dropping_a_prefetcher_stops_its_thread(stream):
    batches = train.Prefetcher(Counting(), stream)
    thread = batches._open().thread
    del batches
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_bad_arguments_are_refused(stream):
    for wrong in (np.ones((4, 2)), "images.npy", 3):
        with pytest.raises(TypeError, match="expected a source or an iterable of batches"):
            train.Prefetcher(wrong, stream)
    with pytest.raises(TypeError, match="wrap_stream"):
        train.Prefetcher(Counting(), 0)
    with pytest.raises(ValueError, match="position"):
        train.Prefetcher(Counting(), stream, position=-1)
    with pytest.raises(ValueError, match="depth"):
        train.Prefetcher(Counting(), stream, 0)
    with train.Prefetcher(Counting(), stream) as batches, pytest.raises(cb.CaptureError), stream.capture():
        next(batches)


def test_only_small_batches_from_memory_go_without_the_thread(stream, tmp_path):
    class Logged(train.ArraySource):
        def read(self, index, out):
            return super().read(index, out)

    def has_a_thread(source):
        with train.Prefetcher(source, stream, in_place=False):
            return bool(our_threads())

    mapped = np.memmap(tmp_path / "rows", "uint8", "w+", shape=(9, 4))
    assert not has_a_thread(train.ArraySource(np.ones((99, 784), "uint8"), 64))
    assert has_a_thread(train.ArraySource(np.ones((99, 784), "float32"), 64))
    assert has_a_thread(train.ArraySource(mapped[1:], 2))
    assert has_a_thread(Logged(np.ones(9), 2))


@pytest.mark.parametrize("way", WAYS)
def test_a_consumer_far_ahead_of_its_stream_times_out_and_loses_nothing(device, stream, gate, way):
    seen = device.zeros((6, 256), "int32")
    with counting(way, stream, 2) as batches:
        gate.stall(stream)
        for index in range(4):
            stream.copy(seen[index], *next(batches))
        batches._timeout = GLANCE
        with pytest.raises(cb.Timeout, match="no batch came"):
            next(batches)
        gate.open()
        batches._timeout = None
        for index in (4, 5):
            stream.copy(seen[index], *next(batches))
    assert (range(6) == stream.download(seen).T).all()


@pytest.mark.parametrize("way", WAYS)
def test_ctrl_c_at_any_line_loses_and_repeats_no_batch(stream, way):
    def interrupt_at(lines):
        def trace(frame, event, _):
            if "train/data/prefetch" not in frame.f_code.co_filename:
                return None
            # Python looks for signals at calls and loops, so none can come between the count and the return.
            counted = frame.f_code.co_name == "_take" and batches.position > position
            in_lock = frame.f_code.co_name == "_collect"  # nor between a `with` block and its exit
            if event == "line" and not (counted or in_lock) and next(lines) == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    interrupted, before = 0, sys.gettrace()
    with counting(way, stream, 2) as batches:
        for position in range(140):
            sys.settrace(interrupt_at(itertools.count(position, -1)))
            try:
                batch = next(batches)
            except KeyboardInterrupt:
                interrupted += 1
                batch = next(batches)
            finally:
                sys.settrace(before)
            assert (stream.download(*batch) == position).all()
    assert 20 < interrupted < 140, "the trials must reach the call's last line"


@pytest.mark.only("host")
def test_ctrl_c_anywhere_in_a_wait_for_a_host_stream_stays_a_ctrl_c(stream, gate):
    """Also inside whatever the wait calls. Python looks for signals after a call returns."""

    def profile(frame, event, _):
        nonlocal depth
        if frame.f_code.co_qualname == "HostStream.poll":
            depth += {"call": 1, "return": -1}.get(event, 0)
        if depth and event in ("return", "c_return") and next(returns) == target:
            raise KeyboardInterrupt

    gate.stall(stream)
    for target in range(40):  # noqa: B007
        depth, returns = 0, itertools.count()
        sys.setprofile(profile)
        try:
            with pytest.raises(KeyboardInterrupt):
                stream.synchronize(PATIENCE)
        finally:
            sys.setprofile(None)
    gate.open()
    stream.synchronize(PATIENCE)


def test_closing_from_another_thread_ends_a_wait(stream):
    entered, released = threading.Event(), threading.Event()
    batches = train.Prefetcher(Counting(lambda _: entered.set() or released.wait(PATIENCE)), stream)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, batches)
        assert entered.wait(PATIENCE)
        batches.close()
        with pytest.raises(cb.Closed, match="Prefetcher"):
            waiting.result(PATIENCE)
    released.set()


def test_leaving_a_loop_early_does_not_wait_for_a_stuck_source(stream):
    entered, released, finished = threading.Event(), threading.Event(), []

    def loader():
        yield np.ones(2)
        entered.set()
        finished.append(released.wait(PATIENCE))

    for _ in train.Prefetcher(loader(), stream):
        assert entered.wait(PATIENCE)
        break
    assert not finished
    released.set()


def test_a_program_ends_although_its_source_is_stuck(device):
    code = """
        import sys, threading
        import cudabind as cb
        from cudabind import train

        class Stuck:
            entered = threading.Semaphore(0)
            def __len__(self):
                return 9
            def __getitem__(self, row):
                if row:
                    self.entered.release()
                    threading.Event().wait()
                return row

        stream = cb.Device(sys.argv[1]).stream()
        batches = train.Prefetcher(train.DatasetSource(Stuck(), 4, threads=3), stream)
        print(all(Stuck.entered.acquire() for _ in range(3)))
    """
    assert run_python(code, device) == "True"


def test_a_stop_iteration_from_a_source_is_no_clean_end(stream):
    with train.Prefetcher(Counting(lambda _: next(iter(()))), stream) as batches:
        with pytest.raises(RuntimeError, match="raised StopIteration") as caught:
            list(batches)
        assert "in read" in "".join(traceback.format_exception(caught.value))


def test_closing_a_batchs_buffer_does_not_harm_its_slot(stream):
    with counting("no thread", stream, 1) as batches:
        next(batches)[0].close()
        assert (stream.download(*next(batches)) == 1).all()


def test_fields_of_any_dtype_arrive(stream):
    numbers = np.arange(7)
    dtypes = ["bool", "int8", "uint64", "float16", "bfloat16", "complex128", "datetime64[s]", "S3", "U2"]
    arrays = [numbers.astype(stream.device.empty(0, dtype).dtype) for dtype in dtypes]
    with train.Prefetcher(train.ArraySource(arrays, 4, epochs=1), stream) as batches:
        assert_same_batches(
            downloaded(stream, batches), [[it[:4] for it in arrays], [it[4:] for it in arrays]]
        )


def test_a_rank_without_rows_gets_an_empty_batch(stream):
    source = train.ArraySource(np.ones((1, 4, 4), "uint8"), 2, rank=1, size=2, epochs=1)
    with train.Prefetcher(source, stream, transform=train.Transform(crop=2), in_place=True) as batches:
        assert [image.shape for (image,) in batches] == [(0, 1, 2, 2)]


def test_wrapped_batches_are_new_slices_of_what_was_wrapped_once(device, stream):
    wrapped = []

    def wrap(buffer):
        wrapped.append(buffer)
        return buffer.view((4, 1))

    with train.Prefetcher(train.ArraySource(np.arange(6), 4, epochs=3), stream, 2, wrap=wrap) as batches:
        assert [stream.download(x).tolist() for (x,) in batches] == [[[0], [1], [2], [3]], [[4], [5]]] * 3
    assert len(wrapped) == 3  # with the spare


def test_an_export_does_not_wait_for_later_batches(stream, gate):
    entered, stalled, seen = threading.Event(), threading.Event(), threading.Event()

    def before(index):
        if index == 1:
            entered.set()
            stalled.wait(PATIENCE)
        elif index == 2:
            seen.set()

    with train.Prefetcher(Counting(before), stream) as batches:
        assert entered.wait(PATIENCE)
        gate.stall(batches._open().ring[1].stream)
        stalled.set()
        assert seen.wait(PATIENCE)
        stream.device.wrap(*next(batches), timeout=5)  # which waits as an export to the host does
        gate.open()


def test_a_slot_outlives_the_prefetcher_for_work_that_cudabind_cannot_see(device, stream, gate):
    before = live_bytes(device)[0]
    with counting("no thread", stream, 1) as batches:
        next(batches)
        stream.synchronize()
        gate.stall(stream)
    assert live_bytes(device)[0] == before + 2 * 1024
    gate.open()
    stream.synchronize()
    assert live_bytes(device)[0] == before


@pytest.mark.parametrize("in_place", [False, True])
def test_memory_is_the_slots_whatever_the_epochs_and_the_datasets_size(device, stream, ledger, in_place):
    held = set()
    for rows in (40, 400):
        source = train.ArraySource((np.ones((rows, 32, 32, 3), "uint8"), np.arange(rows)), 32, shuffle=True)
        transform = train.Transform(crop=16)
        with train.Prefetcher(source, stream, transform=transform, in_place=in_place) as batches:
            device.synchronize()  # the transform's constants go up through pinned memory
            ledger.forget_calls()
            for _ in range(100 * 40 // rows):
                assert sum(len(x) for x, _ in batches.epoch()) == rows
                stream.synchronize()
                held.add(live_bytes(device))
            assert not ledger.calls("allocate") + ledger.calls("allocate_pinned") + ledger.calls("register")
        device.synchronize()
    images, numbers, cropped, constants = 32 * 3072, 256, 32 * 768 * 4, 2 * 3 * 4
    pinned = numbers if in_place else images + numbers
    assert held == {(4 * (images + numbers * (1 + in_place) + cropped) + constants, 4 * pinned)}


def test_batches_go_on_coming_while_another_thread_captures(device, stream, other):
    target, source = device.empty(4, "int32"), train.ArraySource(np.arange(900), 9, epochs=1)
    with train.Prefetcher(iter(source), stream) as batches, ThreadPoolExecutor(1) as pool:
        with other.capture() as graph:
            assert_same_batches(pool.submit(downloaded, stream, batches).result(PATIENCE), source)
            other.fill(target, 7)
        other.replay(graph)
        assert (other.download(target) == 7).all()


def test_a_wrap_that_copies_is_refused(stream):
    for wrap in (stream.download, stream.upload, lambda buffer: buffer[:1]):
        with pytest.raises(ValueError, match="same memory and rows"):
            train.Prefetcher(Counting(), stream, wrap=wrap)


def test_ctrl_c_at_any_line_of_a_seek_or_a_close_leaves_it_done_or_undone(stream):
    def interrupted_at(line, call, *args):
        def trace(frame, event, _):
            if "train/data/prefetch" not in frame.f_code.co_filename or frame.f_code.co_name == "_collect":
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        lines, before = itertools.count(), sys.gettrace()
        sys.settrace(trace)
        try:
            call(*args)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    for line in itertools.count():
        batches = train.Prefetcher(Counting(), stream, timeout=PATIENCE)
        next(batches)
        in_seek = interrupted_at(line, batches.seek, 50)
        position = batches.position
        assert position in (1, 50)
        assert [stream.download(*next(batches))[0] for _ in range(4)] == list(range(position, position + 4))
        in_close = interrupted_at(line, batches.close)
        batches.close()
        for thread in our_threads():
            thread.join(PATIENCE)
        assert not our_threads()
        if not (in_seek or in_close):
            break
    assert line > 20
