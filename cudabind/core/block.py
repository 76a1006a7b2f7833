"""What a buffer and its views share: the memory's owner, and who may use it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from cudabind.core.lane import Lane, lanes
from cudabind.core.resources import Resource

if TYPE_CHECKING:
    from cudabind.core.device import Device
    from cudabind.core.stream import Stream


class Block:
    """Streams and graphs hold this. The memory lives as long as `owner`.

    `reader` and `writer` are the device whose work may read and write the memory, or None. So one
    comparison tells a hot path that a buffer is open, addressable, on its device and not read-only.
    """

    __slots__ = ("__weakref__", "_declared", "fault", "owner", "reader", "writer")

    def __init__(self, owner: object, reader: Device | None, writer: Device | None) -> None:
        self.owner = owner
        self.reader = reader
        self.writer = writer
        self.fault: str | None = None  # why the memory can no longer be used
        self._declared: Resource | None = None

    def anchor(self) -> object:
        """For arrays that leave cudabind, which cannot be revoked."""
        return self, self.owner

    def declared(self, device: Device) -> dict[Hashable, Stream]:
        """Streams with work that cudabind cannot see. They take over the owner when this block dies."""
        if self._declared is None:
            made = device._resources.own((self.owner, {}), _hand_over)
            self._declared = self._declared or made  # another thread may have been quicker
        streams: dict[Hashable, Stream] = self._declared.value[1]
        return streams

    def users(self, declared: bool = False) -> list[Lane]:
        """The lanes with pending work on this memory and, if asked, those that were declared for it."""
        users = [lane for lane in lanes() if lane.uses(self)]
        if declared and (claim := self._declared) is not None:
            users += [stream._lane for stream in list(claim.value[1].values())]
        return users

    def revoke(self, fault: str, users: list[Lane]) -> None:
        """Make every buffer over this block unusable. Its `users` keep the memory for their work."""
        self.fault, self.reader, self.writer = fault, None, None
        for lane in users:
            lane.held.append((self.owner,))
        self.owner = self._declared = None


class WrappedBlock(Block):
    """Of the caller's array. If it has `array`, the race checker remembers its uses while that one lives."""

    __slots__ = ("array",)

    array: Callable[[], object]


def _hand_over(declared: tuple[object, dict[Hashable, Stream]]) -> None:
    owner, streams = declared
    for stream in streams.values():
        stream._lane.held.append((owner,))
    for stream in streams.values():  # apart, so that Ctrl-C in one sweep leaves no stream out
        stream._lane.sweep()


CLOSED = Block(None, None, None)
CLOSED.fault = "is closed"
