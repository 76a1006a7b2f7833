"""NCCL for host devices, so that the NCCL transport runs without a GPU.

It holds the transport to NCCL's calling rules, and stalls as NCCL does. It says nothing of what the real
library computes, which only the GPU suite shows.
"""

import ctypes
import itertools
import os
import socket
import struct
import threading
import time
from collections import Counter
from functools import cache, partial, reduce
from types import SimpleNamespace

import numpy as np

from cudabind._backends.host import backend as host
from cudabind._backends.host.memory import array_at
from cudabind._native.libraries import declarations
from cudabind.comm.nccl.loader import Nccl
from support.collectives import DTYPES

INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 4, 5, 6, 7
_SCALED = 5  # and up
_COMMON = "ncclComm_t, cudaStream_t"
_REDUCING = "void *, void *, size_t, int, int"
_FROM_C = {
    "ncclGroupStart": "void",
    "ncclGroupEnd": "void",
    "ncclCommGetAsyncError": "ncclComm_t, ncclResult_t *",
    "ncclCommCount": "ncclComm_t, int *",
    "ncclRedOpCreatePreMulSum": "int *, void *, int, int, ncclComm_t",
    "ncclRedOpDestroy": "int, ncclComm_t",
    "ncclAllReduce": f"{_REDUCING}, {_COMMON}",
    "ncclReduce": f"{_REDUCING}, int, {_COMMON}",
    "ncclBroadcast": f"{_REDUCING}, {_COMMON}",
    "ncclAllGather": f"void *, void *, size_t, int, {_COMMON}",
    "ncclReduceScatter": f"{_REDUCING}, {_COMMON}",
    "ncclSend": f"void *, size_t, int, int, {_COMMON}",
    "ncclRecv": f"void *, size_t, int, int, {_COMMON}",
}
_FFI = declarations("nccl")


def _number(pointer):
    return int(_FFI.cast("uintptr_t", pointer))


def _array(address, count, code):
    dtype = np.dtype(DTYPES[code])
    return array_at(address, (count,), dtype)


def _reduce(parts, op):
    wide = [each.astype(each.dtype if each.dtype.kind in "iu" else "float64") for each in parts]
    total = reduce([np.add, np.multiply, np.maximum, np.minimum][op if op < 4 else 0], wide)
    return (
        np.trunc(total / len(parts))
        if op == 4 and total.dtype.kind in "iu"
        else total / len(parts)
        if op == 4
        else total
    )


