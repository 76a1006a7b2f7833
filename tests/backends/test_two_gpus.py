"""What takes two physical GPUs. Without a GPU it runs on two host devices, and on the stand-in driver."""

import itertools
import sys
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind._backends.cuda import driver
from cudabind._native import ffi, lib
from cudabind.comm.nccl import joining
from cudabind.comm.nccl.transport import NcclTransport
from cudabind.core.copy import strided
from cudabind.core.sharing import foreign_streams
from support.collectives import check_everything
from support.exchange_table import Tabled
from support.gate import Gate
from support.internals import backend_of, state_of
from support.kernels import AXPY, axpy
from support.layouts import Placed, noise
from support.rules import samples
from support.running import GLANCE, PATIENCE, all_succeed, output_of, run_python, start_python
from support.sharing import EXCHANGES, SGD, Layered
from support.stand_in_nccl import REMOTE_ERROR

VALUES = np.arange(100_003, dtype="float32")
THREAD_LOCAL = 1  # a capture mode


@pytest.fixture(scope="module")
def pair(device):
    if device.kind == "cuda" and len(cb.devices()) < 2:
        pytest.skip("needs two physical GPUs")
    devices = cb.devices(device.kind, 2)
    for each in devices:
        AXPY.load(each)
    return devices


@pytest.fixture
def streams(pair):
    with pair[0].stream() as first, pair[1].stream() as second:
        yield first, second


def ready(stream, array):
    buffer = stream.upload(array)
    stream.synchronize(PATIENCE)
    return buffer


def test_views_and_rows_go_between_devices(streams):
    for source, target, mover in itertools.product(streams, repeat=3):
        dst = Placed(target, "device", (5, 70), "int32", order=(1, 0))
        src = Placed(source, "device", (5, 70), "int32", cuts=[(1, 2), (1, 1)], seed=1)
        mover.wait(source), mover.wait(target)
        mover.copy(dst.view, src.view)
        mover.copy_rows(dst.view, src.view, [0, 1], mover.upload([4, 3]))
        mover.copy_many([(dst.view[4], src.view[0])])
        mover.synchronize(PATIENCE)
        dst.model[...] = src.model[[4, 3, 2, 3, 0]]
        assert dst.is_as_its_model()


def test_views_and_rows_of_memory_that_kernels_cannot_address(pair, streams, monkeypatch):
    monkeypatch.setattr(backend_of(pair[0]), "addresses_registered", False)
    monkeypatch.setattr(strided, "launch_over", None)
    stream, values, array = streams[0], noise((4, 6), "int32"), np.zeros((4, 6), "int32")
    with pair[0].register(array) as host:
        src = stream.upload(values)
        stream.copy(host[:, :3], src[:, 3:])
        stream.copy(host[:3, 3:].T, src[:3, :3])
        stream.copy_rows(host[:, 3:], src[:, :3], stream.upload([3]), [1])
        stream.synchronize(PATIENCE)
    np.testing.assert_array_equal(array, np.hstack([values[:, 3:], [*values[:3, :3].T, values[1, :3]]]))


def require_peer_copies(streams):
    for number, (source, target, mover) in enumerate(itertools.product(streams, repeat=3)):
        src, dst = ready(source, VALUES + number), ready(target, np.zeros_like(VALUES))
        mover.copy(dst[1:], src[:-1])
        target.wait(mover)
        assert (target.download(dst, PATIENCE) == [0, *(VALUES + number)[:-1]]).all()


def test_either_stream_copies_between_the_devices(streams):
    require_peer_copies(streams)


def test_a_stream_moves_host_arrays_to_and_from_the_other_device(pair, streams):
    buffer = pair[1].empty(VALUES.shape, "float32")
    streams[0].copy(buffer, VALUES)
    assert (streams[0].download(buffer, PATIENCE) == VALUES).all()


