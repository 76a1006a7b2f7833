"""Runs into a kernel that faults, and lets the error end the program. Usage: faulting.py CASE DRIVER"""

import atexit
import faulthandler
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor


def running():
    return sorted(each.name for each in threading.enumerate() if each.name.startswith("cudabind"))


# Registered before cudabind's own handlers, and so run after them.
atexit.register(lambda: print("threads at exit:", running()))
faulthandler.dump_traceback_later(45, exit=True)

import numpy as np  # noqa: E402

import cudabind as cb  # noqa: E402
from cudabind import train  # noqa: E402
from cudabind._backends.cuda import driver  # noqa: E402
from cudabind._native import lib  # noqa: E402
from cudabind.core.futures import THREAD_NAME  # noqa: E402

PATIENCE = 20
STEP = 25  # by when a solver replays graphs


def _stray(count, held, at):
    while held[0]:
        time.sleep(0.001)
    count += 1
    if count[0] == at:
        raise RuntimeError


STRAY = cb.Kernel(
    """
    __global__ void stray(long long* count, const volatile int* held, long long at) {
        for (long long start = clock64(); *held && clock64() - start < 20000000000LL;) {}
        if (++*count == at) *(volatile int*)(at * 8) = 1;
    }
    """,
    twin=_stray,
)


class Fuse:
    """Faults at its launch number `at`, or with 0 never. While it is held, its kernel waits."""

    def __init__(self, stream, at=1, held=False):
        self._stream, self._at, device = stream, at, stream.device
        self._count, self._held = device.zeros(1, "int64", stream), device.pinned(1, "int32")
        self._flag = self._held.numpy()
        self._flag[0] = held
        STRAY.load(device)

    def launch(self):
        self._stream.launch(STRAY, 1, 1, self._count, self._held, self._at)

    def let_go(self):
        self._flag[0] = 0


class Model:
    replayable = True

    def __init__(self, stream, at):
        self.parameters = train.Parameters(stream.device, {"w": 100})
        self._loss, self._fuse = stream.device.zeros(1, "float32", stream), Fuse(stream, at)

    def forward_backward(self, stream, batch):
        stream.fill(self.parameters.grad("w"), 1)
        self._fuse.launch()
        return self._loss


def error_of(call, *args):
    try:
        call(*args)
    except cb.Error as error:
        return error
    raise AssertionError(f"{call} did not raise")


def require_same(first, *others):
    for other in others:
        assert (type(other), other.args) == (type(first), first.args), f"{other!r} came after {first!r}"


def wait_behind_its_back(stream):
    """As another framework would, so that cudabind has yet to hear of the fault."""
    while driver.bindings().cuStreamQuery(stream.handle)[0] == lib.CB_NOT_READY:
        time.sleep(0.001)


def source(seed=0):
    """Too large to be loaded on the consumer's thread."""
    return train.ArraySource((np.zeros((64, 64, 64), "uint8"),), 32, shuffle=True, seed=seed)


def plain(device):
    with (
        device.stream() as stream,
        device.stream() as other,
        device.event() as event,
        device.empty(64 << 20, "uint8"),  # too large for the cache
        device.register(np.zeros(1 << 16)),
        cb.Workspace(device, 1 << 10) as workspace,
    ):
        small, fuse = workspace.empty(4, "int8"), Fuse(stream)
        with stream.capture() as graph:
            stream.fill(small, 0)
        with graph:
            fuse.launch()
            first = error_of(stream.synchronize)
            later = [other.synchronize, device.synchronize, device.trim, device.stream, fuse.launch]
            require_same(first, *map(error_of, later), error_of(other.record, event))
            stream.download(small)


def cleaning_up(device):
    with device.stream() as stream:
        try:
            Fuse(stream).launch()
            stream.synchronize()
        finally:
            stream.record()


def libraries(device):
    with device.stream() as stream, cb.Blas(stream) as blas, cb.Random(stream, 0) as random:
        x, y = (device.zeros((8, 8), "float32", stream) for _ in range(2))
        blas.gemm(x, x, y)
        random.normal(x)
        Fuse(stream).launch()
        wait_behind_its_back(stream)
        try:
            blas.gemm(x, x, y)
            stream.synchronize()  # cuBLAS need not notice
        except cb.CudaError as error:
            require_same(error, error_of(random.normal, x))
            raise


def futures(device):
    with device.stream() as stream, device.stream() as other:
        fuse = Fuse(stream, held=True)
        fuse.launch()
        other.wait(stream)
        pending = [each.record().future() for each in (stream, other) for _ in range(10)]
        assert not any(each.done() for each in pending)
        fuse.let_go()
        require_same(*(each.exception(PATIENCE) for each in pending))
        pending[0].result()


