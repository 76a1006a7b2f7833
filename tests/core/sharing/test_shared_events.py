"""Events between processes."""

import asyncio
import os
import pickle
import threading

import numpy as np
import pytest

import cudabind as cb
from cudabind._backends.cuda import driver
from support.gate import Gate
from support.internals import state_of
from support.running import GLANCE, PATIENCE


def stalled_fill(it):
    """The owner's stream fills a buffer and records, once its gate is opened."""
    it.gate, it.event = Gate(it.device), it.device.event(shareable=True)
    it.buffer = it.device.zeros(1000, "int32", shareable=True)
    handles = it.buffer.share(), it.event.share()
    it.gate.stall(it.stream)
    it.stream.fill(it.buffer, 7)
    it.stream.record(it.event)
    return handles


def test_a_stream_and_the_host_wait_for_another_processs_work(device, stream, peer):
    copy = device.empty(1000, "int32")
    buffer, event = device.open_shared(peer(stalled_fill))
    stream.wait(event)
    stream.copy(copy, buffer)
    future = event.future()
    with pytest.raises(cb.Timeout):
        stream.synchronize(GLANCE)
    with pytest.raises(cb.Timeout):
        event.synchronize(GLANCE)
    assert not event.done()
    assert not future.done()
    peer(lambda it: it.gate.open())
    assert (stream.download(copy, PATIENCE) == 7).all()
    future.result(PATIENCE)

    async def awaiting():
        await event

    asyncio.run(awaiting())
    assert event.done()


def test_two_processes_take_turns_on_the_device_alone(device, stream, gate, peer):
    """Each copies the other's latest element to the next, and all of it is enqueued before any runs."""
    turns, ours = 20, device.event(shareable=True)
    chain = device.zeros(2 * turns + 1, "int32", shareable=True)

    def begin(it, handles):
        it.chain, it.theirs = it.device.open_shared(handles)
        it.ours = it.device.event(shareable=True)
        return it.ours.share()

    def take_turn(it, at):
        it.stream.wait(it.theirs)
        it.stream.copy(it.chain[at + 1], it.chain[at])
        it.stream.record(it.ours)

    theirs = device.open_shared(peer(begin, [chain.share(), ours.share()]))
    assert theirs.done()  # as an event that was never recorded is
    gate.stall(stream)
    stream.fill(chain[0], 9)
    for at in range(0, 2 * turns, 2):
        stream.copy(chain[at + 1], chain[at])
        stream.record(ours)
        peer(take_turn, at + 1)
        stream.wait(theirs)
    gate.open()
    assert (stream.download(chain, PATIENCE) == 9).all()


def test_a_quicker_stream_does_not_end_the_wait_for_an_earlier_recording(device, stream, peer):
    _, event = device.open_shared(peer(stalled_fill))
    stream.wait(event)
    peer(lambda it: it.device.stream().record(it.event) and None)
    with pytest.raises(cb.Timeout):
        stream.synchronize(GLANCE)
    peer(lambda it: it.gate.open())
    stream.synchronize(PATIENCE)
    event.synchronize(PATIENCE)


@pytest.mark.parametrize("child", [False, pytest.param(True, marks=pytest.mark.only("host"))])
def test_the_waits_for_a_dead_process_end_and_the_stream_goes_on(device, stream, other, victim, child):
    _, event = device.open_shared(victim(stalled_fill))
    if child:  # as a DataLoader's worker, which may outlive it
        victim(lambda it: os.fork() or (os.read(0, 1), os._exit(0)))
    stream.wait(event)
    other.wait(stream)
    future = event.future()
    victim.kill()
    assert state_of(device).poll_stream(stream.handle, PATIENCE)  # as another framework waits, unchecked
    cause = f"event of process {victim.process.pid} cannot finish: that process has exited"
    for wait in (stream.synchronize, other.synchronize, event.synchronize, future.result):
        with pytest.raises(cb.Aborted, match=cause):
            wait(PATIENCE)
    with pytest.raises(cb.Aborted, match=cause):
        stream.wait(event)
    assert stream.download(stream.upload([5]), PATIENCE) == 5


