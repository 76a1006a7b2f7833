"""Ownership of handles and addresses.

Whoever uses a handle holds its `Resource`, so closing an object on one thread cannot pull the handle
from under another. Dropping the last reference only queues the release: the garbage collector runs
on any thread at any time, where a driver call could deadlock with a collective.
"""

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, Self, TypeVar

import numpy as np

_T = TypeVar("_T")


class Closeable:
    """Gives `with` to a class that has `close`."""

    __slots__ = ()

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Resource:
    __slots__ = ("token", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        # The collector clears weak references to a cycle before it runs the cycle's finalizers, which
        # may still use the resource. It does not track arrays, so this one dies only when nobody can.
        self.token = np.empty(0)


class _Claim(weakref.ref[Any]):
    __slots__ = ("release", "value")
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    release: Callable[[Any], bool | None]
    value: Any


def _drain(queue: deque[_T]) -> Iterator[_T]:
    with suppress(IndexError):  # another thread took the last one
        while queue:
            yield queue.popleft()


class Resources:
    """The resources of one device."""

    def __init__(self) -> None:
        self._claims: set[_Claim] = set()
        self._dropped: deque[_Claim] = deque()
        self._busy: deque[_Claim] = deque()
        self._spares: dict[Hashable, deque[tuple[Any, Callable[[Any], None]]]] = {}

    def own(self, value: Any, release: Callable[[Any], bool | None]) -> Resource:
        """`release(value)` must not block. It returns False to be called again later."""
        resource = Resource(value)
        # The callback is a builtin: a finalizer written in Python would swallow a Ctrl-C.
        claim = _Claim(resource.token, self._dropped.append)
        claim.value, claim.release = value, release
        self._claims.add(claim)
        return resource

    def collect(self) -> None:
        """Release what has been dropped."""
        if self._busy:
            self._dropped.extend(_drain(self._busy))
        if self._dropped:
            for claim in _drain(self._dropped):
                if claim.release(claim.value) is False:
                    self._busy.append(claim)
                else:
                    self._claims.discard(claim)

    def keep_spare(self, kind: Hashable, value: Any, destroy: Callable[[Any], None]) -> None:
        """Set aside for reuse something whose destruction may wait for the whole device."""
        self._spares.setdefault(kind, deque()).append((value, destroy))

    def take_spare(self, kind: Hashable) -> Any | None:
        try:
            return self._spares[kind].pop()[0]
        except LookupError:
            return None

    def reuse(self, kind: Hashable, create: Callable[[], Any], destroy: Callable[[Any], None]) -> Resource:
        """Own a spare of this kind, or else a new one. It becomes a spare again when dropped."""
        self.collect()
        value = self.take_spare(kind)
        return self.own(create() if value is None else value, lambda it: self.keep_spare(kind, it, destroy))

    def destroy_spares(self) -> None:
        for spares in list(self._spares.values()):
            for value, destroy in _drain(spares):
                destroy(value)
