import asyncio
import concurrent.futures
import sys
import threading

import pytest

import cudabind as cb
from cudabind.core.futures import THREAD_NAME
from support.gate import Gate
from support.running import GLANCE, PATIENCE, all_succeed, run_python


def is_pending(future):
    return bool(concurrent.futures.wait([future], GLANCE).not_done)


def test_a_future_completes_after_the_work_on_the_completion_thread(device, stream, gate):
    flag, seen = device.pinned(1, "int32"), concurrent.futures.Future()
    flag.numpy()[0] = 0
    gate.stall(stream)
    stream.fill(flag, 7)
    future = stream.record().future()
    future.add_done_callback(lambda _: seen.set_result((threading.current_thread().name, flag.numpy()[0])))
    assert is_pending(future)
    gate.open()
    assert seen.result(PATIENCE) == (THREAD_NAME, 7)
    assert future.result() is None


def test_an_event_that_is_done_or_was_never_recorded_gives_a_finished_future(device, stream):
    event = stream.record()
    event.synchronize()
    event.close()  # its handle goes to the next event
    assert device.event().future().done()
    event = stream.record()
    event.synchronize()
    assert event.future().done()


def test_a_new_event_does_not_inherit_an_old_ones_recording(device, stream, other, gate):
    gate.stall(stream)
    stream.record().close()
    fresh = device.event()
    assert fresh.done()
    other.wait(fresh)
    other.synchronize(5)


def test_a_future_keeps_its_recording_when_the_event_is_recorded_again(device, stream, other, gate):
    gate.stall(stream)
    event = stream.record(stream.record())
    stalled = event.future()
    other.record(event).future().result(PATIENCE)
    event.close()
    assert is_pending(stalled)
    gate.open()
    stalled.result(PATIENCE)


def test_a_stalled_future_does_not_hold_up_later_ones(device, stream, other, gate):
    with Gate(device) as second:
        gate.stall(stream)
        second.stall(other)
        stalled, later = stream.record().future(), [other.record().future() for _ in range(300)]
    assert not concurrent.futures.wait(later, PATIENCE).not_done
    assert not stalled.done()
    gate.open()
    stalled.result(PATIENCE)


def test_cancelling_and_a_callback_that_raises_harm_no_other_future(stream, gate):
    gate.stall(stream)
    cancelled, rude, plain = (stream.record().future() for _ in range(3))
    assert cancelled.cancel()
    rude.add_done_callback(lambda _: sys.exit())
    gate.open()
    plain.result(PATIENCE)
    assert not concurrent.futures.wait([cancelled, rude], PATIENCE).not_done


def test_an_event_can_be_awaited_while_the_loop_goes_on(stream, gate):
    async def main():
        gate.stall(stream)
        event = stream.record()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(event, GLANCE)
        asyncio.get_running_loop().call_soon(gate.open)
        await event
        return event.done()

    assert asyncio.run(main())


def test_a_future_reports_an_aborted_collective(team, gate):
    comms = cb.Comm.init_all(team(2))
    streams = [comm.device.stream() for comm in comms]
    buffers = [comm.device.zeros(1, "int32") for comm in comms]
    gate.stall(streams[1])
    all_succeed(lambda rank: comms[rank].all_reduce(buffers[rank], stream=streams[rank]), range(2))
    future = streams[0].record().future()
    comms[1].abort()
    assert isinstance(future.exception(PATIENCE), cb.Aborted)
    gate.open()


@pytest.mark.only("host")
def test_a_future_reports_failed_work(stream, gate):
    gate.stall(stream)
    stream.submit(lambda: 1 / 0)
    future = stream.record().future()
    gate.open()
    assert isinstance(future.exception(PATIENCE).__cause__, ZeroDivisionError)


def test_a_captured_or_closed_event_has_no_future(stream):
    with stream.capture():
        event = stream.record()
    with pytest.raises(cb.CaptureError):
        event.future()
    event.close()
    with pytest.raises(cb.Closed):
        event.future()


def test_there_is_one_thread_which_starts_late_and_sleeps_when_idle(device):
    code = """
        import sys, threading, time
        import cudabind as cb
        from support.gate import Gate
        def threads():
            return [thread for thread in threading.enumerate() if thread.name == "cudabind completion"]
        def wakeups(thread):
            return [line for line in open(f"/proc/self/task/{thread.native_id}/status") if "ctxt" in line]
        stream = cb.Device(sys.argv[1]).stream()
        print(len(threads()))
        with Gate(stream.device) as gate:
            gate.stall(stream)
            futures = [stream.record().future() for _ in range(5)]
        [future.result(30) for future in futures]
        (thread,) = threads()
        for attempt in range(20):  # the first look may come before it has gone to sleep
            before = wakeups(thread)
            time.sleep(0.2)
            if wakeups(thread) == before:
                print("asleep")
                break
    """
    assert run_python(code, device).split() == ["0", "asleep"]


@pytest.mark.only("host")
def test_a_late_exit_handler_gets_an_error_and_does_not_hang():
    code = """
        import atexit, threading
        def late():
            print([type(future.exception(30)).__name__ for future in (early, event.future())])
            opened.set()
        import cudabind
        from cudabind.core import futures as completion
        atexit.register(late)
        atexit.register(completion._completer.stop)
        stream, opened = cudabind.Device("host").stream(), threading.Event()
        stream.submit(opened.wait)
        event = stream.record()
        early = event.future()
    """
    assert run_python(code) == "['Error', 'Error']"


def test_a_callback_that_waits_for_another_future_raises_and_does_not_hang(device, stream, other, gate):
    seen = concurrent.futures.Future()

    def wait_for_later(_):
        try:
            later.result()
        except cb.Error as error:
            seen.set_result(str(error))

    with Gate(device) as second:
        gate.stall(stream)
        second.stall(other)
        later = other.record().future()
        stream.record().future().add_done_callback(wait_for_later)
        gate.open()
        assert "cannot wait for another event's future" in seen.result(PATIENCE)
    later.result(PATIENCE)
