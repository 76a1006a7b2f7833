"""A prepared sequence does what its single calls would."""

import gc
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cudabind as cb
from cudabind import train
from support.checking import checking
from support.gate import Gate
from support.kernels import AXPY, axpy
from support.ledger import live_bytes
from support.running import GLANCE, PATIENCE
from support.sharing import SGD, Layered, resident

CALLS = st.tuples(
    st.sampled_from(["fill", "copy", "axpy", "replay"]), st.permutations(range(3)), st.booleans()
)


@given(st.lists(st.lists(CALLS, max_size=5), min_size=1, max_size=3), st.integers(1, 3))
def test_random_sequences_across_streams_match_numpy(device, stream, other, programs, times):
    expected = np.arange(12, dtype="float32").reshape(3, 4)
    rows, baton, graphs = stream.upload(expected), device.event(), []
    AXPY.load(device)
    for row in rows:
        with stream.capture() as graph:
            axpy(stream, row, rows[0 if row.ptr != rows.ptr else 1], -1)
        graphs.append(graph)
    stream.record(baton)

    def enqueue(calls):
        for kind, (dst, src, _), elsewhere in calls:
            on = other if elsewhere else stream
            on.wait(baton)
            {
                "fill": lambda on, dst, src: on.fill(rows[dst], src + 0.5),
                "copy": lambda on, dst, src: on.copy(rows[dst], rows[src]),
                "axpy": lambda on, dst, src: axpy(on, rows[dst], rows[src], 2),
                "replay": lambda on, dst, src: on.replay(graphs[dst]),
            }[kind](on, dst, src)
            on.record(baton)

    first, *others = (cb.PreparedSequence(enqueue, calls) for calls in programs)
    for _ in range(times):
        first.enqueue(*others, poll=[baton])
    for kind, (dst, src, _), _ in [call for calls in programs for call in calls] * (1 + times):
        expected[dst] = {
            "fill": src + 0.5,
            "copy": expected[src],
            "axpy": expected[dst] + 2 * expected[src],
            "replay": expected[dst] - expected[int(not dst)],
        }[kind]
    stream.wait(baton)
    np.testing.assert_array_equal(stream.download(rows), expected)


def test_it_reads_pinned_memory_anew_and_can_be_joined(device, stream):
    pinned, total, value = device.pinned(1, "float32"), device.zeros(1, "float32"), device.empty(1, "float32")
    pinned.numpy()[0] = 1
    both = cb.PreparedSequence(stream.copy, value, pinned)
    both.extend(cb.PreparedSequence(axpy, stream, total, value))
    for number in (10, 100):
        stream.synchronize()
        pinned.numpy()[0] = number
        both.enqueue()
    assert (len(both), stream.download(total)[0]) == (2, 111)
    both.clear()
    both.enqueue()
    assert (len(both), stream.download(total)[0]) == (0, 111)


def test_library_calls_and_submitted_functions_are_made_again(device, stream):
    noise, twice, ran = device.empty((2, 2), "float32"), device.zeros((2, 2), "float32"), []
    identity, elsewhere = stream.upload(np.eye(2, dtype="float32")), device.empty((2, 2), "float32")
    with cb.Random(stream, 1) as random, cb.Random(stream, 1) as same, cb.Blas(stream) as blas:

        def work():
            random.uniform(noise)
            blas.gemm(noise, identity, twice, alpha=2, beta=1)
            stream.submit(ran.append, True)

        sequence = cb.PreparedSequence(work)
        blas.gemm(noise, identity, elsewhere, alpha=7)
        sequence.enqueue()
        draws = [same.uniform(elsewhere) or stream.download(elsewhere) for _ in range(2)]
    np.testing.assert_allclose(stream.download(twice), 2 * sum(draws), rtol=1e-6)
    assert ran == [True, True]


def test_operands_outlive_their_buffers_and_pending_work_its_sequence(device, stream, gate):
    before = live_bytes(device)[0]
    source, target = device.zeros(1024, "uint8"), device.pinned(1024, "uint8")
    sequence = cb.PreparedSequence(lambda: [stream.copy(target, source), stream.fill(source, 5)])
    stream.synchronize()
    source.close()
    gate.stall(stream)
    sequence.enqueue()
    del sequence
    assert live_bytes(device)[0] == before + 1024
    gate.open()
    stream.synchronize()
    assert (live_bytes(device)[0], set(target.numpy())) == (before, {5})


