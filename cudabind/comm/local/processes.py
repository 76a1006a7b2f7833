"""Communicators among the host devices of one machine's processes, for development and tests.

Ranks send each other each call's signature and slot, so a call waits for the other ranks to call, but never
for the device. Each stream then copies in the others' operands, and makes its own result by the in-process
algorithms. So the results are those of threads, bit for bit.
"""

from __future__ import annotations

import atexit
import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from cudabind._backends.host.stream import Fallible
from cudabind._engine import Buffer, Stream, enqueue_call, stream_state, touch, waits
from cudabind.comm.bootstrap import rendezvous
from cudabind.comm.calls import Call, difference
from cudabind.comm.control.linked import FLUSH_SECONDS, GRACE_SECONDS, LinkedTransport
from cudabind.comm.control.peers import Peers
from cudabind.comm.local import in_process, moves
from cudabind.comm.local.slots import Slot, Step, run_steps
from cudabind.comm.transport import GONE, LEFT, Settings, Transport
from cudabind.core.device import Device
from cudabind.core.sharing import offers, sockets
from cudabind.errors import Aborted, Closed, Error

_PROGRAM = os.urandom(8).hex()  # since processes of two containers can have one id
_open: set[SharedMemoryTransport] = set()


class _Use:
    """One call's use of its rank's slot, and what the other ranks have said of theirs."""

    def __init__(self, call: Call, slot: Slot, number: int) -> None:
        self.call, self.slot, self.number = call, slot, number
        self.ranks = call.route or range(call.transport.size)
        self.others = [rank for rank in self.ranks if rank != call.transport.rank]
        self.said: dict[int, dict[str, Any]] = {}