@pytest.mark.parametrize("how", ["pinned", "registered"])
def test_page_locked_memory_serves_both_devices(pair, streams, how):
    host = pair[0].pinned(VALUES.shape, "float32") if how == "pinned" else pair[0].register(VALUES.copy())
    host.numpy()[...] = VALUES
    for stream in streams:
        total = stream.upload(host)
        axpy(stream, total, host)
        assert (stream.download(total, PATIENCE) == 2 * VALUES).all()


def test_an_array_stays_locked_while_the_other_device_has_it(pair, streams):
    array = VALUES.copy()
    first, second = (each.register(array) for each in pair)
    first.close()
    pair[0].trim()
    assert pair[0].memory().registered_bytes == array.nbytes
    assert (streams[1].download(streams[1].upload(second), PATIENCE) == VALUES).all()


def test_a_peer_copy_waits_for_the_other_devices_event_and_keeps_its_memory(pair, streams, gate):
    first, second = streams
    before = pair[0].memory().device_bytes
    src, dst = ready(first, VALUES), ready(second, np.zeros_like(VALUES))
    second.copy(dst, src)  # the first may wait for the devices
    second.synchronize(PATIENCE)
    gate.stall(first)
    first.fill(src, 7)
    second.wait(first.record())
    second.copy(dst, src)
    src.close()
    with pytest.raises(cb.Timeout):
        second.synchronize(GLANCE)
    assert pair[0].memory().device_bytes == before + VALUES.nbytes
    gate.open()
    assert (second.download(dst, PATIENCE) == 7).all()
    first.synchronize(PATIENCE)
    assert pair[0].memory().device_bytes == before


def test_what_belongs_to_one_device_is_refused_on_the_other(pair, streams):
    mine, theirs = (each.empty(4, "float32") for each in pair)
    with streams[1].capture() as graph:
        streams[1].fill(theirs, 0)
    for call, *args in [
        (axpy, streams[0], mine, theirs),
        (streams[0].fill, theirs, 0),
        (streams[0].record, pair[1].event()),
        (streams[0].replay, graph),
        (pair[0].wrap_stream, streams[1]),
        (pair[0].wrap, theirs),
    ]:
        with pytest.raises(ValueError, match="device mismatch"):
            call(*args)


def use(stream):
    device = stream.device
    start, end = device.event(timing=True), device.event(timing=True)
    stream.record(start)
    x, y = stream.upload(VALUES), device.zeros(VALUES.shape, "float64", stream).view(-1, "float32")
    with stream.capture() as graph:
        axpy(stream, y[: len(x)], x)
    for _ in range(3):
        stream.replay(graph)
    stream.record(end).future().result(PATIENCE)
    assert end.seconds_since(start) > 0
    assert (stream.download(y[: len(x)], PATIENCE) == 3 * VALUES).all()


def test_each_device_works_while_the_other_is_current(pair, streams):
    def work(number):
        with pair[1 - number].current():
            use(streams[number])

    all_succeed(work, range(2))


@pytest.mark.only("cuda")
@pytest.mark.parametrize("with_current", [False, True])
def test_the_current_context_is_left_alone(pair, streams, with_current):
    def work():
        before = current_context()
        use(streams[0])
        require_peer_copies(streams)
        reduce_in_a_group(streams)
        assert current_context() == before

    def under_the_second(_):
        with pair[1].current():
            assert current_context()
            work()

    all_succeed(under_the_second if with_current else lambda _: work(), [0])


def reduce_in_a_group(streams, **settings):
    buffers = [ready(stream, VALUES * (rank + 1)) for rank, stream in enumerate(streams)]
    first, second = cb.Comm.init_all([stream.device for stream in streams], PATIENCE, **settings)
    with first, second:
        with cb.Comm.group():
            for comm, buffer, stream in zip((first, second), buffers, streams, strict=True):
                comm.all_reduce(buffer, stream=stream)
        for buffer, stream in zip(buffers, streams, strict=True):
            assert (stream.download(buffer, PATIENCE) == 3 * VALUES).all()
        return first.transport


@pytest.mark.parametrize("transport", [None, "in-process"])
def test_one_thread_drives_both_ranks_in_a_group(device, streams, transport):
    usual = "nccl" if device.kind == "cuda" else "in-process"
    assert reduce_in_a_group(streams, transport=transport) == (transport or usual)


