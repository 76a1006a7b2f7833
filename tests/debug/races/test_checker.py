import asyncio
import concurrent.futures
import random
import re
import sys
import tracemalloc
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import cudabind as cb
from cudabind import train
from cudabind._engine import observers
from support.checking import checking, finish_unseen
from support.kernels import AXPY, axpy
from support.running import PATIENCE, ROOT, all_succeed, run_python, start_python


def races(match="races with"):
    return pytest.raises(cb.RaceError, match=match)


@pytest.fixture
def x(device):
    with device.zeros(8, "float32") as buffer:
        yield buffer


@pytest.fixture
def y(device):
    with device.zeros(8, "float32") as buffer:
        yield buffer


def test_the_error_shows_both_calls_and_the_missing_wait_and_nothing_is_enqueued(device, x, y):
    uploads, compute = device.stream(name="uploads"), device.stream(name="compute")
    line = sys._getframe().f_lineno
    uploads.copy(y, x)
    with races() as caught:
        compute.fill(x[2:5], 7)
    text = str(caught.value)
    assert text.startswith(f"fill on {compute} races with an earlier copy on {uploads}")
    assert "share 12 bytes" in text
    assert text.index(f'{__file__}", line {line + 1}') < text.index("uploads.copy(y, x)")
    assert (
        text.index("uploads.copy(y, x)")
        < text.index(f"line {line + 3}")
        < text.index("compute.fill(x[2:5], 7)")
    )
    assert text.endswith(f"{compute} must wait() for {uploads}, or for an event recorded there.")
    assert not compute.download(x).any()
    compute.wait(uploads)
    compute.fill(x[2:5], 7)
    assert compute.download(x).sum() == 21


def test_a_wait_that_came_too_early_is_named(stream, other, x, y):
    stream.fill(y, 1)
    other.wait(stream)
    stream.fill(x, 1)
    with races("but for a point before the first call"):
        other.fill(x, 2)


