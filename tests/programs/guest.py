"""Has one of everything alive, then forks or exits."""

import os
import sys
import threading
import warnings

import numpy as np

import cudabind as cb
from support.gate import Gate


class Everything:
    def __init__(self, device):
        self.device, self.stream = device, device.stream()
        self.buffer, self.pinned = self.stream.upload(np.arange(1000)), device.pinned(1000, "int64")
        self.registered = device.register(np.arange(1000))
        self.wrapped = cb.Device("host").wrap(np.arange(5))
        self.transferer, self.workspace = cb.Transferer(self.stream), cb.Workspace(device, 1024)
        self.mapped = cb.Workspace(device, 1024, memory="file")
        (self.comm,) = cb.Comm.init_all([device], transport="in-process")
        self.event = self.stream.record(self.stream.record())
        self.buffer.used_on(self.transferer.upload_stream)
        self.spare, self.idle_stream = device.empty(64 << 20, "uint8"), device.stream()
        device.empty(1000, "int64")  # into the cache
        with self.stream.capture() as self.graph:
            self.stream.copy(self.pinned, self.buffer)
        self.stream.synchronize()

    def uses(self):
        device, stream = self.device, self.stream
        return [
            device.stream,
            device.event,
            device.memory,
            device.synchronize,
            lambda: device.empty(1000, "int64"),
            lambda: device.register(np.ones(9)),
            lambda: stream.copy(self.pinned, self.buffer),
            lambda: stream.upload([1]),
            lambda: stream.record(self.event),
            lambda: stream.wait(self.event),
            lambda: stream.replay(self.graph),
            stream.done,
            stream.synchronize,
            self.event.done,
            self.event.future,
            self.pinned.numpy,
            self.buffer.__dlpack__,
            self.transferer.wait_for_upload,
            self.workspace.__enter__,
            lambda: self.comm.all_reduce(self.buffer, stream=stream),
            *([cb.devices] if device.kind == "cuda" else []),
        ]


def refused(use):
    try:
        use()
    except cb.Forked as error:
        return "spawn" in str(error)
    return False


def fork(device):
    held = Everything(device)
    with Gate(device) as gate:
        gate.stall(held.stream)
        held.stream.replay(held.graph)
        future = held.stream.record().future()
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            print(
                "not refused:",
                [index for index, use in enumerate([*held.uses(), future.result]) if not refused(use)],
            )
            held.spare = held.idle_stream = None  # dropped, for the closes to find
            for each in vars(held).values():
                getattr(each, "close", int)()
            fresh = cb.Device("host:7").stream()
            print("child", fresh.download(fresh.upload([1])))
            gate.open = int  # its flag is in memory that the parent shares
            sys.exit()  # with every finalizer and exit handler
        print("status", os.waitpid(child, 0)[1])
        assert not future.done()
    future.result(30)
    held.stream.copy(held.buffer, held.registered)
    print("parent", held.pinned.numpy().sum(), held.stream.download(held.buffer).sum())


def leave(device):
    global alive
    held, started = Everything(device), threading.Event()

    def copy_for_ever():
        stream, array = device.stream(), np.ones(20 << 20, "uint8")
        while True:
            stream.download(stream.upload(array))
            stream.record().future()
            started.set()

    threading.Thread(target=copy_for_ever, daemon=True).start()
    started.wait()
    held.workspace.__enter__()
    large = held.workspace.empty(8 << 20, "uint8"), device.register(np.ones(8 << 20, "uint8"))
    for _ in range(200):
        held.stream.copy(*large)
    futures = [held.stream.record().future() for _ in range(9)]
    alive = held, futures, memoryview(held.pinned), held.buffer.__dlpack__(stream=-1)
    print("end")


if __name__ == "__main__":
    {"fork": fork, "leave": leave}[sys.argv[1]](cb.Device(sys.argv[2]))
