"""cudabind leaves the process as it found it."""

import numpy as np
import pytest

import cudabind as cb
from support.kernels import axpy
from support.running import ROOT, all_succeed, output_of, run_python, start_python

PROGRAM = ROOT / "tests/programs/guest.py"


def test_a_forked_child_is_refused_and_frees_nothing(device):
    with start_python(PROGRAM, "fork", device) as process:
        lines = output_of(process).splitlines()
    assert lines == ["not refused: []", "child [1]", "status 0", "parent 499500 499500"]


def test_exit_is_clean_with_copies_futures_and_threads_in_flight(device):
    with start_python(PROGRAM, "leave", device) as process:
        assert process.communicate(timeout=60) == ("end\n", "")
        assert process.returncode == 0


def every_kind_of_call(device):
    """Pauses after each."""
    stream, array = device.stream(), np.ones((4, 4), "float32")
    yield (x := stream.upload(array))
    yield (y := device.zeros((4, 4), "float32"))
    yield stream.copy(device.pinned((4, 4), "float32"), x)
    yield stream.copy(y, device.register(array))
    yield axpy(stream, y, x)
    yield (event := stream.record())
    yield stream.record(event)
    yield stream.wait(event)
    yield event.done()
    yield event.future().result()
    with device.wrap_stream(0) as default:
        yield default.wait(default.record(default.record()))
    yield y.__dlpack__(), y.__cuda_array_interface__
    with cb.Blas(stream) as blas, stream.capture() as graph:
        yield blas.gemm(x, x, y)
    with cb.Random(stream, 0) as random:
        yield random.normal(device.empty(4, "float32"))
    yield stream.replay(graph)
    with cb.Workspace(device, memory="mirrored", stream=stream) as workspace:
        yield workspace.zeros(4, "int8")
    assert (stream.download(y) == 4).all()
    yield stream.done(), device.memory(), device.trim()


@pytest.mark.only("cuda")
@pytest.mark.parametrize("current", ["none", "another"])
def test_the_callers_current_context_is_left_alone(device, current):
    from cuda.bindings import driver

    def work(_):
        options = [None] if driver.CUDA_VERSION >= 13000 else []
        context = int(driver.cuCtxCreate(*options, 0, device.index)[1]) if current == "another" else 0
        assert bool(context) == (current == "another")
        seen = {int(driver.cuCtxGetCurrent()[1]) for _ in every_kind_of_call(device)}
        if context:
            driver.cuCtxDestroy(context)
        return seen == {context}

    assert all_succeed(work, [0]) == [True]


@pytest.mark.only("cuda")
def test_a_context_appears_only_on_a_device_that_is_used():
    code = """
        import numpy as np
        import cudabind as cb
        from cuda.bindings import driver
        from test_guest import every_kind_of_call
        def active():
            return [gpu.index for gpu in cb.devices() if driver.cuDevicePrimaryCtxGetState(gpu.index)[2]]
        last, host = cb.devices()[-1], cb.Device("host").stream()
        host.download(host.device.wrap(host.device.register(np.ones(9))))
        print(active())
        list(every_kind_of_call(last))
        print(active() == [last.index])
    """
    assert run_python(code).split() == ["[]", "True"]
