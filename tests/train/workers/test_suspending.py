"""Time in which the whole process is suspended counts against no deadline."""

import os
import signal
import time

import pytest

from support.running import output_of, start_python

TIMEOUT = 1.5

# Each kind of wait is under way when the process stops itself, and goes on for a while afterwards.
PROGRAM = f"""
import os, signal, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import cudabind as cb
from cudabind import train

resumed, begun, device = threading.Event(), threading.Barrier(7), cb.devices("host")[0]

def stream_wait():
    with device.stream() as stream:
        stream.submit(resumed.wait)
        begun.wait()
        stream.synchronize({TIMEOUT})

def batch():
    def late():
        yield np.ones(1)
        resumed.wait()
        yield np.ones(1)

    with train.Prefetcher(late(), device.stream(), timeout={TIMEOUT}) as batches:
        next(batches)
        begun.wait()
        next(batches)

def snapshot():
    snapshots = train.Snapshots("unused")
    with ThreadPoolExecutor(1) as writer:
        snapshots._writing = writer.submit(resumed.wait)
        begun.wait()
        snapshots.wait({TIMEOUT})

def call(worker):
    resumed.wait() if worker.rank else begun.wait()
    worker.comm.barrier()

def collective(worker):
    buffer = worker.stream.upload([1])
    if worker.rank:
        worker.stream.submit(resumed.wait)
    worker.comm.all_reduce(buffer, stream=worker.stream)
    if not worker.rank:
        begun.wait()
        worker.stream.record().future().result()

class Model:
    def __init__(self, worker):
        if not worker.rank:  # the other waits for its turn
            begun.wait()
            resumed.wait()
        self.parameters = train.Parameters(worker.device, dict(w=1))

    def forward_backward(self, stream, batch): ...

two, settings = cb.devices("host", 2), dict(timeout={TIMEOUT})
with ThreadPoolExecutor(6) as pool:
    waits = [
        pool.submit(stream_wait),
        pool.submit(batch),
        pool.submit(snapshot),
        pool.submit(train.run_workers, two, call, **settings),
        pool.submit(train.run_workers, two, collective, **settings),
        pool.submit(train.fit, Model, (np.ones(2),), train.SGD(1), two, batch_size=2, max_iter=0, **settings),
    ]
    begun.wait()
    time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(0.1)
    resumed.set()
    print([wait.exception() for wait in waits])
"""


@pytest.mark.only("host")
def test_waits_outlive_a_suspension_that_is_longer_than_their_timeout():
    with start_python("-c", PROGRAM) as process:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        time.sleep(TIMEOUT)
        process.send_signal(signal.SIGCONT)
        assert output_of(process).strip() == str([None] * 6)