def solver(device, graphs=True):
    with (
        tempfile.TemporaryDirectory() as folder,
        device.stream() as stream,
        train.Prefetcher(source(), stream, transform=train.Transform(crop=60), in_place=False) as batches,
        train.Solver(
            Model(stream, STEP), batches, train.SGD(0.1), stream=stream, graphs=graphs,
            callbacks=[train.Snapshots(folder, 10)],
        ) as stepper,
    ):  # fmt: skip
        assert "cudabind prefetch" in running()
        stepper.solve()


def eager_solver(device):
    solver(device, graphs=False)


def workers(device):
    def work(worker):
        stream, fuse = worker.stream, Fuse(worker.stream, STEP * (worker.rank == 1))
        buffer = device.zeros(8, "float32", stream)
        while True:
            fuse.launch()
            worker.comm.all_reduce(buffer, stream=stream)
            stream.synchronize()

    train.run_workers([device] * 3, work)


def meeting(device):
    """The rank that hears of the fault never makes the call that the other is waiting in."""
    waiting, other = cb.Comm.init_all([device] * 2, 2 * PATIENCE)
    with waiting, other, device.stream() as stream, ThreadPoolExecutor(1) as pool:
        fuse, result = Fuse(stream), pool.submit(error_of, waiting.barrier)
        while not waiting._transport.calling:
            time.sleep(0.001)
        fuse.launch()
        require_same(error_of(stream.synchronize), result.result(PATIENCE))
        stream.synchronize()


def fit(device, devices=None):
    def build(worker):
        return Model(worker.stream, STEP * (worker.rank == 1))

    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_iter": 10**9, "callbacks": [train.Snapshots(folder, 10)]}
        train.fit(
            build, lambda worker: source(worker.rank), train.SGD(0.1), devices or [device] * 3, **settings
        )


def nccl(device, captured=False):
    with device.stream() as stream, cb.Comm.init_all([device])[0] as comm:
        assert comm.transport == "nccl"
        x, y = (device.zeros(1 << 10, "float32", stream) for _ in range(2))
        for scale in (0.5, None):  # a first call may wait for the device
            comm.all_reduce(x, out=y, scale=scale, stream=stream)
        stream.synchronize()
        fuse = Fuse(stream, held=True)
        if captured:
            with stream.capture() as graph:
                fuse.launch()
                comm.all_reduce(x, out=y, scale=0.5, stream=stream)
            stream.replay(graph)
        else:
            fuse.launch()
            comm.all_reduce(x, out=y, stream=stream)
        fuse.let_go()
        # Nothing here asks the GPU, so it is for the communicator to notice.
        assert comm._transport.supervisor.wait(PATIENCE)
        require_same(error_of(comm.raise_if_failed), error_of(comm.barrier))
        stream.synchronize()


def captured_nccl(device):
    nccl(device, captured=True)


def idle_nccl(device):
    """It is closed in the usual way, after the error was caught."""
    with device.stream() as stream, cb.Comm.init_all([device])[0] as comm:
        comm.barrier()
        Fuse(stream).launch()
        error = error_of(stream.synchronize)
    raise error


def nccl_hears_first(device):
    with device.stream() as stream, cb.Comm.init_all([device])[0] as comm:
        Fuse(stream).launch()
        wait_behind_its_back(stream)
        comm._transport.note("all_reduce #1", 1)  # ncclUnhandledCudaError, had the fault come during a launch
        comm.raise_if_failed()


def waiting_gpu(device):
    """A sound GPU stands behind the one that faults."""
    with device.stream() as stream, cb.Device("cuda:1").stream() as other:
        fuse = Fuse(stream, held=True)
        fuse.launch()
        other.wait(stream)
        fuse.let_go()
        error_of(stream.synchronize)
        other.synchronize(PATIENCE)
        stream.synchronize()  # should the driver have let it go


def fit_on_two_gpus(device):
    fit(device, cb.devices("cuda", 2))


if __name__ == "__main__":
    if sys.argv[2] == "stand-in":
        from support.stand_in_driver import install

        install()
    try:
        globals()[sys.argv[1]](cb.Device("cuda:0"))
    finally:
        print("raised at", time.monotonic())
        for thread in threading.enumerate():
            if thread.name.startswith("cudabind") and thread.name != THREAD_NAME:  # which sleeps till exit
                thread.join(2)  # told to stop, but not waited for
        print("threads:", [name for name in running() if name != THREAD_NAME])
