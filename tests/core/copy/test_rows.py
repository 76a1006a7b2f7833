"""`copy_rows`, against NumPy's indexing."""

import gc
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from cudabind.core.copy import strided
from support.internals import backend_of
from support.layouts import DIRECTIONS, DTYPES, Placed, bytes_in, draw_placed, noise, put, shapes
from support.running import GLANCE, PATIENCE

FORMS = {
    "list": lambda stream, rows: rows,
    "generator": lambda stream, rows: iter(rows),
    "array": lambda stream, rows: np.array(rows, "uint16"),
    "int32": lambda stream, rows: stream.upload(np.array(rows, "int32")),
    "int64": lambda stream, rows: stream.upload(np.array(rows, "int64")),
    "pinned": lambda stream, rows: put(stream, "pinned", np.array(rows, "int64")),
    "strided": lambda stream, rows: stream.upload(np.array(rows[::-1], "int64"))[::-1],
}


@pytest.mark.parametrize(("to", "of"), DIRECTIONS)
@given(data=st.data(), shape=shapes(1), dtype=DTYPES)
def test_rows_of_any_layout_go_in_any_direction(stream, to, of, data, shape, dtype):
    axis, count = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.integers(0, 6))
    sides, rows = [], []
    for seed, place in enumerate((to, of)):
        own, chosen = list(shape), data.draw(st.booleans())
        own[axis] = count + 3 * chosen
        sides.append(draw_placed(data, stream, place, own, dtype, seed))
        numbers = st.lists(st.integers(0, count + 2), min_size=count, max_size=count, unique=not seed)
        rows.append(data.draw(numbers) if chosen else None)
    given = [it if it is None else FORMS[data.draw(st.sampled_from(list(FORMS)))](stream, it) for it in rows]
    stream.copy_rows(sides[0].view, sides[1].view, *given, axis)
    dst, src = (np.moveaxis(side.model, axis, 0) for side in sides)
    dst[... if rows[0] is None else rows[0]] = src[... if rows[1] is None else rows[1]]
    assert all(side.is_as_its_model() for side in sides)


@pytest.mark.parametrize(
    ("count", "width"), [(5000, 260), (3000, 8), (300, 9001), (5, 600_000), (2, 17 << 20)]
)
@pytest.mark.parametrize(("to", "of"), DIRECTIONS)
def test_many_rows_and_long_ones(stream, to, of, count, width):
    dst, src = (Placed(stream, at, (count + 1, width), "uint8", seed=n) for n, at in enumerate((to, of)))
    rows = [np.random.default_rng(seed).permutation(count + 1)[:count] for seed in (0, 1)]
    stream.copy_rows(dst.view, src.view, *rows)
    dst.model[rows[0]] = src.model[rows[1]]
    assert dst.is_as_its_model()


@pytest.mark.parametrize(("to", "of"), [("device", "pageable"), ("pageable", "device")])
def test_more_rows_than_the_ring_holds(device, stream, limit, to, of):
    device.trim()
    limit(128 << 10)
    dst, src = (Placed(stream, at, (2, 900, 300), "uint8", seed=n) for n, at in enumerate((to, of)))
    rows = np.random.default_rng(0).permutation(900)
    stream.copy_rows(dst.view, src.view, rows, axis=1)
    dst.model[:, rows] = src.model
    assert dst.is_as_its_model()


@pytest.mark.parametrize("batches", [True, False], ids=["the batch call", "without it"])
def test_long_rows_take_the_copy_engines(device, stream, monkeypatch, batches):
    monkeypatch.setattr(backend_of(device), "batches", batches and backend_of(device).batches)
    monkeypatch.setattr(strided, "launch_over", None)
    dst, src = (
        Placed(stream, "pinned", (3, 4 << 20), "uint8"),
        Placed(stream, "device", (3, 4 << 20), "uint8", seed=1),
    )
    stream.copy_rows(dst.view, src.view, [2, 0], [0, 1])
    dst.model[[2, 0]] = src.model[:2]
    assert dst.is_as_its_model()


@pytest.mark.only("cuda")
def test_the_legacy_stream_takes_long_rows(device):
    with device.wrap_stream(0) as legacy:
        dst, src = (
            Placed(legacy, at, (3, 4 << 20), "uint8", seed=n) for n, at in enumerate(("device", "pinned"))
        )
        legacy.copy_rows(dst.view, src.view, src_rows=[2, 0, 1])
        dst.model[...] = src.model[[2, 0, 1]]
        assert dst.is_as_its_model()


