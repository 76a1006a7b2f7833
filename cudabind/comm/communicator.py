from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Literal, NoReturn, overload

from cudabind._engine import Buffer, Closeable, device_state, waits
from cudabind._engine.values import DTypeLike, ShapeLike
from cudabind.comm import user_buffers
from cudabind.comm.bootstrap import launchers
from cudabind.comm.bootstrap.applicants import TELLING_SECONDS, Applicant, refusing
from cudabind.comm.control import regrouping
from cudabind.comm.local import in_process
from cudabind.comm.nccl import joining, networks
from cudabind.comm.nccl.transport import NcclTransport
from cudabind.comm.operations import Operations
from cudabind.comm.ranks import as_rank
from cudabind.comm.transport import UNIQUE_ID_BYTES, Settings, Transport
from cudabind.core.device import Device
from cudabind.errors import Aborted, Closed, Unavailable

DEFAULT_TIMEOUT = 300.0
_TEARDOWN_SECONDS = 1.0  # NCCL's abort takes half of this, unless another communicator is stuck
_LONGEST_REASON = 500

_Network = Literal["tcp", "rdma", "infiniband", "roce"] | None
_Path = str | os.PathLike[str] | None


class _Owners:
    """The open handles on one rank."""

    def __init__(self) -> None:
        self.tokens: set[object] = set()
        self.lock = threading.RLock()