@pytest.mark.only("cuda")
def test_nccls_kernels_can_reach_the_other_gpus_pool(pair, streams):
    if not driver.call("cuDeviceCanAccessPeer", *(backend_of(each).handle for each in pair)):
        pytest.skip("these GPUs have no peer access")
    reduce_in_a_group(streams)
    cu = driver.bindings()
    for owner, peer in itertools.permutations(pair):
        place = cu.CUmemLocation()
        place.type, place.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, peer.index
        access = driver.call("cuMemPoolGetAccess", backend_of(owner)._pool, place)
        assert access == cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    require_peer_copies(streams)


@pytest.mark.only("cuda")
def test_no_copy_is_lost_between_an_opened_pool_and_another_frameworks_memory(pair, streams):
    for first, second in itertools.permutations(pair):
        backend_of(first).open_to(backend_of(second))
    theirs, ours = pair[1].empty(VALUES.shape, "f4", shareable=True), pair[0].empty(VALUES.shape, "f4")
    wrapped = pair[0].wrap_pointer(ours.ptr, ours.shape, "f4", ours)  # our pool, though it seems foreign
    routes = [(ours, theirs), (theirs, ours), (wrapped, theirs)]
    for number, (mover, (dst, src)) in enumerate(itertools.product(streams, routes)):
        writer, reader = (streams[pair.index(each.device)] for each in (src, dst))
        writer.copy(src, VALUES + number)
        mover.wait(writer)
        mover.copy(dst, src)
        reader.wait(mover)
        assert (reader.download(dst, PATIENCE) == VALUES + number).all()


@pytest.mark.only("cuda")
def test_shareable_memory_is_opened_to_the_other_ranks_gpu_as_the_pool_is(pair, streams):
    if not driver.call("cuDeviceCanAccessPeer", *(backend_of(each).handle for each in pair)):
        pytest.skip("these GPUs have no peer access")
    earlier = pair[0].zeros(8, "int32", shareable=True)
    backend_of(pair[0]).open_to(backend_of(pair[1]))
    for theirs in (earlier, pair[0].zeros(8, "int32", shareable=True)):
        with pair[1].current():
            driver.call("cuMemsetD32Async", theirs.ptr, 7, 8, streams[1].handle)
        streams[1].synchronize(PATIENCE)
        assert (streams[0].download(theirs, PATIENCE) == 7).all()


@pytest.mark.only("host")
def test_more_gpus_than_can_be_peers_join_and_copy():
    code = """
        import numpy as np
        import cudabind as cb
        from cudabind.core.copy import staging
        from support import stand_in_driver
        from support.internals import backend_of

        stand_in_driver.install(11)
        staging.LARGEST_SLOT = 1 << 20
        comms, gpus = cb.Comm.init_all(cb.devices()), cb.devices()
        for gpu in gpus:
            peers = backend_of(gpu).peers_reaching(gpu.empty(1, "u1").ptr)
            assert peers == {(gpu.index + apart) % 11 for apart in (1, 2, 3, 4, -1, -2, -3, -4)}, peers
        values, streams = np.arange(300_001), [gpu.stream() for gpu in gpus]
        for mover in (0, 5, 7):
            src, dst = streams[0].upload(values + mover), gpus[5].empty(values.shape, values.dtype)
            streams[mover].wait(streams[0])
            streams[mover].copy(dst, src)
            streams[5].wait(streams[mover])
            print((streams[5].download(dst) == values + mover).all())
        for comm in comms:
            comm.close()
    """
    assert run_python(code).split() == ["True"] * 3


@pytest.mark.only("cuda")
def test_an_array_with_a_table_is_taken_after_its_current_stream(pair, streams, monkeypatch):
    ours, array = streams[1], Tabled(ready(streams[1], VALUES))
    with pair[1].stream() as theirs, Gate(pair[1]) as gate:
        monkeypatch.setattr(Tabled, "current_stream", theirs.handle)
        gate.stall(theirs)
        theirs.fill(array.buffer, 3)
        copy = ours.upload(array)
        assert not ours.done()
        gate.open()
        assert (ours.download(copy, PATIENCE) == 3).all()
    with pytest.raises(ValueError, match="the array is on cuda:1, not on cuda:0"):
        streams[0].fill(array, 0)