@pytest.mark.parametrize("closed", ["stream", "event", "graph", "workspace"])
@pytest.mark.parametrize("with_python", [False, True])
def test_nothing_is_enqueued_if_anything_has_ended(device, stream, other, closed, with_python):
    count, one, event = device.zeros(1, "float32"), stream.upload(np.ones(1, "float32")), device.event()
    with other.capture() as graph:
        other.fill(device.empty(1, "int32"), 0)

    def work(scratch):
        axpy(stream, count, one)
        if with_python:
            stream.submit(len, ())
        stream.fill(scratch, 0)
        other.replay(graph)
        other.record(event)

    with cb.Workspace(device, stream=stream) as workspace:
        sequence = cb.PreparedSequence(
            work, (workspace if closed == "workspace" else device).empty(1, "int32")
        )
    {"stream": other, "event": event, "graph": graph, "workspace": workspace}[closed].close()
    with pytest.raises(cb.Closed):
        sequence.enqueue()
    assert stream.download(count)[0] == 1


@pytest.mark.parametrize("replayed", [False, True])
def test_an_operand_that_ends_after_a_repeat_is_refused(device, stream, unobserved, replayed):
    with cb.Workspace(device, stream=stream) as workspace:
        scratch = workspace.empty(1, "int32")
        with stream.capture() as graph:
            stream.fill(scratch, 0)
        sequence = cb.PreparedSequence(*((stream.replay, graph) if replayed else (stream.fill, scratch, 0)))
        sequence.enqueue()
    with pytest.raises(cb.Closed):
        sequence.enqueue()


@pytest.mark.parametrize("call", ["gemm", "uniform", "normal"])
@pytest.mark.parametrize("ended", ["library", "operand"])
def test_nothing_is_enqueued_if_a_library_call_cannot_be_made_again(device, stream, call, ended):
    count, one = device.zeros(1, "float32"), stream.upload(np.ones((1, 1), "float32"))
    library = cb.Blas(stream) if call == "gemm" else cb.Random(stream, 1)

    def work(out):
        axpy(stream, count, one)
        getattr(library, call)(*[one, one] * (call == "gemm"), out)

    with cb.Workspace(device, stream=stream) as workspace:
        sequence = cb.PreparedSequence(
            work, (workspace if ended == "operand" else device).empty((1, 1), "float32")
        )
    if ended == "library":
        library.close()
    with pytest.raises(cb.Closed):
        sequence.enqueue()
    assert stream.download(count)[0] == 1


def test_what_cannot_be_repeated_is_refused_by_name(device, stream):
    buffer, event, kept = device.zeros(1, "float32"), stream.record(), cb.PreparedSequence()
    solver = train.Solver(Layered(stream), resident(stream), SGD, stream=stream)
    for cause, call in [
        ("a wait by the host", stream.synchronize),
        ("a wait by the host", event.synchronize),
        ("a wait by the host", device.synchronize),
        ("a host array", lambda: stream.download(buffer)),
        ("a host array", lambda: stream.copy(buffer, np.ones(1, "float32"))),
        ("a capture", lambda: stream.capture().__enter__()),
        ("a Transferer", cb.Transferer(stream).compute_after_upload),
        ("a solver use,", solver.step),
        ("a solver use,", kept.enqueue),
        ("a solver use,", lambda: cb.PreparedSequence(print)),
    ]:
        with pytest.raises(cb.CaptureError, match=f"{cause} cannot be in a prepared sequence"):
            cb.PreparedSequence(call)
    assert stream.download(buffer)[0] == 0


def test_it_cannot_be_captured_and_takes_only_its_own_kinds(device, stream):
    sequence = cb.PreparedSequence(stream.fill, device.empty(1, "int32"), 1)
    with stream.capture(), pytest.raises(cb.CaptureError, match="cannot be captured"):
        sequence.enqueue()
    with pytest.raises(TypeError, match="takes PreparedSequences, not Stream"):
        sequence.enqueue(stream)
    with pytest.raises(TypeError, match="takes Events, not Stream"):
        sequence.enqueue(poll=[stream])
    with pytest.raises(TypeError, match="poll takes Events, not NoneType"):
        sequence.enqueue(poll=None)
    for work in (None, lambda: (yield)):
        with pytest.raises(TypeError, match="a PreparedSequence takes a"):
            cb.PreparedSequence(work)
    with sequence:
        sequence.enqueue(poll=stream.record())
    with pytest.raises(cb.Closed):
        cb.PreparedSequence().enqueue(sequence)


def test_other_threads_calls_are_not_kept(device, stream, other):
    def work():
        thread = threading.Thread(target=other.upload, args=(np.ones(1),))
        thread.start()
        thread.join(PATIENCE)
        stream.record()

    assert len(cb.PreparedSequence(work)) == 1


