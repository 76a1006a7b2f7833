"""The time in which several worker threads all take a step of a tiny model, beside threads in C."""

import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from unittest import mock

import numpy as np
import torch

import c_threads
import cudabind as cb
from cudabind import train
from cudabind.torch import TorchModel
from cudabind.train.worker_group import CollectiveGuard, this_thread
from support.timing import race
from test_exchanges_speed import as_among_several
from train_digits import MLP

SIZES, STEPS, ROUNDS = (1, 2, 4, 8), 1000, 11
ROWS, WIDTHS = 16, [16, 16, 10]  # whose step is 12 launches and products, for the C threads' 12 kernels


def data(labels):
    random = np.random.default_rng(0)
    return random.random((4096, WIDTHS[0]), "float32"), random.integers(0, WIDTHS[-1], 4096, labels)


@contextmanager
def tiny(stream, **settings):
    with (
        train.Prefetcher(train.ArraySource(data("int32"), ROWS, True), stream) as batches,
        train.Solver(
            MLP(stream, WIDTHS, ROWS), batches, train.SGD(0.01), stream=stream, **settings
        ) as solver,
    ):
        yield solver


@contextmanager
def tiny_torch(stream, **settings):
    layers = torch.nn.Linear(*WIDTHS[:2]), torch.nn.ReLU(), torch.nn.Linear(*WIDTHS[1:])
    with (
        train.Prefetcher(train.ArraySource(data("int64"), ROWS, True), stream) as batches,
        TorchModel(torch.nn.Sequential(*layers), torch.nn.functional.cross_entropy, stream) as model,
        train.Solver(model, batches, train.SGD(0.01), stream=stream, max_iter=10**6, **settings) as solver,
    ):
        yield solver


@contextmanager
def workers(device, size, build, comms=None, steps=STEPS):
    """Gives a function that times a round, from when all workers start until the last stream is idle."""
    together, spans = threading.Barrier(size + 1, timeout=120), [None] * size

    def work(worker):
        sharing = {"comm": comms[worker.rank], "exchange": train.AverageGradients()} if comms else {}
        with build(worker.stream, **sharing) as solver, suppress(threading.BrokenBarrierError):
            solver.step(100)
            assert solver.replaying, solver.replay_status
            while True:
                solver.synchronize()
                spans[worker.rank] = spans[worker.rank], time.perf_counter()
                together.wait(), together.wait()  # for the end of this round, and the start of the next
                spans[worker.rank] = time.perf_counter()
                solver.step(steps)

    def microseconds():
        together.wait(), together.wait()
        return (max(end for _, end in spans) - min(start for start, _ in spans)) / steps * 1e6

    with ThreadPoolExecutor(1) as root:
        run = root.submit(train.run_workers, [device] * size, work, timeout=60)
        run.add_done_callback(lambda _: together.abort())
        try:
            together.wait()
            yield microseconds
        finally:
            together.abort()
            run.result()


@contextmanager
def lone_ranks(device):
    """Each does all that a rank among several does, and its thread waits for the others as theirs do."""

    def guard_for(comm):
        group = this_thread.group
        return CollectiveGuard(group.barrier, this_thread.comm) if group.size > 1 else None

    with ExitStack() as stack:
        stack.enter_context(as_among_several())
        stack.enter_context(mock.patch("cudabind.train.distributed.peers.guard_for", guard_for))
        yield [stack.enter_context(*cb.Comm.init_all([device], transport="nccl")) for _ in range(max(SIZES))]


class Idle(train.Callback):
    def on_step_end(self, solver):
        pass


def by_size(score, contenders, heats):
    """Medians, by name and size. Those of a heat take turns, since a shared host's speed drifts.

    The others do not exist meanwhile, since even idle workers have a thread that takes the GIL now and then.
    """
    rounds = [{} for _ in range(ROUNDS)]
    for sizes in heats:
        with ExitStack() as stack:
            loops = {(name, n): stack.enter_context(it(n)) for n in sizes for name, it in contenders.items()}
            for each in rounds:
                each |= {key: loop() for key, loop in loops.items()}
    medians = []
    for name in contenders:
        times = {size: [each[name, size] for each in rounds] for size in SIZES}
        medians.append({size: statistics.median(each) for size, each in times.items()})
        score.show(f"a step of so many threads, {name}", medians[-1], "us")
        score.show("  in the quickest round", {size: min(each) for size, each in times.items()}, "us")
    return medians


def test_beside_c_threads(score, device, tmp_path):
    in_c, promised = c_threads.build(tmp_path), partial(tiny, graphs=True)
    with lone_ranks(device) as comms:
        contenders = {
            "in C": lambda size: nullcontext(partial(in_c, device.index, size, 2000)),
            "graphs=True": lambda size: workers(device, size, promised),
            "with an exchange": lambda size: workers(device, size, promised, comms),
            "with an exchange and a callback": lambda size: workers(
                device, size, partial(promised, callbacks=[Idle()]), comms, 50
            ),
        }
        floor, alone, sharing, _ = by_size(score, contenders, [(size,) for size in SIZES])
    assert min(floor.values()) > 0
    score.hold("one thread's step, against C", alone[1] / floor[1], at_most=3)
    score.hold("eight threads' step, against C", alone[8] / floor[8], at_most=8)
    score.hold("eight threads' step with an exchange, against without", sharing[8] / alone[8], at_most=2)
    score.require_all_met()


def test_the_steps_graph_alone(score, stream):
    """Its kernels do real work, and so take the GPU longer than the C threads' do."""
    with tiny(stream, graphs=True) as solver:
        solver.step(100)
        [(graph, _), *_] = solver._segment._graphs.values()
        replays = {"alone": lambda: [stream.replay(graph) for _ in range(STEPS)] and stream.synchronize()}
        seconds = race(replays, {}, 1, ROUNDS, solver.synchronize)["alone"]
    score.show("a step's graph", {"replayed alone": seconds / STEPS * 1e6}, "us")


def test_under_guards(score, device):
    with lone_ranks(device) as comms:
        contenders = {
            "TorchModel": lambda size: workers(device, size, tiny_torch, steps=500),
            "TorchModel with an exchange": lambda size: workers(device, size, tiny_torch, comms, 200),
        }
        alone, _ = by_size(score, contenders, [(1, 8), (2, 4)])
    score.hold("eight threads' step under graphs=\"auto\", against one's", alone[8] / alone[1], at_most=10)
    score.require_all_met()


def test_python_calls(score, stream):
    events = Counter()
    with tiny(stream, graphs=True) as solver:
        solver.step(2000)
        sys.setprofile(lambda frame, event, _: events.update([event]))
        try:
            solver.step(STEPS)
        finally:
            sys.setprofile(None)
    score.hold("Python calls in a replayed step", events["call"] / STEPS, at_most=30)
    score.require_all_met()