class SharedMemoryTransport(LinkedTransport):
    name = "shared-memory"

    def __init__(self, device: Device, rank: int, size: int, settings: Settings) -> None:
        super().__init__(device, rank, size, settings)
        self._slots = {0: Slot.create(device, size, 0)}  # one for each call of a group
        self._opened: dict[tuple[int, int], tuple[Any, Slot]] = {}  # by rank and place
        self._uses = 0
        self._links: dict[int, offers.Link] = {}  # without those that exited during the join
        self._left: set[int] = set()

    def meet(self, name: str, seconds: float) -> None:
        listener = sockets.listen(address := f"cudabind rank {os.urandom(16).hex()}")
        try:
            own = address, self._slots[0].description[0]
            everyone = rendezvous.gather(name, self.rank, self.size, own, seconds, self.timeout)
            for rank, (_, owner) in enumerate(everyone):
                with suppress(Closed):
                    self._links[rank] = offers.link_to(owner)
            self.peers = Peers(self.rank, listener, [each for each, _ in everyone], b"", self.answer)
        except BaseException:
            listener.close()
            self.release()
            raise
        _open.add(self)

    @staticmethod
    def launch(calls: Sequence[Any]) -> list[str | None]:
        places = Counter[Transport]()
        uses = []
        for call in calls:
            if call.peer != call.transport.rank:
                uses.append(call.transport._announce(call, places[call.transport]))  # noqa: SLF001
                places[call.transport] += 1
        differences = [use.call.transport._hear(use) for use in uses]  # noqa: SLF001
        _enqueue([use for use, differs in zip(uses, differences, strict=True) if not differs])
        to_self: dict[object, list[Call]] = {}
        for call in calls:
            if call.peer == call.transport.rank:
                to_self.setdefault((call.transport, call.number), []).append(call)
        for pair in to_self.values():
            moves.perform(pair)
        return differences

    def _announce(self, call: Call, place: int) -> _Use:
        nbytes = 0 if call.src is None else call.src.nbytes
        if place not in self._slots or self._slots[place].room < nbytes:
            self._slots[place] = Slot.create(self.device, self.size, nbytes + nbytes // 4)
        self._uses += 1
        use = _Use(call, self._slots[place], self._uses)
        said = {
            "signature": call.signature(),
            "place": place,
            "slot": use.slot.description,
            "number": use.number,
            "gives": call.src is not None,
        }
        for rank in use.others:
            self.post(rank, call.topic, said)
        return use

    def answer(self, sender: int, topic: str, body: Any) -> str | None:
        if topic == "left":
            self._left.add(sender)
            return None
        if isinstance(body, dict) and "slot" in body and not (self.failed or self.leaving):
            body["slot"] = self._open_slot(sender, body["place"], body["slot"])
        return super().answer(sender, topic, body)

    def _open_slot(self, sender: int, place: int, described: Any) -> Slot | None:
        """The sender keeps a slot until this rank has taken part in its call, unless that is not run."""
        try:
            if self._opened.get((sender, place), (None,))[0] != described:
                slot = Slot.open(self.device, self.size, described, self.timeout)
                self._opened[sender, place] = described, slot
            return self._opened[sender, place][1]
        except Exception as error:
            if not isinstance(error, Closed):
                self.abort_after(f"opening rank {sender}'s memory", error)
            return None

    def _hear(self, use: _Use) -> str | None:
        """Wait for the other ranks to make the call, and say how theirs differ."""
        call = use.call

        def check(waited: float, missing: Sequence[int]) -> None:
            for rank in filter(self.has_gone, use.others):
                has_died = rank not in self._left and moves.moves_data(call)  # and its stream with it
                if has_died or not self.has_message(rank, call.topic):
                    self.lose(rank, call.label)
            self.check(call.label, waited, call.timeout)

        use.said = self.take(use.others, call.topic, check)
        signatures = {rank: said["signature"] for rank, said in use.said.items()}
        differs = difference(call, {**signatures, self.rank: call.signature()})
        for rank, said in use.said.items():
            if not (differs or isinstance(said["slot"], Slot)):
                self.lose(rank, call.label)
        self.admit()
        return differs

    def has_gone(self, rank: int) -> bool:
        link = self._links.get(rank)
        return link is None or link.ended.is_set() or rank in self._left

    def known_status(self, rank: int) -> str:
        # A dead rank's forked child may hold its socket open, so that asking would take the whole timeout.
        return LEFT if rank in self._left else GONE * self.has_gone(rank)

    def lose(self, rank: int, operation: str) -> None:
        cause = "closed the communicator" if rank in self._left else "has exited"
        self.abort(Aborted(f"{operation} on rank {self.rank} cannot finish: rank {rank} {cause}"))

    def prepare_float8(self, call: Call, src: Buffer) -> None:
        pass

    def status(self) -> str:
        for work in self.work():
            work.poll(0)
        return super().status()

    def new_id(self) -> bytes:
        return in_process.unique_id()

    def join_new(self, unique_id: bytes, rank: int, size: int, timeout: float, seconds: float) -> Transport:
        return join(self.device, unique_id, rank, size, self.settings._replace(timeout=timeout), seconds)

    def leave(self) -> None:
        with self.issue_lock:
            self.leaving = True
        self.drain()  # the others may be waiting for this rank's stream
        self.post_to_others("left", LEFT)

    def release(self) -> None:
        _open.discard(self)
        super().release()
        if self.peers is not None:
            self.peers.close(FLUSH_SECONDS)
        self._slots, self._opened, self._links = {}, {}, {}

    def wait_for_teardown(self, timeout: float) -> None:
        self.flush(min(timeout, FLUSH_SECONDS))

    def _stop(self, failure: Error, spread: bool) -> None:
        if spread:
            self.spread(failure)

    def _look_for_failure(self, operation: str) -> bool:
        return True  # the stream's work finds a rank that has gone


def _enqueue(uses: Sequence[_Use]) -> None:
    by_stream: dict[Stream, list[_Use]] = {}
    for use in uses:
        if moves.moves_data(use.call):
            by_stream.setdefault(use.call.stream, []).append(use)
    for stream, own in by_stream.items():
        sources = [_sources(use) for use in own]
        steps = [step for use, each in zip(own, sources, strict=True) for step in _steps(use, each)]
        work = Fallible(partial(run_steps, steps), partial(_abort_for_stream, [use.call for use in own]))
        operands = [buffer for each in sources for buffer in each.values()]
        enqueue_call(stream, stream_state(stream).owner.backend.submit, (work,), operands, keep=steps)
        for use, each in zip(own, sources, strict=True):
            call = use.call
            moves.perform_own_part(call, use.ranks, each)
            touch(stream, call.reads, call.writes, {call.transport: call.label})


def _abort_for_stream(calls: Sequence[Call]) -> None:
    for call in calls:
        cause = "earlier work on its stream has failed, or its program is exiting"
        call.transport.abort(Aborted(f"{call.label} on rank {call.transport.rank} cannot run: {cause}"))


def _sources(use: _Use) -> dict[int, Buffer]:
    """By rank: what this rank gives, and room for what it takes."""
    call, sources = use.call, {}
    if call.src is not None:
        sources[call.transport.rank] = moves.scaled_source(call)
    if call.dst is not None:
        like = call.dst if call.src is None else call.src
        count = like.size * (call.transport.size if call.name == "scatter" and call.src is None else 1)
        givers = (rank for rank, said in use.said.items() if said["gives"])
        sources |= {rank: call.stream.device.empty(count, like.dtype, call.stream) for rank in givers}
    return sources


def _steps(use: _Use, sources: dict[int, Buffer]) -> list[Step]:
    transport, slot, label = use.call.transport, use.slot, use.call.label
    assert isinstance(transport, SharedMemoryTransport)
    rank, (before, readers) = transport.rank, slot.latest
    slot.latest = use.number, use.ranks

    def span(of: int) -> tuple[int, int]:
        return (sources[of].ptr, sources[of].nbytes) if of in sources else (0, 0)

    def failed() -> bool:
        return transport.failed

    def is_lost(theirs: Slot, number: int, other: int) -> bool:
        if transport.has_gone(other) and theirs.counters[other] < number:
            transport.lose(other, label)
        return False

    steps = [
        Step(slot, readers, before, (slot.data, *span(rank)), rank, use.number, transport.has_gone, failed)
    ]
    for other, said in use.said.items():
        theirs, number, (address, nbytes) = said["slot"], said["number"], span(other)
        lost = partial(is_lost, theirs, number)
        steps.append(
            Step(theirs, [other], number, (address, theirs.data, nbytes), rank, number, lost, failed)
        )
    return steps


def join(device: Device, key: bytes, rank: int, size: int, settings: Settings, seconds: float) -> Transport:
    """Wait until every rank has come with the same id. If they are all of this process, as its threads."""
    in_process.require_host_id(key)
    left, name = waits.countdown(seconds), f"cudabind join {hashlib.sha256(key).hexdigest()[:32]}"
    programs = rendezvous.gather(name, rank, size, f"{_PROGRAM} {os.getpid()}", seconds, settings.timeout)
    if len(set(programs)) == 1:
        return in_process.join(device, key, rank, size, settings, left())
    transport = SharedMemoryTransport(device, rank, size, settings)
    transport.meet(f"{name} again", left())
    return transport


@atexit.register
def _finish_calls() -> None:
    """Host streams skip their work at exit, and the other ranks may be waiting for it."""
    left = waits.countdown(GRACE_SECONDS)
    for transport in list(_open):
        for work in transport.work():
            with suppress(Error):
                work.poll(left())
        transport.flush(FLUSH_SECONDS)


os.register_at_fork(after_in_child=_open.clear)