@pytest.mark.parametrize("by", ["record", "sequence", "mark"])
def test_a_polled_event_is_pending_again_once_it_is_recorded(device, stream, gate, by):
    with stream.capture() as graph:
        stream.fill(device.empty(1, "int32"), 0)
        mark = stream.mark()
    event = mark if by == "mark" else device.event()
    record = (lambda: stream.replay(graph)) if by == "mark" else (lambda: stream.record(event))
    sequence = cb.PreparedSequence(record)
    stream.synchronize()
    cb.PreparedSequence().enqueue(poll=[event])
    assert event.done()
    gate.stall(stream)
    record() if by == "record" else sequence.enqueue(poll=[event])
    assert not event.done()


def test_a_future_keeps_the_recording_that_it_was_made_for(device, stream, other, gate):
    event = device.event()
    again = cb.PreparedSequence(other.record, event)
    gate.stall(stream)
    future = stream.record(event).future()
    again.enqueue()
    event.synchronize(PATIENCE)
    with pytest.raises(TimeoutError):
        future.result(GLANCE)
    gate.open()
    future.result(PATIENCE)


def test_the_race_checker_sees_each_operation(device, stream, other):
    with checking(True):
        buffer = device.zeros(1, "int32")
        sequence = cb.PreparedSequence(stream.fill, buffer, 1)
        with cb.unchecked():
            on_purpose = cb.PreparedSequence(stream.fill, buffer, 1)
        stream.synchronize()
        other.fill(buffer, 2)
        on_purpose.enqueue()
        with pytest.raises(cb.RaceError, match="fill"):
            sequence.enqueue()


def test_one_in_a_cycle_is_collected(stream):
    holder = []
    holder.append(cb.PreparedSequence(stream.submit, len, holder))
    stream.synchronize()
    sequence = weakref.ref(holder[0])
    del holder
    gc.collect()
    assert sequence() is None


@pytest.mark.parametrize("kind", ["pinned", "registered"])
def test_an_upload_waits_for_work_that_writes_the_arrays_memory_and_for_no_other(device, stream, gate, kind):
    whole = device.pinned(8, "int32") if kind == "pinned" else device.register(np.zeros(8, "int32"))
    array, target = whole.numpy(), device.empty(2, "int32")
    array[:] = 1
    stream.fill(whole[:2], 2)
    stream.synchronize()
    stream.upload(array[:2])  # which allocates
    gate.stall(stream)
    stream.copy(target, whole[:2])
    stream.fill(whole[2:4], 3)
    stream.fill(whole[6:], 4)
    stream.copy(target, array[:2])
    stream.copy(target, array[4:6])
    for written in (array[2:4], array[::6], array[6:]):
        with pytest.raises(cb.Timeout):
            stream.copy(target, written, timeout=0.01)
    gate.open()
    assert stream.download(stream.upload(array)).tolist() == [2, 2, 3, 3, 1, 1, 4, 4]


PLACES = st.lists(st.integers(0, 6), max_size=12)


@given(PLACES, PLACES)
def test_an_upload_waits_just_for_the_places_with_a_pending_write(device, stream, finished, pending):
    pinned, target = device.pinned((7, 2), "int32"), device.empty(2, "int32")
    stream.copy(target, (array := pinned.numpy())[0])  # which allocates
    for place in finished:
        stream.fill(pinned[place], 1)
    stream.record().synchronize()
    with Gate(device) as gate:
        gate.stall(stream)
        for place in pending:
            stream.fill(pinned[place], 2)
        waiting = set()
        for place, row in enumerate(array):
            try:
                stream.copy(target, row, timeout=0.001)
            except cb.Timeout:
                waiting.add(place)
        gate.open()
        stream.synchronize()
    assert waiting == set(pending)


def test_an_upload_also_waits_for_another_streams_write(device, stream, other, gate, unobserved):
    pinned, target = device.pinned(2, "int32"), device.empty(2, "int32")
    array = pinned.numpy()
    gate.stall(other)
    other.fill(pinned, 7)
    with pytest.raises(cb.Timeout):
        stream.copy(target, array, timeout=0.01)
    gate.open()
    assert stream.download(stream.upload(array)).tolist() == [7, 7]


@pytest.mark.parametrize("repeated", [False, True])
def test_an_upload_does_not_wait_for_a_write_that_an_event_has_shown_finished(device, stream, gate, repeated):
    pinned, target, written = device.pinned(2, "int32"), device.empty(2, "int32"), device.event()
    stream.copy(target, array := pinned.numpy())  # which allocates
    sequence = cb.PreparedSequence(lambda: [stream.fill(pinned, 7), stream.record(written)])
    if repeated:
        sequence.enqueue()
    gate.stall(stream)
    written.synchronize()
    stream.copy(target, array, timeout=0.01)
    gate.open()
    assert stream.download(target).tolist() == [7, 7]
