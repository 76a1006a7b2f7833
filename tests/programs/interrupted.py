"""Blocks in one wait after another, and prints the name of each that Ctrl-C ended."""

import os
import signal
import sys
import threading

import numpy as np

import cudabind as cb
from cudabind import train
from support.gate import Gate


def interrupt(name, wait):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a parent may have set it to be ignored
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        wait()
    except KeyboardInterrupt:
        print(name)


def lone_call(comm, stream):
    comm.all_reduce(comm.device.empty(1, "int32"), stream=stream)


def main(device):
    stream, idle, buffer = device.stream(), device.stream(), device.empty(1, "int32")
    comm, _ = cb.Comm.init_all([device, device])
    interrupt("collective", lambda: lone_call(comm, idle))

    def unmatched(worker):
        if worker.rank == 0:
            lone_call(worker.comm, worker.stream)
        else:
            while True:
                worker.comm.raise_if_failed()

    interrupt("workers", lambda: train.run_workers([device, device], unmatched))

    with train.Prefetcher(train.ArraySource(np.ones(9), 1), stream) as batches, Gate(device) as gate:
        gate.stall(stream)
        interrupt("stream", stream.synchronize)
        interrupt("event", stream.record().synchronize)
        interrupt("device", device.synchronize)
        interrupt("download", lambda: stream.download(buffer))
        interrupt("prefetcher", lambda: list(batches))
    stream.synchronize()


if __name__ == "__main__":
    main(cb.Device(sys.argv[1]))