class Comm(Closeable, Operations):
    """One rank's handle on a communicator. All ranks must make the same collectives in the same order.

    The constructor waits until every rank has joined with the same id (`ncclCommInitRankConfig`). GPUs join
    from any process, and host devices from the threads and processes of one machine. `from_env`, `connect`
    and `init_all` pass the id around for you.

    Each operation enqueues on `stream`, which keeps the operands alive. An operand is a buffer, or any array
    that `Device.wrap` takes. An operation may wait for other ranks to make their calls, but never for the
    device. Bad operands raise `ValueError` or `TypeError`, and leave the communicator usable. After a
    failure, operations and the waits behind them raise `Timeout`, `NcclError` or `Aborted`. A failure on
    one rank aborts all of them, and so does an exception that leaves the `with` block.

    Args:
        device: This rank's device.
        unique_id: What `Comm.unique_id` gave to one of the ranks.
        rank: This rank's number, from 0.
        size: The number of ranks.
        timeout: Seconds for joining, for closing, and for each unfinished call.
        check: Whether the ranks compare each call before it runs. All must give the same.
        network: The network that NCCL must use between machines.
        library: The path of the NCCL to load.
        plain: Make only the NCCL calls that the program asks for, and open no other port, so that the
            other ranks may be any library's. It rules out `check`, `split` and `shrink`.
        blocking: Use NCCL's blocking mode. Calls are cheaper, but one that is stuck obeys neither its
            deadline nor Ctrl-C.

    Raises:
        Timeout: A rank did not arrive in time.
        Unavailable: NCCL, or the required network, is missing.

    Examples:
        >>> with cb.Comm(device, cb.Comm.unique_id(device), rank=0, size=1) as comm:
        ...     buffer = stream.upload([1, 2])
        ...     comm.all_reduce(buffer, stream=stream)
        ...     stream.download(buffer)
        array([1, 2])
    """

    def __init__(
        self,
        device: Device | str,
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        check: bool = False,
        network: _Network = None,
        library: _Path = None,
        plain: bool = False,
        blocking: bool = False,
    ) -> None:
        if isinstance(unique_id, str):
            raise TypeError(
                "a unique id is bytes: turn it back with bytes.fromhex, or however it became text"
            )
        unique_id = bytes(memoryview(unique_id))
        if len(unique_id) != UNIQUE_ID_BYTES:
            raise ValueError(f"a unique id has {UNIQUE_ID_BYTES} bytes, not {len(unique_id)}")
        settings = _settings(timeout, check, network, library, blocking, plain)
        rank, size = as_rank(rank, size), operator.index(size)
        self._attach(_join(Device(device), unique_id, rank, size, settings, settings.timeout), _Owners())

    def _attach(self, transport: Transport, owners: _Owners) -> None:
        self._transport, self._owners, self._token = transport, owners, object()
        self._home, self._leaving = device_state(transport.device), False
        owners.tokens.add(self._token)

    @classmethod
    def _over(cls, transport: Transport, owners: _Owners | None = None) -> Comm:
        comm: Comm = cls.__new__(cls)
        comm._attach(transport, owners or _Owners())
        return comm

    @staticmethod
    def unique_id(device: Device | str, *, library: _Path = None) -> bytes:
        """A new id of 128 bytes (`ncclGetUniqueId`). One rank makes it, and sends it to all. Never waits.

        Args:
            device: A device of the kind that the ranks have.
            library: As for `Comm`.
        """
        return _id_maker(Device(device), _settings(DEFAULT_TIMEOUT, False, None, library, False))()

    @classmethod
    def init_all(
        cls,
        devices: Iterable[Device | str],
        timeout: float = DEFAULT_TIMEOUT,
        *,
        transport: Literal["nccl", "in-process"] | None = None,
        check: bool = False,
        library: _Path = None,
        blocking: bool = False,
    ) -> list[Comm]:
        """Join all ranks in this process, and wait until they have joined. Other arguments are as for `Comm`.

        Args:
            devices: One for each rank. A GPU may be listed more than once.
            transport: By default NCCL for distinct GPUs, and in-process for host devices and shared GPUs.

        Returns:
            A handle for each device, in rank order. Give each to a thread, or make their calls in a `group`.

        Raises:
            ValueError: The devices are of both kinds, or NCCL is asked for ranks that share a GPU.
        """
        members = [Device(device) for device in devices]
        settings = _settings(timeout, check, None, library, blocking)
        if len({device.kind for device in members}) != 1:
            raise ValueError(f"a communicator needs devices, all GPUs or all host devices, not {members}")
        distinct_gpus = _takes_nccl(members[0]) and len(set(members)) == len(members)
        if transport == "in-process" or (transport is None and not distinct_gpus):
            return [cls._over(each) for each in in_process.join_all(members, settings)]
        if transport not in ("nccl", None):
            raise ValueError(f'transport must be "nccl" or "in-process", not {transport!r}')
        if not distinct_gpus:
            raise ValueError(f"NCCL needs a GPU of its own for each rank, not {members}")
        unique_id = _id_maker(members[0], settings)()
        joined = joining.join(dict(enumerate(members)), unique_id, len(members), settings, settings.timeout)
        return [cls._over(each) for each in joined]

    @classmethod
    def connect(
        cls,
        device: Device | str,
        address: str,
        rank: int,
        size: int,
        *,
        secret: str | bytes | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        check: bool = False,
        network: _Network = None,
        library: _Path = None,
        blocking: bool = False,
    ) -> Comm:
        """Join with no launcher, and wait for all ranks. Other arguments and errors are as for `Comm`.

        Args:
            address: "host:port", where rank 0 serves the id.
            secret: What all ranks must know. It defaults to $CUDABIND_SECRET. Without one, the address must
                be on loopback, and only this user's processes can join.

        Raises:
            Aborted: Another rank has said that it cannot join.
            ValueError: The secret or the size is not rank 0's, or the rank is taken.
        """
        from cudabind.comm.bootstrap import rendezvous  # asyncio is slow to import

        rank, size = as_rank(rank, size), operator.index(size)
        share_id = partial(rendezvous.share_id, address, rank, size, secret)
        settings = partial(_settings, timeout, check, network, library, blocking)
        return cls._over(_join_through(share_id, partial(Device, device), rank, size, settings))

    @classmethod
    def from_env(
        cls,
        device: Device | str | None = None,
        *,
        secret: str | bytes | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        check: bool = False,
        network: _Network = None,
        library: _Path = None,
        blocking: bool = False,
    ) -> Comm:
        """Join the job that torchrun, mpirun or srun started, and wait for all ranks.

        The id goes through torchrun's store or MPI where there is one, and otherwise as in `connect`, whose
        other arguments and errors apply.

        Args:
            device: By default the GPU of the local rank.

        Raises:
            Unavailable: No launcher's variables are set, or the local rank has no GPU.
        """
        from cudabind.comm.bootstrap import channels  # asyncio is slow to import

        place = launchers.find_place()
        share_id = partial(channels.share_id, place, secret)
        own = partial(launchers.local_gpu, place) if device is None else partial(Device, device)
        settings = partial(_settings, timeout, check, network, library, blocking)
        return cls._over(_join_through(share_id, own, place.rank, place.size, settings))

    @staticmethod
    def launched() -> tuple[int, int, int | None] | None:
        """The rank, size and local rank that torchrun, mpirun or srun gave this process, or else None."""
        place = launchers.find_launched()
        return place and (place.rank, place.size, place.local_rank)

    @property
    def device(self) -> Device:
        """This rank's device."""
        return self._transport.device

    @property
    def rank(self) -> int:
        """From 0 to `size - 1`."""
        return self._transport.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._transport.size

    @property
    def transport(self) -> str:
        """One of "nccl", "in-process", and "shared-memory" for the host devices of several processes."""
        return self._transport.name

    @property
    def capturable(self) -> bool:
        """Whether collectives can go into a graph. Then every rank must capture, or none."""
        return self._transport.capturable

    @property
    def nccl_version(self) -> tuple[int, ...] | None:
        """Such as (2, 28, 9), or None on another transport."""
        return self._transport.handle.library.version if isinstance(self._transport, NcclTransport) else None

    @property
    def handle(self) -> int:
        """The `ncclComm_t`, for other libraries. Valid until the communicator is closed, fails or is aborted.

        Use it on one thread at a time, between cudabind's calls. Unless it is `blocking`, a call on it may
        return `ncclInProgress`. Another transport raises `Unavailable`.
        """
        transport = self._open()
        if not isinstance(transport, NcclTransport):
            raise Unavailable(f"{self} has no ncclComm_t")
        transport.admit()
        return transport.handle.address

    def empty(self, shape: ShapeLike, dtype: DTypeLike) -> Buffer:
        """Uninitialised device memory from NCCL's allocator (`ncclMemAlloc`), which `register` takes.

        It is ready for any stream, and outlives the communicator. The call may wait for the whole device, so
        make it while no collective is pending. The arguments are as for `Device.empty`.

        Raises:
            OutOfMemory: The device has no room.
            Unavailable: NCCL is older than 2.19.
        """
        return user_buffers.empty(self._open(), shape, dtype)

    def register(self, buffer: Buffer, *, symmetric: bool = False) -> None:
        """Let NCCL use a buffer's memory directly (`ncclCommRegister`), and not through buffers of its own.

        All ranks register a call's operands, or none does. The communicator keeps the memory until
        `unregister`, or until it ends.

        Args:
            buffer: From `empty`. Its whole allocation is registered.
            symmetric: Make it a window (`ncclCommWindowRegister`). All ranks then call this with buffers of
                one size, and wait for each other.

        Raises:
            ValueError: The buffer is not from `empty`, or is registered already.
            Unavailable: A window needs NCCL 2.27.
        """
        user_buffers.register(self._open(), buffer, bool(symmetric))

    def unregister(self, buffer: Buffer) -> None:
        """Wait for this rank's calls, and undo `register` (`ncclCommDeregister`, `ncclCommWindowDeregister`).

        Raises:
            ValueError: The buffer is not registered, or a graph that captured the communicator is open.
        """
        user_buffers.unregister(self._open(), buffer)

    @property
    def timeout(self) -> float:
        """The seconds that this rank allows an unfinished call. Can be set, for all copies of the handle."""
        return self._transport.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._transport.timeout = waits.seconds_allowed(seconds)

    def _open(self) -> Transport:
        transport = self._transport
        if self._home.forked or self._token not in self._owners.tokens:
            self._home.refuse_forked()
            raise Closed(f"{self} is closed")
        return transport

    def raise_if_failed(self) -> None:
        """Raise what a wait would, if the communicator has failed or was aborted. Waits for no work."""
        transport = self._open()
        transport.check(transport.latest or "joining", 0)

    def copy(self) -> Comm:
        """Another handle on this rank, for another thread. The last one to close leaves the communicator."""
        with self._owners.lock:
            return self._over(self._open(), self._owners)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self} cannot be pickled or copied: use its copy method")

    def _inherited(self, timeout: float | None) -> float:
        return self.timeout if timeout is None else waits.seconds_allowed(timeout)

    def duplicate(self, *, timeout: float | None = None) -> Comm:
        """An independent communicator of the same ranks. See `split`."""
        return self.split(0, timeout=timeout)

    @overload
    def split(self, color: int, key: int = 0, *, timeout: float | None = None) -> Comm: ...
    @overload
    def split(self, color: int | None, key: int = 0, *, timeout: float | None = None) -> Comm | None: ...
    def split(self, color: int | None, key: int = 0, *, timeout: float | None = None) -> Comm | None:
        """An independent communicator of some ranks, with this one's settings.

        All ranks call this, and wait for each other. The new communicator is joined afresh.

        Args:
            color: Ranks with the same color come together. A rank with None gets None.
            key: Orders the new ranks. Ties keep their present order.
            timeout: For this call and the new communicator. It defaults to this one's.

        Raises:
            Timeout: A rank did not call it in time.
            ValueError: The communicator is plain.
        """
        child = regrouping.split(self._open(), color, key, self._inherited(timeout))
        return None if child is None else self._over(child)

    def shrink(self, exclude: Iterable[int] | None = None, *, timeout: float | None = None) -> Comm:
        """As `duplicate`, without some ranks, which do not call it. It also works after a failure.

        It first waits for this rank's unfinished calls to succeed or fail, and then for the ranks that stay.
        Close this communicator afterwards, and not before.

        Args:
            exclude: The ranks to leave out. By default, those that have died, have closed, or do not answer
                within 5 seconds.
            timeout: As for `split`.

        Raises:
            Aborted: Without `exclude`, too few ranks are left. So that a job cannot go on in two halves, more
                than half must stay, or exactly half with rank 0.
            Timeout: A rank did not call it in time. It can be tried again.
        """
        return self._over(regrouping.shrink(self._open(), exclude, self._inherited(timeout)))

    def abort(self, *, timeout: float = _TEARDOWN_SECONDS, reason: str = "") -> None:
        """Stop pending calls on all ranks (`ncclCommAbort`). Their waits and all later calls raise `Aborted`.

        Any thread may call it. On a closed handle it does nothing.

        Args:
            timeout: Seconds to wait for NCCL's clean-up, which otherwise goes on in the background.
            reason: Text for the end of the error.
        """
        timeout, transport = waits.seconds_allowed(timeout), self._transport
        if (self._token in self._owners.tokens or self._leaving) and not self._home.forked:
            because = f": {reason[:_LONGEST_REASON]}" if reason else ""
            transport.abort(Aborted(f"the communicator was aborted by rank {self.rank}{because}"))
            transport.wait_for_teardown(timeout)

    def close(self) -> None:
        """Give up this handle. A rank's last one leaves (`ncclCommFinalize`, `ncclCommDestroy`).

        Unless the transport is in-process, that waits for the rank's calls, and closes their graphs.

        Raises:
            Timeout: A call or NCCL did not finish in time, so the communicator was aborted.
        """
        self._close(_TEARDOWN_SECONDS)

    def _close(self, timeout: float) -> None:
        owners, transport = self._owners, self._transport
        if self._home.forked:  # the communicator is the parent's
            return
        with owners.lock:
            if self._token not in owners.tokens:
                return
            self._leaving = len(owners.tokens) == 1
            owners.tokens.remove(self._token)
            if owners.tokens:
                return
        try:
            if not transport.failed:
                transport.leave()
        except BaseException as error:
            transport.abort_after("close", error)
            raise
        finally:
            self._leaving = False
            transport.release()
        if transport.failed:
            transport.wait_for_teardown(timeout)

    def __exit__(self, *exception: object) -> None:
        if exception[0] is None or (isinstance(exception[1], SystemExit) and exception[1].code in (0, None)):
            return self.close()
        self.abort(timeout=0)  # the peers may never make the calls that closing would wait for
        self._close(0)

    def __repr__(self) -> str:
        return f"Comm(rank {self.rank} of {self.size} on {self.device}, {self.transport})"


