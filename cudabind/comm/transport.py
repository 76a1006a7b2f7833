"""What the transports share: the issue lock, call numbers, control messages, deadlines and failure."""

from __future__ import annotations

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from cudabind._engine import Buffer, Issuer, WorkHandle, device_state, streams, waits
from cudabind.comm.calls import Call
from cudabind.comm.ranks import describe_ranks
from cudabind.core.device import Device
from cudabind.errors import Aborted, Error, NcclError, Timeout

UNIQUE_ID_BYTES = 128
STATUS_QUERY_SECONDS = 0.5  # that a failure waits to hear what the other ranks are doing

# What a status query says of a rank that will make no more calls.
GONE, SILENT, LEFT = "gone", "not answering", "has closed the communicator"


class Settings(NamedTuple):
    timeout: float
    check: bool = False
    network: str | None = None
    library: str | None = None
    plain: bool = False
    blocking: bool = False


@dataclass(frozen=True)
class UserBuffer:
    """An allocation from `Comm.empty`."""

    address: int
    nbytes: int
    kept: object


class Transport(Issuer, ABC):
    """One rank of a communicator."""

    name: ClassVar[str]

    def __init__(self, device: Device, rank: int, size: int, settings: Settings) -> None:
        super().__init__(device, rank, size)
        self.settings = settings
        self.timeout = settings.timeout
        self.stream = device.stream(name=f"rank {rank}")  # for the calls that take none
        self.compares = False  # whether the ranks must send each other the signature of each call
        self.registered: dict[UserBuffer, Any] = {}  # which keeps them
        self._lock = threading.RLock()
        self._explaining = threading.RLock()
        self._messages: dict[tuple[str, int], Any] = {}
        self._message_arrived = threading.Event()

    @staticmethod
    @abstractmethod
    def launch(calls: Sequence[Call]) -> list[str | None]:
        """Put the calls on their streams, together. They may be of several transports of this class.

        Returns what ranks that disagree are to be told.
        """

    @abstractmethod
    def prepare_float8(self, call: Call, src: Buffer) -> None:
        """Make a reduction of 8-bit floats one that can run here, or raise."""

    @abstractmethod
    def post(self, rank: int, topic: str, body: Any) -> None:
        """Have something that JSON can hold delivered to a rank, if it is there. Never waits.

        It replaces a control message on the same topic that has not been taken, which None withdraws.
        """

    @abstractmethod
    def flush(self, timeout: float) -> bool:
        """Wait until what was posted has been delivered, or cannot be. Return False if time ran out."""

    @abstractmethod
    def query_statuses(self, timeout: float) -> dict[int, str]:
        """The `status` of each other rank."""

    @abstractmethod
    def new_id(self) -> bytes: ...

    @abstractmethod
    def join_new(self, unique_id: bytes, rank: int, size: int, timeout: float, seconds: float) -> Transport:
        """A rank of another communicator with the same device and settings. Waits at most `seconds`."""

    @abstractmethod
    def leave(self) -> None:
        """The rank's last handle is closing, and nothing has failed."""

    @abstractmethod
    def wait_for_teardown(self, timeout: float) -> None: ...

    @abstractmethod
    def _stop(self, failure: Error, spread: bool) -> None:
        """End the pending work, and with `spread` the other ranks' too. Called once, and must not wait."""

    @abstractmethod
    def _look_for_failure(self, operation: str) -> bool:
        """Abort if there is one. Return False if it was not possible to look."""

    def release(self) -> None:
        """The last step of closing, after a failure too. Never waits."""
        self.leaving = True
        self.registered.clear()
        self.stream.close()

    def allocator(self) -> tuple[Callable[[int], int], Callable[[int], object]]:
        """What allocates and what frees memory that can be registered. They outlive the communicator."""
        backend = device_state(self.device).backend
        return lambda nbytes: backend.allocate(nbytes, None), backend.free

    def register(self, memory: UserBuffer, symmetric: bool) -> None:
        self.registered[memory] = None  # only NCCL has a use for it

    def unregister(self, memory: UserBuffer) -> None:
        del self.registered[memory]

    def deliver(self, sender: int, topic: str, body: Any) -> None:
        self._messages[topic, sender] = body
        self._message_arrived.set()

    def has_message(self, sender: int, topic: str) -> bool:
        return self._messages.get((topic, sender)) is not None

    def take(
        self, senders: Iterable[int], topic: str, check: Callable[[float, list[int]], object]
    ) -> dict[int, Any]:
        """Wait for a control message from each sender. `check(seconds, missing)` must raise in the end."""
        missing: list[int] = []
        bodies: dict[int, Any] = dict.fromkeys(senders)

        def arrived(seconds: float) -> bool:
            self._message_arrived.clear()
            bodies.update({sender: self._messages.get((topic, sender)) for sender in bodies})
            missing[:] = [sender for sender, body in bodies.items() if body is None]
            if missing:
                self._message_arrived.wait(seconds)
            return not missing

        waits.wait(arrived, None, lambda waited: missing and check(waited, missing), topic)
        for sender in bodies:
            self._messages.pop((topic, sender), None)
        return bodies

    def work(self) -> list[WorkHandle]:
        """Of this rank's calls that no wait has seen succeed."""
        everything = (
            handle for stream in streams(device_state(self.device)) for handle in stream.work.values()
        )
        return [handle for handle in everything if handle.issuer is self]

    def drain(self) -> None:
        for handle in self.work():
            waits.wait(handle.poll, None, handle.check, handle.operation)

    def status(self) -> str:
        """What this rank is doing, for the others' error messages. Asks nothing of the device."""
        if self.leaving:
            return LEFT
        if self.failure is None:
            for handle in self.work():
                if oldest := handle.pending.oldest():
                    return f"its stream has not finished {oldest[1]}"
        if self.calling:
            return f"waiting in {self.latest}"
        return f"has made no call since {self.latest or 'joining'}"

    def abort(self, failure: Error, spread: bool = True) -> None:
        """Fail all waits and later calls, on every rank. The first failure stands. Never waits."""
        with self._lock:
            if self.failure is not None:
                return
            self.failure = copy.copy(failure)  # without the traceback, which holds buffers
        self._stop(self.failure, spread)

    def abort_after(self, operation: str | None, error: BaseException) -> None:
        """A call that was cut short leaves the ranks out of step."""
        self.abort(
            Aborted(f"the communicator was aborted: {operation} on rank {self.rank} ended with {error!r}")
        )

    def abort_with_statuses(self, failure: NcclError | Timeout) -> None:
        """Abort, with an error that says what each of the other ranks is doing."""
        with self._explaining:
            if self.failure is None:
                *head, text = failure.args
                kind: type[Error] = type(failure)
                self.abort(
                    kind(*head, f"{text} {describe_ranks(self.query_statuses(STATUS_QUERY_SECONDS))}".strip())
                )

    def time_out(self, operation: str, timeout: float) -> None:
        self.abort_with_statuses(Timeout(f"{operation} on rank {self.rank} did not finish in {timeout:g} s."))

    def check(self, operation: str, waited: float, timeout: float | None = None) -> bool:
        timeout = self.timeout if timeout is None else timeout
        looked = self.failure is None and self._look_for_failure(operation)
        if self.failure is None and waited > timeout:
            self.time_out(operation, timeout)
        if self.failure is not None:
            raise copy.copy(self.failure)
        return looked