def test_a_recording_that_finished_stands_after_its_owner_has_died(device, stream, gate, victim):
    buffer, event = device.open_shared(victim(stalled_fill))
    gate.stall(stream)
    stream.wait(event)
    victim(lambda it: it.gate.open() or it.stream.synchronize())
    victim.kill()
    gate.open()
    assert (stream.download(buffer, PATIENCE) == 7).all()
    assert event.done()


@pytest.mark.only("host")
def test_the_waits_end_when_the_owners_stream_fails(device, stream, peer):
    def failing(it):
        it.event, it.go = it.device.event(shareable=True), threading.Event()
        it.stream.submit(lambda go: 1 / (not go.wait(PATIENCE)), it.go)
        it.stream.record(it.event)
        return it.event.share()

    stream.wait(device.open_shared(peer(failing)))
    peer(lambda it: it.go.set())
    with pytest.raises(cb.Aborted, match="its work has failed"):
        stream.synchronize(PATIENCE)
    with pytest.raises(cb.Aborted, match="make a new one"):
        peer(lambda it: it.device.stream().record(it.event))


def test_closing_either_side_leaves_an_enqueued_wait_as_it_is(device, stream, peer):
    handles = peer(stalled_fill)
    buffer, event = device.open_shared(handles)
    stream.wait(event)
    event.close()
    peer(lambda it: it.event.close())
    device.memory()
    assert not stream.done()
    with pytest.raises(cb.Closed):
        event.done()
    peer(lambda it: it.gate.open())
    assert (stream.download(buffer, PATIENCE) == 7).all()
    peer(lambda it: it.device.trim())
    with pytest.raises(cb.Closed, match="stale"):
        device.open_shared(handles[1])


def test_a_prepared_sequence_records_and_waits_anew(device, stream, peer):
    def prepare(it):
        it.gate, it.event = Gate(it.device), it.device.event(shareable=True)
        it.sequence = cb.PreparedSequence(it.stream.record, it.event)
        return it.event.share()

    waiting = cb.PreparedSequence(stream.wait, device.open_shared(peer(prepare)))
    stream.synchronize(PATIENCE)
    peer(lambda it: it.gate.stall(it.stream) or it.sequence.enqueue())
    waiting.enqueue()
    with pytest.raises(cb.Timeout):
        stream.synchronize(GLANCE)
    peer(lambda it: it.gate.open())
    stream.synchronize(PATIENCE)


def test_what_a_shared_event_cannot_do_is_refused(device, stream, peer):
    def make(it):
        it.event = it.device.event(shareable=True)
        return it.event.share()

    own, theirs = device.event(shareable=True), device.open_shared(peer(make))
    assert device.open_shared(own.share()) is own
    with pytest.raises(ValueError, match=r"device.event\(shareable=True\)"):
        device.event().share()
    with pytest.raises(TypeError, match="not SharedEvent"):
        stream.record(theirs)
    with pytest.raises(TypeError, match="pass on the handle"):
        pickle.dumps(theirs)
    for call, event in [(stream.record, own), (stream.wait, theirs)]:
        with pytest.raises(cb.CaptureError, match="cannot be captured"), stream.capture():
            call(event)
    np.testing.assert_array_equal(stream.download(stream.upload([1])), [1])


def test_only_the_stream_behind_the_lost_recording_fails(device, stream, other, gate, victim):
    _, event = device.open_shared(victim(stalled_fill))
    gate.stall(stream)
    stream.wait(event)
    victim(lambda it: it.gate.open() or it.stream.synchronize() or it.gate.shut())
    victim(lambda it: it.gate.stall(it.stream) or (it.stream.record(it.event) and None))
    other.wait(event)
    victim.kill()
    with pytest.raises(cb.Aborted):
        other.synchronize(PATIENCE)
    gate.open()
    stream.synchronize(PATIENCE)


@pytest.mark.only("cuda")
def test_the_waits_end_when_the_owner_hears_of_a_fault(device, stream, victim):
    stream.wait(device.open_shared(victim(stalled_fill))[1])
    with pytest.raises(cb.CudaError):
        victim(lambda it: driver.fail("cuStreamQuery", 700))
    with pytest.raises(cb.Aborted, match="its work has failed"):
        stream.synchronize(PATIENCE)