@pytest.mark.only("cuda")
def test_on_its_current_stream_it_needs_no_event_and_so_can_be_captured(streams, monkeypatch):
    ours, array = streams[1], Tabled(ready(streams[1], VALUES))
    with pytest.raises(cb.CaptureError, match="wrapping an array"), ours.capture():
        ours.fill(array, 5)
    monkeypatch.setattr(Tabled, "current_stream", ours.handle)
    with ours.capture() as graph:
        ours.fill(array, 7)
    ours.replay(graph)
    assert (ours.download(array, PATIENCE) == 7).all()


def current_context():
    return int(driver.call("cuCtxGetCurrent"))


class TorchCuda:
    """The rules by which c10 changes devices: it puts off setting one that has no context yet."""

    def __init__(self, pair):
        self.contexts = [backend_of(each).context for each in pair]
        self.opened, self.put_off = {1}, None

    def runtime_device(self):
        return self.contexts.index(current_context() or self.contexts[0])

    def current_device(self):
        return self.runtime_device() if self.put_off is None else self.put_off

    def set_device(self, index):
        """As `cudaSetDevice`, this opens a context, and replaces the current one."""
        self.put_off = None
        self.opened.add(index)
        assert current_context(), "the thread had no context, and would be left with one"
        lib.cb_leave(THREAD_LOCAL)
        lib.cb_enter(self.contexts[index], ffi.new("int *"))

    @contextmanager
    def device(self, index):
        before = self.current_device()
        if self.put_off is not None or before != index:
            self.set_device(index)
        try:
            yield
        finally:
            if before != self.runtime_device():
                self.set_device(before) if before in self.opened else setattr(self, "put_off", before)


class Producer:
    """Notes its framework's current device at each export."""

    def __init__(self, buffer, current_device):
        self.buffer, self.current_device, self.seen = buffer, current_device, []

    def exported(self):
        self.seen.append(self.current_device())
        return self.buffer


class ByDlpack(Producer):
    def __dlpack_device__(self):
        return self.buffer.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.exported().__dlpack__(**options)


class ByInterface(Producer):
    @property
    def __cuda_array_interface__(self):
        return self.exported().__cuda_array_interface__


class Tensor(ByDlpack):
    is_neg = is_conj = _is_zerotensor = staticmethod(lambda: False)

    numel = staticmethod(lambda: VALUES.size)

    def detach(self):
        return self

    def untyped_storage(self):
        raise RuntimeError("a subclass need have none")


@pytest.fixture
def cuda(pair, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor, cuda=TorchCuda(pair)))
    return sys.modules["torch"].cuda


WAYS_IN = {
    "wrap": lambda stream, array: stream.device.wrap(array),
    "wrap for a stream": lambda stream, array: stream.device.wrap(array, stream),
    "upload": lambda stream, array: stream.upload(array),
    "destination": lambda stream, array: stream.copy(array, VALUES) or array,
}


@pytest.mark.only("cuda")
@pytest.mark.parametrize("way", WAYS_IN.values(), ids=WAYS_IN)
@pytest.mark.parametrize("kind", [Tensor, ByDlpack, ByInterface])
@pytest.mark.parametrize("under_the_first", [False, True])
def test_a_producers_device_is_current_for_its_export(pair, streams, cuda, way, kind, under_the_first):
    array = kind(ready(streams[1], VALUES), cuda.current_device)

    def work(_):
        with pair[0].current() if under_the_first else nullcontext():
            before = current_context()
            assert (streams[1].download(way(streams[1], array), PATIENCE) == VALUES).all()
            assert (current_context(), cuda.current_device()) == (before, 0)

    all_succeed(work, [0])
    assert array.seen[-1] == 1
    assert cuda.opened == {1}