OPERATIONS = {  # each reads x and writes y
    "copy": lambda stream, x, y: stream.copy(y, x),
    "axpy": lambda stream, x, y: axpy(stream, y, x),
    "submit <lambda>": lambda stream, x, y: stream.submit(lambda *_: None, x, y, reads=[x]),
    "gemm": lambda stream, x, y: cb.Blas(stream).gemm(x[:4].view((4, 1)), x[:2].view((1, 2)), y.view((4, 2))),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_declares_what_it_reads_and_writes(device, stream, other, x, y, name):
    OPERATIONS[name](stream, x, y)
    other.copy(device.empty(8, "float32"), x)
    with races(f"earlier {name} on"):
        other.fill(x, 0)
    with races(f"earlier {name} on"):
        other.download(y)


def test_a_random_fill_writes(stream, other, x):
    refused = cb.Random(other, 0)
    cb.Random(stream, 0).uniform(x)
    with races():
        other.download(x)
    with races():
        refused.uniform(x[1:4])
    assert refused.position == 0


def test_an_empty_grid_uses_nothing(stream, other, x, y):
    stream.launch(AXPY, 0, 32, y, x, 1, 0)
    other.fill(y, 1)
    with races():
        stream.launch(AXPY, 1, 32, y, x, 1, 8)


def test_views_race_only_where_their_bytes_meet(stream, other, x):
    stream.fill(x[:4], 1)
    other.fill(x[4:], 2)
    other.fill(x[2:2], 2)
    with races("share 1 bytes"):
        other.fill(x.view(-1, "uint8")[15:17], 0)


def poll_until_done(target):
    while not target.done():
        pass


async def awaiting(event):
    await event


HOST_WAITS = {
    "stream.synchronize": lambda stream: stream.synchronize(),
    "stream.done": poll_until_done,
    "event.synchronize": lambda stream: stream.record().synchronize(),
    "event.done": lambda stream: poll_until_done(stream.record()),
    "future": lambda stream: concurrent.futures.wait([stream.record().future()], PATIENCE),
    "await": lambda stream: asyncio.run(awaiting(stream.record())),
    "download": lambda stream: stream.download(stream.device.zeros(1, "int8")),
    "device.synchronize": lambda stream: stream.device.synchronize(),
    "on another thread": lambda stream: all_succeed(cb.Stream.synchronize, [stream]),
}


@pytest.mark.parametrize("wait", HOST_WAITS)
def test_every_wait_by_the_host_orders_what_follows(device, stream, other, x, wait):
    other.fill(x, 1)
    stream.wait(other)
    finish_unseen(device)
    with races():
        device.stream().fill(x, 2)
    HOST_WAITS[wait](stream)
    device.stream().fill(x, 2)


def test_a_wait_that_times_out_orders_nothing(stream, other, x, gate):
    gate.stall(stream)
    stream.fill(x, 1)
    with pytest.raises(cb.Timeout):
        stream.synchronize(0)
    assert not stream.done()
    with races():
        other.fill(x, 2)


def test_dropping_a_stream_is_no_wait_but_the_devices_covers_it(device, other, x):
    with device.stream() as brief:
        brief.fill(x, 1)
    finish_unseen(device)
    with races():
        other.download(x)
    device.synchronize()
    assert other.download(x).all()


@pytest.mark.parametrize("direction", ["up", "down"])
def test_pinned_memory_cannot_be_looked_at_under_a_copy(device, stream, x, direction):
    pinned = device.pinned(16, "float32")
    stream.copy(*(x, pinned[:8])[:: 1 if direction == "up" else -1])
    with races(r"\.numpy\(\) on the host races[\s\S]*Missing between the two: synchronize\(\)"):
        pinned.numpy()
    pinned[8:].numpy()
    np.asarray(pinned)  # which waits
    pinned.numpy()


def test_an_array_that_the_host_stages_is_read_at_once(device, stream, other, x, y):
    pinned = device.pinned(8, "float32")
    array = pinned.numpy()
    stream.copy(pinned, x)
    with races("copy on the host"):
        other.copy(y, array)
    with races("copy on the host"):
        other.copy(array, y)
    stream.copy(array, y)  # which waits for this stream first


def test_a_copy_in_parts_is_refused_whole(device, stream, other):
    big = device.zeros(9 << 20, "uint8")
    stream.fill(big[-1:], 0)
    for source in (np.ones(big.size, "uint8"), device.register(np.ones(big.size, "uint8"))):
        with races():
            other.copy(big, source)
    assert not other.download(big[:-1]).any()


def test_new_memory_is_ready_only_on_the_stream_that_it_was_asked_for(device, stream, other):
    for _ in ("from the driver", "from the cache"):
        with races("earlier allocation"):
            other.fill(device.empty(8, "float32", stream), 1)
        finish_unseen(device)
        other.fill(device.empty(8, "float32"), 1)
        finish_unseen(device)


def test_memory_that_was_freed_starts_afresh(device, stream, other):
    stream.fill(first := device.empty(8, "float32"), 1)
    address = first.ptr
    del first
    finish_unseen(device)
    other.fill(second := device.empty(8, "float32"), 2)
    assert second.ptr == address


def test_two_buffers_over_one_array_race_even_if_the_first_is_gone(device, stream, other, x):
    array = np.zeros(8, "float32")
    stream.copy(device.register(array[:]), x)
    finish_unseen(device)
    with races():
        other.copy(device.empty(4, "float32"), device.register(array[4:]))


def test_an_array_of_another_kind_is_remembered_too(device, stream, other, x):
    theirs = memoryview(np.zeros(8, "float32"))
    stream.copy(device.register(theirs), x)
    finish_unseen(device)
    with races():
        other.fill(device.register(theirs), 0)


def test_handing_over_one_wrap_does_not_wait_for_another(device, stream, other):
    array = np.zeros(8, "float32")
    first, second = device.register(array), device.register(array)
    stream.fill(first, 1)
    with races():
        other.fill(device.wrap(second, other), 2)


@pytest.mark.only("cuda")
def test_a_gpu_array_is_taken_on_trust_and_orders_nothing_else(device, stream, other, x):
    y = device.zeros(8, "float32")
    theirs = SimpleNamespace(__cuda_array_interface__=y.__cuda_array_interface__)
    stream.fill(x, 1)
    stream.fill(kept := device.wrap(theirs, stream), 1)
    other.fill(device.wrap(theirs, other), 1)
    with races():
        other.download(x)
    del kept


def test_another_frameworks_stream_is_the_same_in_every_wrap(device, foreign, stream, x):
    stream.fill(x, 1)
    device.wrap_stream(foreign).wait(stream)
    for _ in range(2):
        device.wrap_stream(foreign).fill(x, 2)
        finish_unseen(device)
    with races():
        stream.fill(x, 3)
    stream.wait(device.wrap_stream(foreign))
    stream.fill(x, 3)


@pytest.mark.only("host")
def test_a_devices_wait_covers_what_its_streams_waited_for_even_if_they_are_gone():
    near, far = cb.devices("host", 2)
    writer, pinned = far.stream(), far.pinned(4, "int32")
    writer.fill(pinned, 1)
    near.stream().wait(writer)
    finish_unseen(near)
    near.synchronize()
    assert pinned.numpy().all()


def test_an_export_orders_its_consumer(device, stream, other, x, y):
    pinned = device.pinned(8, "float32")
    stream.fill(y, 1)
    stream.copy(pinned, y)
    assert np.from_dlpack(pinned, device="cpu").all()
    other.fill(y, 2)
    stream.fill(x, 1)
    other.fill(device.wrap(x, other), 2)


def test_a_workspace_orders_its_cycles_but_not_the_work_inside_one(device, stream, other):
    workspace = cb.Workspace(device, 1024)
    for first, second in ((stream, other), (other, stream)):
        with workspace:
            one, two = workspace.empty(8, "float32"), workspace.empty(8, "float32")
            first.fill(one, 1)
            second.fill(two, 1)
            with races():
                second.copy(two, one)


def test_a_workspace_with_a_stream_is_ready_only_there_and_kept_slots_are_left_alone(device, stream, other):
    workspace = cb.Workspace(device, 1024, stream=stream, ring=2, keep=1)
    with workspace:
        kept = workspace.empty(8, "float32")
        with races("start of a workspace's cycle"):
            other.fill(kept, 1)
        other.wait(stream)
        other.fill(kept, 1)
    with workspace:
        other.fill(kept, 2)
        with races("earlier fill"):
            stream.fill(kept, 3)
    with workspace:
        stream.fill(workspace.empty(8, "float32"), 4)


def test_a_replay_races_as_its_operations_would(device, stream, other, x, y):
    AXPY.load(device)
    other.fill(x, 1)
    with stream.capture() as graph:
        axpy(stream, y, x)
    other.fill(y, 1)  # capturing ran nothing
    with races(r"graph's axpy, captured at:[\s\S]*axpy\(stream, y, x\)"):
        stream.replay(graph)
    stream.wait(other)
    stream.replay(graph)
    assert other.download(x).all()
    with races("earlier replay"):
        other.replay(graph)


def test_streams_inside_a_capture_race_too(stream, other, x):
    with stream.capture() as graph:
        other.wait(stream)
        stream.fill(x, 1)
        with races():
            other.fill(x, 2)
        other.wait(stream)
        other.fill(x, 2)
        stream.wait(other)
    stream.replay(graph)
    assert set(stream.download(x)) == {2}


def test_a_mark_covers_the_part_of_a_replay_before_it(stream, other, x, y):
    with stream.capture() as graph:
        stream.fill(x, 1)
        stream.fill(y, 1)
        mark = stream.mark()
        stream.fill(y[4:], 2)
    for _ in range(2):
        stream.replay(graph)
        with races():
            other.fill(x, 3)
        other.wait(mark)
        other.copy(x[:4], y[:4])
        with races():
            other.copy(x[4:], y[4:])
        stream.wait(other)


def test_a_collective_is_refused_on_its_own_rank_and_can_be_made_again(crew):
    def work(member):
        with nullcontext() if observers.checker() else checking():  # for a process of its own
            comm, stream, other = member.join(), member.stream(), member.stream()
            buffer = other.upload(np.full(4, member.rank + 1.0))
            if member.rank:
                with races("all_reduce on"):
                    comm.all_reduce(buffer, stream=stream)
            stream.wait(other)
            comm.all_reduce(buffer, stream=stream)
            with races("earlier all_reduce"):
                other.download(buffer)
            return stream.download(buffer).tolist()

    assert crew(2, work) == [[3.0] * 4] * 2


def test_one_ranks_wait_says_nothing_of_anothers_result_but_a_barrier_orders_their_work(team):
    with ExitStack() as stack:
        comms = [stack.enter_context(each) for each in cb.Comm.init_all(team(2), transport="in-process")]
        streams = [comm.device.stream() for comm in comms]
        buffers = [comm.device.pinned(4, "int32") for comm in comms]
        with cb.Comm.group():
            for comm, stream, buffer in zip(comms, streams, buffers, strict=True):
                comm.all_reduce(buffer, stream=stream)
        streams[0].synchronize()
        with races():
            buffers[1].numpy()
        with cb.Comm.group():
            for comm, stream in zip(comms, streams, strict=True):
                comm.barrier(stream=stream)
        streams[0].fill(buffers[1], 0)


@pytest.mark.parametrize("hiding", [nullcontext, cb.unchecked])
def test_transfers_order_a_receiver_after_its_sender_and_no_further(team, hiding):
    with ExitStack() as stack:
        comms = [stack.enter_context(each) for each in cb.Comm.init_all(team(3), transport="in-process")]
        streams, shared = [comm.device.stream() for comm in comms], comms[0].device.pinned(4, "int32")
        streams[0].fill(shared, 1)
        with hiding(), cb.Comm.group():
            for rank in (0, 1):
                sent, got = (comms[each].device.empty(1, "int8") for each in (rank, rank + 1))
                comms[rank].send(sent, rank + 1, stream=streams[rank])
                comms[rank + 1].receive(got, rank, stream=streams[rank + 1])
        with races():
            streams[2].fill(shared, 2)
        streams[1].fill(shared, 2)


def test_a_signal_handler_may_enqueue_in_the_middle_of_any_check(device, stream, other, x, y):
    def handler(frame, event, arg):
        if event in ("call", "c_return") and "races" in frame.f_globals["__name__"] and chance() < 0.05:
            kept.append(buffer := device.empty(1, "int32"))
            (stream if len(kept) % 16 else device.stream()).fill(buffer, 0)

    kept, chance = [], random.Random(0).random
    other.fill(y, 1)
    sys.setprofile(handler)
    try:
        while len(kept) < 300:
            stream.fill(x[len(kept) % 8 :], 1)
    finally:
        sys.setprofile(None)
    for buffer in (x, *kept):
        with races():
            other.fill(buffer, 2)


def test_a_batch_is_ready_only_on_the_prefetchers_stream(stream, other):
    rows = np.arange(8, dtype="float32").reshape(4, 2)
    with train.Prefetcher(train.ArraySource((rows,), 2), stream) as batches:
        (batch,) = next(batches)
        stream.fill(batch, 0)
        with races():
            other.download(batch)


def test_unchecked_hides_accesses_of_this_thread_only_and_its_waits_count(stream, other, x, y):
    stream.fill(x, 1)
    with cb.unchecked():
        other.fill(x, 1)
        with races():
            all_succeed(lambda _: other.fill(x, 1), [0])
        other.fill(y, 1)
    stream.fill(y, 1)
    with cb.unchecked():
        other.wait(stream)
    other.fill(x, 2)


def test_checking_holds_a_bounded_history(device, stream, x):
    def churn():
        for _ in range(40):
            with device.stream() as brief:
                for _ in range(30):
                    brief.fill(device.empty(8, "float32"), 1)
                stream.wait(brief)
            stream.fill(x, 1)
            finish_unseen(device)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        first, _, last = churn(), churn(), churn()
    finally:
        tracemalloc.stop()
    assert last - first < 500_000


RACING = """
    import sys, cudabind as cb
    device = cb.Device(sys.argv[1])
    x = device.empty(4, "int32")
    try:
        device.stream().fill(x, 1), device.stream().fill(x, 1)
    except cb.RaceError:
        print("race")
    """


@pytest.mark.parametrize(("value", "printed"), [("1", "race"), ("0", ""), ("", "")])
def test_the_variable_switches_it(device, value, printed):
    assert run_python(RACING, device, CUDABIND_CHECK=value) == printed


def test_a_value_that_might_be_meant_as_yes_is_not_taken_for_no():
    with start_python("-c", "import cudabind", CUDABIND_CHECK="true") as process:
        assert "CUDABIND_CHECK must be 1 or 0, not 'true'" in process.communicate(timeout=PATIENCE)[1]


def test_the_manuals_example_gives_the_error_that_it_shows(tmp_path):
    program, shown = re.findall(r"```(?:py|text)\n(.*?)```", (ROOT / "docs/races.md").read_text(), re.DOTALL)
    (tmp_path / "racy.py").write_text(program)
    with start_python(tmp_path / "racy.py", CUDABIND_CHECK="1") as process:
        assert process.communicate(timeout=PATIENCE)[1].replace(f"{tmp_path}/", "").endswith(shown)
