"""Tells the race checker, the timeline and strict captures what happens.

While there are none, hot paths only test `active`.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

from cudabind._backends.host.stream import running
from cudabind._engine import strict

if TYPE_CHECKING:
    from cudabind._engine import Buffer, StreamState

Poll = Callable[[float], bool]

Operands = tuple[Sequence["Buffer"], Sequence["Buffer"]]  # what an operation reads, and what it writes
Clock = Mapping[Any, int]  # the race checker's note of the work that something comes after
# `_debug` has these two classes, and puts them here.
Checker: TypeAlias = Any
Timeline: TypeAlias = Any

NOTHING: AbstractContextManager[None] = nullcontext()

active: list[bool] = []  # a list, so that the engine can test it without a look-up
_checker: Checker = None
_timeline: Timeline = None
_switching = threading.RLock()


class _ThisThread(threading.local):
    hidden = False  # inside an operation that has been observed as a whole
    unchecked = False
    identity: tuple[int, str] | None = None


this_thread = _ThisThread()


def thread_identity() -> tuple[int, str]:
    """Its number and name. `current_thread` would register a thread of C's, such as autograd's, for good."""
    if this_thread.identity is None:
        number, ident = threading.get_native_id(), threading.get_ident()
        names = (each.name for each in threading.enumerate() if each.ident == ident)
        this_thread.identity = number, next(names, f"thread {number}")
    return this_thread.identity


def _switch() -> None:
    with _switching:
        active[:] = [True] * bool(_checker or _timeline or strict.captures)


def set_checker(checking: Checker) -> None:
    global _checker
    _checker = checking
    _switch()


@contextmanager
def recording(timeline: Timeline) -> Iterator[None]:
    global _timeline
    try:
        with _switching:
            if _timeline is not None:
                raise ValueError("a trace is running already, and it covers every thread")
            _timeline = timeline
            _switch()
        yield
    finally:
        with _switching:
            if _timeline is timeline:
                _timeline = None
                _switch()


@contextmanager
def capturing_strictly(stream: StreamState) -> Iterator[None]:
    entry = threading.get_ident(), stream
    try:
        strict.captures.append(entry)
        _switch()
        yield
    finally:
        with suppress(ValueError):  # after Ctrl-C, or in a forked child
            strict.captures.remove(entry)
        _switch()


def _after_fork() -> None:
    global _timeline, _switching
    _timeline, _switching, this_thread.identity = None, threading.RLock(), None
    strict.captures.clear()
    set_checker(_checker and type(_checker)())  # another thread may have held its lock


os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def unchecked() -> Iterator[None]:
    """Hide from the race checker what this thread reads and writes in a `with` block. Waits still count.

    It is for memory that is shared on purpose, and for kernels that touch only a part of what they are given.
    """
    before = this_thread.unchecked
    try:
        this_thread.unchecked = True
        yield
    finally:
        this_thread.unchecked = before


def checker() -> Checker:
    """For what concerns order. It may be None."""
    return None if this_thread.hidden else _checker


def _access_checker() -> Checker:
    """For what reads or writes. Work that a host stream is running was checked when it was submitted."""
    return None if this_thread.unchecked or hasattr(running, "stream") else checker()


def timed(
    name: str, kind: str, streams: Sequence[StreamState] = (), **details: object
) -> AbstractContextManager[None]:
    if (timeline := _timeline) is None or this_thread.hidden:
        return NOTHING
    timing: AbstractContextManager[None] = timeline.span(name, kind, streams, details)
    return timing


def operation(name: str, kind: str, operands: Mapping[StreamState, Operands]) -> AbstractContextManager[None]:
    """Check an operation now. It is to be enqueued inside the result."""
    strict.check_operation(name, operands)
    if checking := _access_checker():
        checking.enqueue(name, operands)
    if _timeline is None:
        return NOTHING
    sides = [sum(each.nbytes for own in operands.values() for each in own[side]) for side in (0, 1)]
    return timed(name, kind, list(operands), bytes=max(sides))


def check_ahead(name: str, stream: StreamState, dst: object, src: object = None) -> None:
    """For an operation in parts, on buffers or NumPy arrays."""
    if active:
        strict.check_operation(name, [stream])
        if checking := _access_checker():
            checking.ahead(name, stream, dst, src)


def replay(
    stream: StreamState, operands: Sequence[Buffer], history: object, marks: int, summary: str
) -> tuple[Sequence[Clock | None], AbstractContextManager[None]]:
    """As `operation`. It also returns the clocks of the graph's marks."""
    clocks: Sequence[Clock | None] = [None] * marks
    strict.check_operation("a replay", [stream])
    if checking := checker():
        clocks = checking.replay(stream, operands, history if _access_checker() else None, marks)
    return clocks, timed("replay", "graph", [stream], operations=summary)


def ready_on(stream: StreamState, buffer: Buffer, what: str) -> None:
    """New memory is promised in one stream's order only, even where it happens to be ready sooner."""
    if (checking := _access_checker()) and not stream.capturing:
        checking.enqueue(what, {stream: ((), (buffer,))})


def on_host(buffer: Buffer) -> None:
    if checking := _access_checker():
        checking.on_host(buffer)


def renew(buffer: Buffer) -> None:
    """Its owner has ordered the memory after all earlier uses."""
    if checking := checker():
        checking.renew(buffer)


def after_users(buffer: Buffer, stream: StreamState | None) -> None:
    """A stream, or else the host, has been put behind all work on the buffer."""
    if (checking := checker()) and not hasattr(running, "stream") and not (stream and stream.capturing):
        checking.after_users(buffer, stream)


def clock_of(stream: StreamState) -> Clock | None:
    return checking.clock_of(stream) if (checking := checker()) else None


def marked(stream: StreamState) -> None:
    if checking := checker():
        checking.marked(stream)


@contextmanager
def waiting(stream: StreamState, source: str | None, clock: Clock | None) -> Iterator[None]:
    """For around a stream's wait for an event, which may make it join a capture."""
    with timed("wait", "wait", [stream], stream=source):
        yield
    if checking := checker():
        checking.follow(stream, clock or {})


def received(stream: StreamState, sent_after: Clock | None) -> None:
    """For inside a collective, which is hidden: its data comes after the sender's earlier work."""
    if _checker and sent_after is not None:
        _checker.follow(stream, sent_after)


def telling(poll: Poll, clock: Clock | None) -> Poll:
    """The same poll, for the program's own wait: its success orders all that is enqueued later."""
    return checking.telling(poll, clock) if clock and (checking := checker()) else poll