class StandIn:
    """A broken rule goes into `faults`. A call is launched only at the third poll after it."""

    def __init__(self, version=22809):
        self.faults, self.calls, self.comms = [], [], {}
        self.version, self.networks = version, {None, "Socket"}
        self.hold = set()  # the functions that stay in progress
        self._worlds, self._scalars, self._memory = {}, {}, {}
        self._addresses = itertools.count(1)
        self._changed = threading.Condition()
        self._thread = threading.local()
        self._hint = _FFI.new("char[]", b"the peer hung up")
        callbacks = {
            name: _FFI.callback(f"int({args})", getattr(self, name), 3) for name, args in _FROM_C.items()
        }
        functions = {name: getattr(self, name) for name in dir(self) if name.startswith("nccl")}
        self._lib = SimpleNamespace(**functions | callbacks)

    def load(self, path=None):
        if not hasattr(self, "_library"):
            self._library = Nccl(_FFI, self._lib, "the stand-in")
        return self._library

    def kill(self, address):
        """The others' pending and later calls fail, as they do over sockets."""
        with self._changed:
            for comm in self.comms[address].world.ranks.values():
                comm.bereaved = True
            self.comms[address].aborted = True

    def _idle(self, name, pointer):
        comm = self.comms[_number(pointer)]
        self.calls.append((name, comm.rank))
        if comm.polls or comm.group not in (None, threading.get_ident()):
            self.faults.append(f"{name} came while another call was in progress")
        if comm.caller is not None:
            self.faults.append(f"{name} came before the last launch was reaped")
        return comm

    def _start(self, comm, name, work=None, ready=lambda: True):
        comm.polls, comm.doing, comm.work, comm.ready = 3, name, work, ready
        comm.caller = threading.get_ident() if name == "launch" else None
        return self._in_its_mode(comm)

    def _in_its_mode(self, comm):
        while comm.blocking and comm.polls and not comm.aborted:
            self._poll(comm)
            time.sleep(0.001 * (not comm.ready()))
        return 0 if comm.blocking else IN_PROGRESS

    def ncclGetVersion(self, out):
        out[0] = self.version
        return 0

    def ncclGetLastError(self, comm):
        return self._hint

    def ncclGetUniqueId(self, out):
        address = struct.pack("H", socket.AF_INET) + struct.pack("!H", 9) + socket.inet_aton("127.0.0.1")
        _FFI.buffer(out)[:] = (os.urandom(8) + address).ljust(128, b"\0")
        return 0

    def ncclCommInitRankConfig(self, out, size, unique_id, rank, config):
        key = bytes(_FFI.buffer(unique_id.internal))
        world = self._worlds.setdefault(key, SimpleNamespace(ranks={}, posted={}, size=size))
        net = _FFI.string(config.netName).decode() if config.netName else None
        error = 0 if net in self.networks else INVALID_USAGE
        comm = SimpleNamespace(world=world, rank=rank, net=net, error=error, numbers=Counter(), group=None)
        comm.aborted = comm.bereaved = comm.finalized = False
        comm.blocking, comm.registered = config.blocking, {}
        self.comms[address := next(self._addresses)] = world.ranks[rank] = comm
        out[0] = _FFI.cast("ncclComm_t", address)
        self.calls.append(("init", rank))
        return self._start(comm, "init", ready=lambda: len(world.ranks) == size)

    def _poll(self, comm):
        if comm.polls and comm.doing not in self.hold and comm.ready():
            comm.polls -= 1
            if not comm.polls and comm.work:
                work, comm.work = comm.work, None
                work()

    def ncclCommGetAsyncError(self, pointer, out):
        self._poll(comm := self.comms[_number(pointer)])
        out[0] = comm.error or (IN_PROGRESS if comm.polls else 0)
        return 0

    def ncclCommCount(self, pointer, out):
        comm = self.comms[_number(pointer)]
        if comm.caller not in (None, threading.get_ident()):
            self.faults.append("a launch was reaped by another thread")
        comm.caller, out[0] = None, comm.world.size
        return 0

    def ncclCommFinalize(self, pointer):
        comm = self._idle("finalize", pointer)
        comm.finalized = True
        ranks = comm.world.ranks.values()  # as in the versions where finalizing is collective
        return self._start(
            comm, "finalize", ready=lambda: all(each.finalized or each.aborted for each in ranks)
        )

    def ncclCommDestroy(self, pointer):
        if not self._idle("destroy", pointer).finalized:
            self.faults.append("destroyed before it was finalized")
        if self.comms.pop(_number(pointer)).registered:
            self.faults.append("destroyed with memory registered")
        return 0

    def ncclCommAbort(self, pointer):
        comm = self.comms.pop(_number(pointer))
        self.calls.append(("abort", comm.rank))
        if comm.group is not None:
            self.faults.append("aborted under an open group")
        with self._changed:
            comm.aborted, comm.work = True, None
            self._changed.notify_all()
        return 0

    def ncclMemAlloc(self, out, nbytes):
        out[0] = memory = _FFI.new("char[]", nbytes)
        self._memory[_number(memory)] = memory
        return 0

    def ncclMemFree(self, address):
        if any(_number(address) in comm.registered for comm in list(self.comms.values())):
            self.faults.append("freed while it was registered")
        del self._memory[_number(address)]
        return 0

    def ncclCommRegister(self, pointer, address, nbytes, out):
        self._idle("register", pointer).registered[_number(address)] = nbytes
        out[0] = address
        return INVALID_ARGUMENT * (len(self._memory[_number(address)]) != nbytes)

    def ncclCommWindowRegister(self, pointer, address, nbytes, out, flags):
        comm = self._idle("window", pointer)
        comm.registered[_number(address)] = nbytes
        comm.numbers["window"] += 1

        def all_have():
            return all(each.numbers["window"] >= comm.numbers["window"] for each in comm.world.ranks.values())

        return self._start(comm, "window", partial(out.__setitem__, 0, address), all_have)

    def ncclCommDeregister(self, pointer, token):
        del self._idle("deregister", pointer).registered[_number(token)]
        return 0

    ncclCommWindowDeregister = ncclCommDeregister

    def ncclRedOpCreatePreMulSum(self, out, scalar, dtype, residence, pointer):
        self._idle("create op", pointer)
        out[0] = _SCALED + next(self._addresses)
        # A scalar on the host is read at once, and one on the device when the collective runs.
        on_host = _array(_number(scalar), 1, dtype).copy() if residence else None
        self._scalars[out[0]] = (lambda: on_host) if residence else partial(_array, _number(scalar), 1, dtype)
        return 0

    def ncclRedOpDestroy(self, op, pointer):
        self._idle("destroy op", pointer)
        del self._scalars[op]
        return 0

    def ncclGroupStart(self):
        if getattr(self._thread, "group", None) is not None:
            self.faults.append("a group was left open")
        self._thread.group = []
        return 0

    def ncclGroupEnd(self):
        group, self._thread.group = self._thread.group, None
        comms = list({id(comm): comm for comm, *_ in group}.values())

        @cache  # once and in the group's order, whichever communicator is polled first
        def launch_all():
            for comm in comms:
                self._launch(comm, [step for step in group if step[0] is comm])

        for comm in comms:
            comm.group = None
            self._start(comm, "launch", launch_all)
        return 0 if comms and comms[0].blocking else IN_PROGRESS

    def _launch(self, comm, steps):
        if self.version < 22200 and len({route is None for _, _, (route, _), *_ in steps}) > 1:
            self.faults.append("collectives and transfers in one kernel")
        for stream in {stream for _, stream, *_ in steps}:
            own = [step[2:] for step in steps if step[1] == stream]
            host._streams[stream].enqueue(partial(self._kernel, comm, own, itertools.count()))

    def _kernel(self, comm, steps, replays):
        replay, posted = next(replays), comm.world.posted
        with self._changed:
            for key, give, _, _ in steps:
                if give and not comm.aborted:
                    posted.setdefault((key, replay), {})[comm.rank] = give()
            self._changed.notify_all()
            for key, _, senders, take in steps:
                while len(parts := posted.get((key, replay), {})) < senders and not comm.aborted:
                    comm.error = comm.error or REMOTE_ERROR * comm.bereaved
                    self._changed.wait(0.01)
                if take and not comm.aborted:
                    take([parts[rank] for rank in sorted(parts)])

    def _call(self, name, pointer, stream, route, give, take):
        comm = self._idle(name, pointer)
        route = route and route(comm.rank)
        if route == (comm.rank, comm.rank) and self.version < 22200:
            self.faults.append("a rank sent to itself")
        comm.numbers[name in ("send", "receive") and name, route] += 1
        key = route, comm.numbers[name in ("send", "receive") and name, route]
        senders = 0 if name == "send" else 1 if route else comm.world.size
        step = comm, _number(stream), key, give, senders, take and partial(take, comm.rank)
        if (group := getattr(self._thread, "group", None)) is None:
            code = self._start(comm, "launch", partial(self._launch, comm, [step]))
            return 0 if self.version < 22400 else code  # older versions hide that it is in progress
        comm.group = threading.get_ident()
        group.append(step)
        return 0

    def _reducing(self, name, src, dst, count, dtype, op, comm, stream, root=None, parts=1):
        source, scalar = _array(_number(src), count * parts, dtype), self._scalars.get(op)
        if dtype >= 10 and op >= 4 and self.comms[_number(comm)].world.size == 1:
            return INVALID_ARGUMENT  # a lone rank cannot scale or average 8-bit floats

        def give():
            return source * scalar() if scalar else source.copy()

        def take(rank, given):
            if root in (None, rank) and len({each.nbytes for each in given}) == 1:
                _array(_number(dst), count, dtype)[...] = _reduce(given, op).reshape(parts, -1)[rank % parts]

        return self._call(name, comm, stream, None, give, take)

    def ncclAllReduce(self, *args):
        return self._reducing("all_reduce", *args)

    def ncclReduce(self, src, dst, count, dtype, op, root, comm, stream):
        return self._reducing("reduce", src, dst, count, dtype, op, comm, stream, root=root)

    def ncclReduceScatter(self, *args):
        return self._reducing("reduce_scatter", *args, parts=self.comms[_number(args[5])].world.size)

    def _moving(self, name, src, dst, count, dtype, comm, stream, choose, route=None):
        def take(rank, given):
            if src != dst or name != "broadcast" or choose(range(len(given))) != rank:
                ctypes.memmove(_number(dst), moved := choose(given), len(moved))

        give = src and _array(_number(src), count, dtype).tobytes
        return self._call(name, comm, stream, route, give, dst and take)

    def ncclBroadcast(self, src, dst, count, dtype, root, comm, stream):
        return self._moving("broadcast", src, dst, count, dtype, comm, stream, lambda given: given[root])

    def ncclAllGather(self, *args):
        return self._moving("all_gather", *args, b"".join)

    def ncclSend(self, src, count, dtype, peer, comm, stream):
        return self._moving("send", src, None, count, dtype, comm, stream, None, lambda rank: (rank, peer))

    def ncclRecv(self, dst, count, dtype, peer, comm, stream):
        return self._moving(
            "receive", None, dst, count, dtype, comm, stream, b"".join, lambda rank: (peer, rank)
        )


class BareRank:
    """Another library's rank: blocking, and with no call but the program's."""

    def __init__(self, library, unique_id, rank, size):
        self._library, self._comm, key = library, _FFI.new("ncclComm_t *"), _FFI.new("ncclUniqueId *")
        _FFI.buffer(key)[:] = unique_id
        library.ncclCommInitRankConfig(
            self._comm, size, key[0], rank, _FFI.new("ncclConfig_t *", {"blocking": 1})
        )
        self.address = _number(self._comm[0])

    def all_reduce(self, buffer, stream):
        code = DTYPES.index(buffer.dtype)
        self._library.ncclAllReduce(
            buffer.ptr, buffer.ptr, buffer.size, code, 0, self._comm[0], stream.handle
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._library.ncclCommAbort(self._comm[0])