@pytest.mark.parametrize("form", ["list", "int64"])
@pytest.mark.parametrize("rows", [([0, 1], [2, 3]), ([0, 1, 2], [1, 2, 0])], ids=["apart", "in a ring"])
@pytest.mark.parametrize("place", ["device", "pinned"])
def test_rows_move_within_one_array(stream, place, rows, form):
    it = Placed(stream, place, (4, 700), "float32")
    stream.copy_rows(it.view, it.view, *(FORMS[form](stream, each) for each in rows))
    it.model[rows[0]] = it.model[rows[1]]
    assert it.is_as_its_model()


def test_rows_move_between_pinned_memory_and_an_array_over_it(stream):
    it = Placed(stream, "pinned", (3, 700), "float32")
    for dst, src in [(it.view, array := it.view.numpy()), (array, it.view)]:
        stream.copy_rows(dst, src, None, [1, 2, 0])
        it.model[...] = it.model[[1, 2, 0]]
        assert it.is_as_its_model()


def test_rows_may_be_changed_once_the_call_returns(device, stream, gate):
    dst, src = device.empty((2, 100), "int32", stream), stream.upload(values := noise((5, 100), "int32"))
    stream.copy_rows(dst, src, src_rows=[0, 0])
    gate.stall(stream)
    stream.copy_rows(dst, src, src_rows=(rows := np.array([4, 2])))
    rows[:] = 0
    del src
    gate.open()
    np.testing.assert_array_equal(stream.download(dst, PATIENCE), values[[4, 2]])


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (([0, 4], [0, 1]), IndexError, "row 4 is outside copy_rows' destination, which has 4 rows"),
        (([0, 1], [0, -1]), IndexError, "row -1 is outside copy_rows' source, which has 5 rows"),
        (([3, 1, 3], [0, 1, 2]), ValueError, "writes row 3 twice"),
        (([0], [0, 1]), ValueError, "2 rows of the source cannot go to 1"),
        ((), ValueError, "5 rows of the source cannot go to 4"),
        (([0.0], [0]), TypeError, "dst_rows must be integers"),
        (([0], [True]), TypeError, "src_rows must be integers"),
        (([[0]], [0]), ValueError, "one axis"),
        (([0], [0], 1), ValueError, "differ in more than axis 1"),
        (([0], [0], 2), ValueError, "axis 2 is out of bounds"),
    ],
)
@pytest.mark.parametrize("of", ["device", "pageable"])
def test_bad_rows_are_refused_and_nothing_is_written(stream, of, arguments, error, cause):
    dst, src = Placed(stream, "device", (4, 3), "int32"), Placed(stream, of, (5, 3), "int32", seed=1)
    with pytest.raises(error, match=cause):
        stream.copy_rows(dst.view, src.view, *arguments)
    assert dst.is_as_its_model()


def test_bad_arrays_are_refused(device, stream):
    floats = device.empty((4, 3), "float32")
    with pytest.raises(TypeError, match="dtype mismatch"):
        stream.copy_rows(floats, device.empty((4, 3), "int32"))
    with pytest.raises(TypeError, match="int32 or int64, not float32"):
        stream.copy_rows(floats, np.zeros((4, 3), "float32"), floats[:, 0])
    with pytest.raises(ValueError, match="read-only"):
        stream.copy_rows(np.broadcast_to(np.float32(0), (4, 3)), floats)


def behind(stream):
    with stream.device.stream() as later:
        later.wait(stream)
        later.synchronize()


def until_done(stream):
    while not stream.done():
        pass


WAITS = {
    "stream": lambda stream: stream.synchronize(),
    "poll": until_done,
    "event": lambda stream: stream.record().synchronize(),
    "future": lambda stream: stream.record().future().result(PATIENCE),
    "device": lambda stream: stream.device.synchronize(),
    "download": lambda stream: stream.download(stream.device.zeros(1, "uint8", stream)),
    "a stream behind it": behind,
}
BAD = {
    "destination": ([1, 2**40, 4, -1], [0, 1, 2, 3], IndexError, "outside copy_rows' destination"),
    "source": ([1, 0, 2, 3], [0, 5, -7, 2**40], IndexError, "outside copy_rows' source, which has 5 rows"),
    "twice": ([1, 3, 3, 0], [0, 1, 2, 3], ValueError, "writes row 3 twice"),
}


@pytest.mark.parametrize("width", [3, 1000])
@pytest.mark.parametrize("bad", BAD)
@pytest.mark.parametrize("wait", WAITS)
def test_the_next_wait_reports_bad_rows_on_the_device(stream, other, wait, bad, width):
    *rows, error, cause = BAD[bad]
    whole, values = stream.upload(np.zeros((12, width), "int32")), noise((5, width), "int32")
    stream.copy_rows(whole[4:8], stream.upload(values), *map(stream.upload, rows))
    other.synchronize()
    with pytest.raises(error, match=cause):
        WAITS[wait](stream)
    stream.synchronize()  # it is told once
    landed = stream.download(whole)
    assert not landed[:4].any()
    assert not landed[8:].any()
    np.testing.assert_array_equal(landed[5], values[0])


