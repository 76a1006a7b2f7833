"""Each shortcut in C does just what the Python method behind it does."""

import gc
import inspect
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import cudabind as cb
from cudabind.core.lane import Lane
from cudabind.core.shortcuts import python_methods
from cudabind.core.watch import Watch
from support.gate import Gate
from support.kernels import AXPY, SCALARS, axpy

pytestmark = pytest.mark.usefixtures("shortcuts")

HOST = cb.Device("host")


def python_frames_of(call):
    """The methods behind shortcuts that the call ends up in."""
    codes, seen = {method.__code__: name for name, method in python_methods.items()}, set()
    sys.setprofile(lambda frame, event, _: seen.add(codes.get(frame.f_code)))
    try:
        call()
    finally:
        sys.setprofile(None)
    return seen - {None}


def test_the_plain_cases_take_their_shortcuts(device, stream):
    array = np.ones(4, "float32")
    x, y, event = stream.upload(array), device.pinned(4, "float32"), stream.record()
    AXPY.load(device)
    device.empty(4, "int8")

    def plain():
        (
            stream.copy(x, array),
            stream.copy(y, x[:]),
            axpy(stream, x, y),
            stream.launch(AXPY, (1, 1), (2, 2), x, y, 1, 4),
        )
        stream.record(event), stream.wait(event), event.done()
        stream.synchronize(), stream.done(), device.empty(4, "int8")

    assert not python_frames_of(plain)
    assert python_frames_of(lambda: stream.copy(y, x, timeout=1)) == {"Stream.copy"}


def test_the_methods_keep_their_signatures_and_docstrings():
    assert list(inspect.signature(cb.Stream.copy).parameters) == ["self", "dst", "src", "timeout"]
    assert cb.Event.done.__doc__ == python_methods["Event.done"].__doc__