@pytest.mark.only("cuda")
@pytest.mark.parametrize("opened", [{1}, {0, 1}], ids=["first closed", "first opened since"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_device_that_torch_has_put_off_setting_stays_its_current_one(pair, streams, cuda, opened, fails):
    array = Tensor(ready(streams[1], VALUES), cuda.current_device)
    cuda.opened, cuda.put_off = set(opened), 0  # as after a `with torch.cuda.device(1)`
    if fails:
        array.buffer = pair[1].empty(1, "S4")

    def work(_):
        with pair[1].current():
            with pytest.raises(BufferError, match="dtype") if fails else nullcontext():
                pair[1].wrap(array, streams[1])
            assert cuda.current_device() == 0

    all_succeed(work, [0])
    assert (array.seen, cuda.opened) == ([1], opened)


@pytest.mark.only("cuda")
def test_a_consumers_stream_is_looked_for_on_the_buffers_device(pair, cuda, monkeypatch):
    def current_stream(index):
        asked.append(index)
        return 0

    asked, cuda.is_initialized, cuda.current_stream = [], lambda: True, current_stream
    cupy = SimpleNamespace(cuda=SimpleNamespace(get_current_stream=current_stream))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    assert foreign_streams.foreign_stream(state_of(pair[1]), 12345) is None
    assert (asked, cuda.opened) == ([1, 1], {1})


@pytest.mark.parametrize(("disabled", "openings"), [("0", 2), ("1", 0)])
def test_pools_stay_closed_where_peer_access_is_switched_off(pair, monkeypatch, disabled, openings):
    opened = []
    monkeypatch.setenv("NCCL_P2P_DISABLE", disabled)
    monkeypatch.setattr(joining, "_ranked", set())
    monkeypatch.setattr(type(backend_of(pair[0])), "open_to", lambda *args: opened.append(args))
    for device in pair:
        joining._open_to_other_ranks([device])
    assert len(opened) == openings


@pytest.mark.parametrize("transport", [None, "in-process"])
def test_a_thread_a_rank_makes_every_call(pair, transport):
    def work(comm):
        with comm, comm.device.stream() as stream:
            check_everything(comm, stream)
            with comm.duplicate() as second:
                second.barrier()

    all_succeed(work, cb.Comm.init_all(pair, PATIENCE, transport=transport))


def test_a_rank_that_never_calls_is_named_and_both_devices_go_on(pair, streams):
    first, second = cb.Comm.init_all(pair, PATIENCE)
    with first, second:
        first.timeout = 4 * GLANCE
        with pytest.raises(cb.Timeout, match="Rank 1: has made no call"):
            first.barrier()
    for stream in streams:
        use(stream)


@pytest.mark.only("host")
def test_joining_raises_the_second_ranks_error_while_the_first_waits(pair, stand_in, monkeypatch):
    def start(comm, *args, usual=stand_in._start, **keywords):
        comm.error = REMOTE_ERROR * comm.rank
        return usual(comm, *args, **keywords)

    stand_in.hold.add("init")
    monkeypatch.setattr(stand_in, "_start", start)
    with pytest.raises(cb.NcclError, match="joining on rank 1"):
        cb.Comm.init_all(pair, PATIENCE / 10)


@pytest.mark.only("host")
def test_so_does_the_all_gather_that_ends_joining(pair, stand_in, monkeypatch):
    def kernel(comm, *args, usual=stand_in._kernel):
        if not comm.rank:
            return usual(comm, *args)
        assert launched.wait(PATIENCE)
        comm.error = REMOTE_ERROR

    def launch(calls, usual=NcclTransport.launch):
        usual(calls)
        launched.set()

    launched = threading.Event()
    monkeypatch.setattr(stand_in, "_kernel", kernel)
    monkeypatch.setattr(NcclTransport, "launch", staticmethod(launch))
    with pytest.raises(cb.NcclError, match="joining on rank 1"):
        cb.Comm.init_all(pair, PATIENCE / 10)


@pytest.mark.parametrize("exchange", EXCHANGES.values(), ids=EXCHANGES)
def test_fit_learns_on_two_devices_what_it_does_on_one(pair, exchange):
    def weights(devices):
        settings = {"exchange": exchange, "batch_size": 8, "max_iter": 20, "timeout": PATIENCE}
        with train.fit(lambda it: Layered(it.stream), samples(60), SGD, devices, **settings) as fitted:
            return fitted.stream.download(fitted.model.parameters.weights)

    np.testing.assert_allclose(weights(pair), weights([pair[1]] * 2), rtol=1e-4, atol=1e-6)


def test_workers_prefetch_from_one_array_that_is_locked_in_place(pair):
    rows = np.arange(64 * 300, dtype="float32").reshape(64, 300)

    def work(worker):
        source = train.ArraySource((rows,), 8, rank=worker.rank, size=worker.size, epochs=1)
        with train.Prefetcher(source, worker.stream, in_place=True) as batches:
            return np.concatenate([worker.stream.download(batch) for (batch,) in batches])

    both = np.concatenate(train.run_workers(pair, work, timeout=PATIENCE))
    assert (both[np.argsort(both[:, 0])] == rows).all()


@pytest.mark.parametrize("writeable", [True, False])
def test_only_copies_take_registered_memory_that_kernels_cannot_address(
    pair, streams, monkeypatch, writeable
):
    """As under WSL2."""
    device, stream, array = pair[0], streams[0], VALUES.copy()
    monkeypatch.setattr(backend_of(device), "addresses_registered", False)
    rows = np.ones((300, 4096), "uint8")
    with train.Prefetcher(train.ArraySource(rows, 64), stream) as batches:
        assert not batches.stats().in_place
    with pytest.raises(ValueError, match="can address registered memory"):
        train.Prefetcher(train.ArraySource(rows, 64), stream, in_place=True)
    array.flags.writeable = writeable
    with device.register(array) as host, cb.Comm.init_all([device], transport="in-process")[0] as comm:
        assert (host.pinned, host.readonly) == (True, not writeable)
        total = stream.upload(host)
        for refused in (
            lambda: axpy(stream, total, host),
            lambda: axpy(stream, total[1:], device.wrap(array[1:])),
            lambda: stream.fill(host, 0),
            lambda: comm.all_reduce(host, total, stream=stream),
        ):
            with pytest.raises(ValueError, match="cannot address"):
                refused()
        assert (stream.download(total, PATIENCE) == VALUES).all()
        with nullcontext() if writeable else pytest.raises(ValueError, match="read-only"):
            stream.copy(host, stream.upload(-VALUES))
        stream.synchronize(PATIENCE)
        assert array[1] == (-1 if writeable else 1)


@pytest.mark.only("host")
def test_the_driver_is_asked_whether_kernels_can_address_registered_memory():
    code = """
        import cudabind as cb
        from support import stand_in_driver as it

        usual = it._Driver.cuDeviceGetAttribute
        it._Driver.cuDeviceGetAttribute = lambda self, attribute, index: (
            0 if index and attribute.name.endswith("FOR_REGISTERED_MEM") else usual(self, attribute, index)
        )
        it.install()
        print([device.addresses_registered for device in cb.devices()])
    """
    assert run_python(code) == "[False, False]"


@pytest.mark.only("host")
@pytest.mark.parametrize(
    "tests",
    [
        "backends/test_two_gpus.py core/test_graph.py "
        "core/copy/test_strides.py::test_long_runs_take_the_copy_engines",
        "core/sharing/test_shared_buffers.py",
        "core/sharing/test_shared_events.py",
    ],
)
def test_the_cuda_back_end_passes_these_on_the_stand_in_driver(tests):
    options = "-p", "support.stand_in_driver", "-p", "no:cacheprovider", "--device=cuda", "-q"
    paths = (Path(__file__).parents[1] / each for each in tests.split())
    with start_python("-m", "pytest", *paths, *options, "-k", "not another_user") as process:
        summary = output_of(process).splitlines()[-1]
    assert "passed" in summary
    assert "skipped" not in summary
