"""Creates this process's ranks of an NCCL communicator."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import combinations
from typing import Any

from cudabind._engine import Buffer, check_work, device_state, waits
from cudabind.comm.calls import Call
from cudabind.comm.nccl import loader, networks
from cudabind.comm.nccl.transport import NcclTransport
from cudabind.comm.ranks import describe_ranks
from cudabind.comm.transport import Settings, Transport
from cudabind.core.device import Device
from cudabind.errors import NcclError, Timeout, Unavailable

_PEER_INFO_BYTES = 256

_ranked: set[Device] = set()  # those that have had a rank beside others
_opening = threading.Lock()


def prepare(settings: Settings) -> loader.Nccl:
    """Raise what can be known before any other rank is involved."""
    if networks.setting("NCCL_COMM_BLOCKING") == "1" and not settings.blocking:
        raise Unavailable(
            "NCCL_COMM_BLOCKING=1 makes NCCL wait where no deadline reaches: unset it, or pass blocking=True"
        )
    networks.require(settings.network)
    return loader.load(settings.library)


def join(
    devices: Mapping[int, Device], unique_id: bytes, size: int, settings: Settings, seconds: float
) -> list[Transport]:
    from cudabind.comm.control import peers, wire  # asyncio is slow to import

    library, left = prepare(settings), waits.countdown(seconds)
    transports: list[NcclTransport] = []
    linked = size > 1 and not settings.plain
    with ExitStack() as unless_joined:
        listeners = [unless_joined.enter_context(peers.listen_beside(unique_id)) for _ in devices if linked]
        # Allocated first, since that can wait for a kernel of a rank that has joined already.
        tables = [device.pinned((size, _PEER_INFO_BYTES), "uint8") for device in devices.values() if linked]
        if size > 1:
            _open_to_other_ranks(devices.values())
        try:
            for rank, device in devices.items():
                transports.append(NcclTransport(library, device, unique_id, rank, size, settings, join))
                transports[-1].supervisor.start()
            for transport in transports:
                _wait(transport, transports, left)
            prepare(settings)  # again, now that NCCL has read its configuration files
            if linked:
                places = (wire.address_of(each.getsockname()) for each in listeners)
                own = [[place, settings.check, os.urandom(32).hex()] for place in places]
                gathered = _gather_peer_info(transports, tables, own, left)
                for transport, listener, everyone in zip(transports, listeners, gathered, strict=True):
                    addresses, checks, secrets = zip(*everyone, strict=True)
                    if len(set(checks)) > 1:
                        said = describe_ranks({rank: f"check={check}" for rank, check in enumerate(checks)})
                        raise ValueError(f"the ranks disagree on check. {said}")
                    secret = secrets[0].encode()
                    transport.peers = peers.Peers(
                        transport.rank, listener, addresses, secret, transport.answer
                    )
        except BaseException as error:
            for transport in transports:
                transport.abort_after("joining", error)
                transport.release()
            if settings.network and isinstance(error, NcclError) and error.code == loader.INVALID_USAGE:
                raise networks.refusal(settings.network, f"NCCL could not use it: {error}") from error
            raise
        unless_joined.pop_all()
    return list(transports)


def _open_to_other_ranks(devices: Iterable[Device]) -> None:
    """Between the GPUs of one process, NCCL's kernels may read and write each other's operands directly."""
    if networks.setting("NCCL_P2P_DISABLE") == "1":  # for machines whose peer access does not work
        return
    with _opening:
        everyone = sorted(_ranked.union(devices), key=lambda device: device.index)
        pairs = [pair for pair in combinations(enumerate(everyone), 2) if {pair[0][1], pair[1][1]} - _ranked]
        # A GPU can have only eight peers, so those that NCCL's rings are likeliest to join come first.
        pairs.sort(key=lambda pair: min(apart := pair[1][0] - pair[0][0], len(everyone) - apart))
        for pair in pairs:
            first, second = (device_state(device).backend for _, device in pair)
            first.open_to(second)
            second.open_to(first)
        _ranked.update(everyone)


def _wait(transport: NcclTransport, transports: Sequence[NcclTransport], left: Callable[[], float]) -> None:
    """The ranks cannot yet tell each other of a failure, so all are looked at while one is waited for."""

    def check(waited: float) -> None:
        if waited and not left():
            cause = "a rank has not arrived, or cannot be reached (see NCCL_SOCKET_IFNAME)"
            late = f"joining as rank {transport.rank} did not finish in {transport.timeout:g} s: {cause}"
            transport.abort(Timeout(late))
        for each in transports:
            each.admit()

    waits.wait(transport.supervisor.joined.wait, None, check, "joining")


def _gather_peer_info(
    transports: Sequence[NcclTransport],
    tables: Sequence[Buffer],
    own: Sequence[object],
    left: Callable[[], float],
) -> list[list[Any]]:
    """An all-gather of each rank's address, `check` and secret. It also shows that data gets through."""
    calls = []
    for transport, table, info in zip(transports, tables, own, strict=True):
        table.numpy()[transport.rank] = list(json.dumps(info).encode().ljust(_PEER_INFO_BYTES))
        mine = table[transport.rank]
        calls.append(call := Call(transport, "all_gather", transport.stream))
        call.require_share(call.read(mine), call.write(table))
        transport.latest = calls[-1].label = "joining"
        transport.timeout = left()
    NcclTransport.launch(calls)
    work = {each.pending: each for transport in transports for each in transport.work()}
    for each in work.values():  # as in `_wait`
        waits.wait(each.poll, None, partial(check_work, work), "joining")
    for transport in transports:
        transport.stream.synchronize()
        transport.timeout = transport.settings.timeout
    return [[json.loads(row.tobytes()) for row in table.numpy()] for table in tables]