def _settings(
    timeout: float, check: bool, network: _Network, library: _Path, blocking: bool, plain: bool = False
) -> Settings:
    if plain and check:
        raise ValueError("check=True needs cudabind on every rank, so a plain communicator cannot have it")
    networks.require(network)
    path = None if library is None else os.fspath(library)
    return Settings(waits.seconds_allowed(timeout), bool(check), network, path, bool(plain), bool(blocking))


def _takes_nccl(device: Device) -> bool:
    return device.kind == "cuda"


def _id_maker(device: Device, settings: Settings) -> Callable[[], bytes]:
    if not _takes_nccl(device):
        return in_process.unique_id
    return partial(joining.prepare(settings).unique_id, device)


def _join_through(
    share_id: Callable[[Callable[[], bytes], float, Applicant], bytes],
    find_device: Callable[[], Device],
    rank: int,
    size: int,
    find_settings: Callable[[], Settings],
) -> Transport:
    """A rank that finds that it cannot join still goes to the others, to tell them so."""
    try:
        device, settings = find_device(), find_settings()
        new_id = _id_maker(device, settings)
        device_state(device)
    except Exception as error:
        with suppress(Exception):  # its own error says more
            share_id(bytes, TELLING_SECONDS, refusing(error))
        raise
    left = waits.countdown(settings.timeout)
    applicant = Applicant("a GPU" if _takes_nccl(device) else f"a host device on {in_process.machine()}")
    return _join(device, share_id(new_id, settings.timeout, applicant), rank, size, settings, left())


def _join(
    device: Device, unique_id: bytes, rank: int, size: int, settings: Settings, seconds: float
) -> Transport:
    if not _takes_nccl(device):
        from cudabind.comm.local import processes  # asyncio is slow to import

        return processes.join(device, unique_id, rank, size, settings, seconds)
    if in_process.is_host_id(unique_id):
        raise ValueError(f"{device} cannot join with an id that was made for a host device")
    return joining.join({rank: device}, unique_id, size, settings, seconds)[0]