def test_a_report_outlives_its_stream(device):
    with device.stream() as own:
        rows = own.upload([9])
        own.copy_rows(device.empty((1, 2), "uint8"), device.empty((3, 2), "uint8"), src_rows=rows)
        event = own.record()
    del own
    gc.collect()
    device.trim()
    with pytest.raises(IndexError, match="row 9"):
        event.synchronize()


@pytest.mark.parametrize("way", ["graph", "sequence"])
@pytest.mark.parametrize("width", [100, 4 << 20])
def test_a_repeat_keeps_listed_rows_and_reads_the_devices_anew(device, stream, other, way, width):
    src, rows = stream.upload(values := noise((4, width), "uint8")), stream.upload([0, 1])
    listed, read = device.pinned((2, width), "uint8"), device.empty((2, width), "uint8", stream)

    def work():
        stream.copy_rows(listed, src, [1, 0], [3, 1])
        stream.copy_rows(read, src, src_rows=rows)

    work()
    if way == "graph":
        with stream.capture() as graph:
            work()
    stream.synchronize()
    runner = other if way == "graph" else stream
    repeat = cb.PreparedSequence(work).enqueue if way == "sequence" else lambda: other.replay(graph)
    for chosen in ([2, 0], [3, 3]):
        runner.upload(np.ones(1 << 16, "int64"))  # through the ring
        runner.fill(listed, 0)
        runner.copy(rows, np.array(chosen))
        repeat()
        assert bytes_in(runner, listed) == values[[1, 3]].tobytes()
        assert bytes_in(runner, read) == values[chosen].tobytes()
    runner.copy(rows, np.array([0, 4]))
    repeat()
    with pytest.raises(IndexError, match="row 4"):
        runner.synchronize()


def test_pageable_rows_are_not_captured_and_obey_a_deadline(device, stream, gate):
    buffer, array = device.zeros((2, 3), "uint8", stream), np.zeros((2, 3), "uint8")
    stream.copy_rows(array, buffer, [1, 0])
    with pytest.raises(cb.CaptureError, match="pageable"), stream.capture():
        stream.copy_rows(buffer, array, [1, 0])
    gate.stall(stream)
    with pytest.raises(cb.Timeout):
        stream.copy_rows(array, buffer, [1, 0], timeout=GLANCE)


def test_a_graph_that_would_not_keep_the_rows_refuses_them(device, stream):
    buffer, backend = device.zeros((4, 3), "uint8", stream), backend_of(device)
    stream.copy_rows(buffer, buffer, [1, 0], [2, 3])
    backend.begin_capture(stream.handle)
    try:
        with pytest.raises(cb.CaptureError, match="memory of its own"):
            stream.copy_rows(buffer, buffer, [1, 0], [2, 3])
    finally:
        backend.destroy_graph(backend.end_capture(stream.handle))


def test_only_the_waits_behind_a_bad_copy_hear_of_it(device, stream, other):
    dst, src = device.empty((1, 2), "uint8", stream), device.zeros((3, 2), "uint8", stream)
    events = []
    for rows in [stream.upload([row]) for row in (0, 9, 1, 8, 2)]:
        stream.copy_rows(dst, src, src_rows=rows)
        events.append(stream.record())
    other.wait(events[0])
    device.trim()  # which waits, and raises nothing
    other.synchronize()
    for event, bad in zip(events, (0, 1, 0, 1, 0), strict=True):
        with pytest.raises(IndexError, match="(?s)outside.*earlier, on Stream") if bad else nullcontext():
            event.synchronize()


def test_a_wait_for_an_earlier_replay_does_not_hide_a_later_ones_bad_row(device, stream):
    dst, src, rows = device.empty(1, "uint8", stream), device.zeros(3, "uint8", stream), stream.upload([0])
    sequence = cb.PreparedSequence(stream.copy_rows, dst, src, None, rows)
    earlier = stream.record()
    stream.fill(rows, 3)
    sequence.enqueue()
    device.trim()
    with suppress(IndexError):
        earlier.synchronize()
    with pytest.raises(IndexError, match="row 3"):
        stream.synchronize()
    stream.synchronize()


@pytest.mark.parametrize("length", [0, 3])
def test_the_device_reports_for_a_stream_that_was_closed(device, length):
    with device.stream() as own:
        own.copy_rows(device.empty((length, 2), "uint8"), device.empty((1, 2), "uint8"), own.upload([5]))
    del own
    device.trim()
    with pytest.raises(IndexError, match="row 5"):
        device.synchronize()