def outcome(method, backend_call, stream, *args):
    """The error, or what reached the back end and what the stream keeps."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream._backend, backend_call, lambda *given: calls.append(given))
        stream._lane.held.clear()
        stream._lane.until_sweep = 99
        try:
            method(stream, *args)
        except (TypeError, ValueError) as error:
            return type(error), str(error)
    return calls, [set(operation) - {None} for operation in stream._lane.held]


EDGES = [
    sign * 2**bits + step for bits in (0, 7, 8, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0)
]
SCALAR = st.sampled_from(
    [*EDGES, True, 0.1, -0.0, 1e39, np.inf, np.nan, np.float32(2.5), np.int8(-3), None, "1"]
)
EXTENT = st.sampled_from([-1, 0, 1, 2, 32, 64, 65, 1024, 1025, 65535, 65536, 2**31 - 1, 2**31, 2**64, 1.0])
EXTENTS = EXTENT | st.lists(EXTENT, max_size=4).map(tuple)


@settings(max_examples=300)
@given(position=st.integers(0, 8), value=SCALAR, geometry=st.just((1, 1)) | st.tuples(EXTENTS, EXTENTS))
@example(position=0, value=None, geometry=((2, 3, 4), (32, 2, 16)))
def test_a_launch_is_packed_and_refused_alike(position, value, geometry):
    SCALARS.load(HOST)
    stream, args = HOST.stream(), [HOST.empty(8, "float64"), False, -1, -(2**40), 9, 0.5, 2**32 - 1, 0.25, 7]
    args[position] = value
    quick, reference = (
        outcome(method, "launch", stream, SCALARS, *geometry, *args)
        for method in (cb.Stream.launch, python_methods["Stream.launch"])
    )
    assert quick == reference


SIDE = st.tuples(st.sampled_from(range(7)), st.integers(0, 6), st.sampled_from([0, 2, 2, 2, 3]))


@settings(max_examples=200)
@given(dst=SIDE, src=SIDE)
def test_a_copy_is_made_and_refused_alike(dst, src):
    fixed = np.zeros(9, "int32")
    fixed.flags.writeable = False
    stream, far = HOST.stream(), cb.Device("host:1")
    kinds = [HOST.empty(9, "int32"), HOST.empty(9, "float32"), HOST.wrap(fixed), far.pinned(9, "int32")]
    kinds += [kinds[0], HOST.pinned(9, "int32"), HOST.pinned(9, "int32")]
    sides = [kinds[kind][start : start + count] for kind, start, count in (dst, src)]
    quick, reference = (
        outcome(method, "copy", stream, *sides) for method in (cb.Stream.copy, python_methods["Stream.copy"])
    )
    if all(side.pinned for side in sides) and isinstance(reference[0], list):  # by way of new memory
        quick, reference = len(quick[0]), len(reference[0])
    assert quick == reference


@pytest.mark.parametrize(
    "array",
    [
        np.arange(4, dtype="int32"),
        np.arange(4, dtype="int32").reshape(2, 2).T,
        np.arange(8, dtype="int32")[::2],
        np.arange(4, dtype=">i4"),
        np.arange(4, dtype="float32"),
        np.arange(2, dtype="int64"),
        np.arange(5, dtype="int32"),
    ],
)
def test_a_small_upload_is_made_and_refused_alike(device, stream, array):
    def result(method):
        buffer = stream.upload(np.full(4, -1, "int32"))
        try:
            method(stream, buffer, array)
        except (TypeError, ValueError) as error:
            return str(error)
        return stream.download(buffer).tolist()

    assert result(cb.Stream.copy) == result(python_methods["Stream.copy"])


def test_an_object_that_was_never_initialized_is_an_error_and_no_crash(stream):
    blank = {kind: kind.__new__(kind) for kind in (cb.Stream, cb.Event, cb.Buffer, cb.Kernel)}
    for use in (
        blank[cb.Stream].done,
        blank[cb.Event].done,
        lambda: stream.wait(blank[cb.Event]),
        lambda: stream.copy(blank[cb.Buffer], blank[cb.Buffer]),
        lambda: stream.launch(blank[cb.Kernel], 1, 1),
    ):
        with pytest.raises(AttributeError):
            use()


def test_shortcuts_keep_no_references(device, stream):
    array, scale = np.ones(4, "float32"), 12.5
    x, y, event = stream.upload(array), device.pinned(4, "float32"), stream.record()
    watched = [array, scale, x, x._block, y._block, event, event._resource, stream._resource, AXPY._program]

    def counts():
        for _ in range(5):
            (
                stream.copy(x, array),
                stream.copy(y, x),
                axpy(stream, x, y, scale),
                stream.copy(y, x, timeout=scale),
            )
            stream.record(event), stream.wait(event), event.done(), x[1:]
            with pytest.raises(TypeError):
                stream.launch(AXPY, 1, 1, x, y, scale, scale)
        stream.synchronize()
        return [sys.getrefcount(each) for each in watched]

    assert counts() == counts()


class Watcher:
    timeout = 60

    def check(self, operation, waited):
        return True


@pytest.mark.parametrize("owners", [[0] * 130, [0, 0, 1, 1, 0, 0]], ids=["one watcher", "two"])
def test_a_watch_is_the_same_either_way(device, owners):
    def history(extend):
        watchers, states = [Watcher(), Watcher()], []
        with device.stream() as stream, Gate(device) as gate:
            gate.stall(stream)
            lane = stream._lane
            trails = [lane.trail_of(each) for each in watchers]
            for number, owner in enumerate(owners):
                extend(lane, trails[owner], lane.event_for(trails[owner]), watchers[owner], f"call {number}")
                states += [
                    (trails.index(each.trail), watchers.index(each.watcher), each.number, *each[3:])
                    for each in lane.watches.values()
                ]
            pending = [[(number, entry[1]) for number, entry in each._pending.items()] for each in trails]
            assert not trails[0].reach(trails[0].issued, 0)
            gate.open()
            stream.synchronize()
        return states, pending, [(each.succeeded, len(each.spare_events)) for each in trails]

    assert history(Lane.extend) == history(python_methods["Lane.extend"])


def test_no_half_made_watch_is_in_sight_while_the_event_is_recorded(stream):
    lane, watcher, seen = stream._lane, Watcher(), []
    trail, calls = lane.trail_of(watcher), lane.calls

    def record(keys):
        seen.extend(each for each in gc.get_objects() if type(each) is Watch)  # as a memory monitor would
        return calls.record(keys)

    lane.calls = calls._replace(record=record)
    for number in (1, 2):
        lane.extend(trail, lane.event_for(trail), watcher, "call")
        assert lane.watches == {trail: (trail, number, watcher, "call", False)}
    lane.calls = calls
    assert seen
    stream.synchronize()


def test_a_lone_watchers_later_calls_take_the_shortcut_and_leave_no_references(stream):
    lane, watcher, operation = stream._lane, Watcher(), f"call on {stream}"
    trail = lane.trail_of(watcher)

    def extend():
        lane.extend(trail, lane.event_for(trail), watcher, operation)

    def counts():
        assert [python_frames_of(extend) for _ in range(3)] == [{"Lane.extend"}, set(), set()]
        stream.synchronize()
        return [sys.getrefcount(each) for each in (trail, watcher, operation, lane._lock)]

    assert counts() == counts()


@given(
    st.lists(
        st.tuples(st.sampled_from(["work", "record", "wait", "settle"]), *[st.integers(0, 2)] * 2),
        max_size=25,
    )
)
def test_watches_travel_alike_either_way(program):
    class Sound:
        timeout, failed = 60, False

        def check(self, operation, waited):
            return True

    def outcome_of(record, wait):
        streams, events = [HOST.stream() for _ in range(3)], [HOST.event() for _ in range(3)]
        watchers, seen = [Sound(), Sound(), Sound()], []
        for number, (action, first, second) in enumerate(program):
            stream = streams[first]
            if action == "work":
                stream._enqueue(lambda _: None, (), watchers={watchers[second]: str(number)})
            elif action == "settle":
                stream.synchronize()
            else:
                (record if action == "record" else wait)(stream, events[second])
            everything = [each._lane.watches for each in streams] + [each._watches or {} for each in events]
            seen.append([{it.operation for it in each.values() if not it.succeeded} for each in everything])
            assert not any(each._plain and each._watches for each in events)
        return seen

    quick = outcome_of(cb.Stream.record, cb.Stream.wait)
    assert quick == outcome_of(python_methods["Stream.record"], python_methods["Stream.wait"])
