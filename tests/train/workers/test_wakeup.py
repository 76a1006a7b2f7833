import pytest

from support.running import run_python


@pytest.mark.only("host")
@pytest.mark.parametrize("wait", ["WakeupEvent().wait(0.02)", "backend.poll_stream(stream.handle, 0.02)"])
def test_a_wait_ends_though_a_signals_handler_outlasts_its_timeout(device, wait):
    program = f"""
        import signal, threading, time
        import cudabind as cb
        from cudabind.train.wakeup import WakeupEvent
        stream, released = cb.devices("host")[0].stream(), threading.Event()
        backend = cb._engine.device_state(stream.device).backend
        stream.submit(released.wait)
        signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.03))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        {wait}
        print("ended", released.set())
    """
    assert run_python(program) == "ended None"
