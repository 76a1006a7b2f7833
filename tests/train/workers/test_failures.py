"""Exceptions and timeouts in a worker, and which of them is raised."""

import itertools
import threading
import time
import traceback

import pytest

import cudabind as cb
from cudabind import train
from cudabind.train.workers.running import Run
from support.rules import samples
from support.running import PATIENCE
from support.sharing import EXCHANGES, SGD, Layered, solve
from support.stages import PROMISE, STAGES, fit_with, workers_alive


@pytest.mark.parametrize("culprit", [0, -1])
def test_an_exception_at_any_stage_ends_all_workers_and_is_raised(threaded, tmp_path, culprit):
    def work(devices):
        rank = range(len(devices))[culprit]
        for stage, exchange in zip(STAGES, itertools.cycle(EXCHANGES.values())):
            failed_at = []

            def act(now, worker, stage=stage, failed_at=failed_at):
                if (now, worker.rank) == (stage, rank):
                    failed_at.append(time.monotonic())
                    raise KeyError(stage)

            with pytest.raises(KeyError, match=f"(?s){stage}.*worker {rank} of {len(devices)}") as caught:
                fit_with(devices, act, tmp_path / stage, exchange)
            assert time.monotonic() - failed_at[0] < PROMISE, stage
            assert "act" in [frame.name for frame in traceback.extract_tb(caught.tb)]
            assert not workers_alive(), stage

    threaded(3, work)


def test_a_peers_timeout_is_not_raised_for_the_exception_behind_it(team):
    timed_out = threading.Event()

    def work(worker):
        try:
            if worker.rank == 0:
                worker.comm.timeout = 0.05
                worker.comm.barrier()
            timed_out.wait(PATIENCE)
            raise KeyError("the real cause")
        finally:
            timed_out.set()

    with pytest.raises(KeyError, match="worker 1 of 2"):
        train.run_workers(team(2), work)


def test_a_sources_own_timeout_is_a_cause(team):
    def work(worker):
        def stalling():
            yield samples(8)
            released.wait(PATIENCE)

        with train.Prefetcher(
            stalling() if worker.rank else [samples(8)] * 5, worker.stream, timeout=0.2
        ) as batches:
            solve(worker, batches)

    released = threading.Event()
    with pytest.raises(cb.Timeout, match="(?s)no batch came.*worker 1 of 2"):
        train.run_workers(team(2), work)
    released.set()


def test_a_worker_that_never_gets_ready_is_named(team):
    released = threading.Event()
    with pytest.raises(cb.Timeout, match="worker 1 was not ready in 0.2 s"):
        train.run_workers(team(2), lambda it: released.wait(PATIENCE) if it.rank else solve(it), timeout=0.2)
    released.set()


def test_a_worker_that_returns_early_fails_the_others(team):
    with pytest.raises(cb.Aborted, match="rank 1 closed the communicator"):
        train.run_workers(team(2), lambda it: it.rank or solve(it))


@pytest.mark.only("host")
def test_a_failure_on_a_host_stream_is_put_down_to_its_own_worker(team):
    def build(worker):
        return Layered(worker.stream, between=lambda stream: stream.submit(lambda: 1 / (worker.rank - 2)))

    with pytest.raises(cb.Error, match="(?s)ZeroDivisionError.*worker 2 of 3"):
        train.fit(build, samples(30), SGD, team(3), batch_size=6)


@pytest.mark.crews("stand-in", "processes")
def test_another_process_hears_the_cause(crew):
    def work(member):
        run = Run(lambda worker: 1 / 0 if worker.rank else solve(worker), 0, None)
        comm = member.join()
        member.meet()
        with pytest.raises((ZeroDivisionError, cb.Aborted)) as caught:
            run.on([comm])
        return repr(caught.value)

    peer, own = crew(2, work)
    assert own.startswith("ZeroDivisionError")
    assert "aborted by rank 1: ZeroDivisionError" in peer
