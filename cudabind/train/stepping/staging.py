"""Gives a graph its batches at fixed addresses, where their own would need too many graphs."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from cudabind.core import Buffer, Stream
from cudabind.train.stepping.segments import MOST_GRAPHS

_MOST_ADDRESSES, _MOST_LAYOUTS = 8, 2  # that are replayed where they lie: some slots, full and short
_MOST_REMEMBERED = 4096


class Staging:
    """For one kind of pass. A copy on the device is cheap, but it shows in a step of 150 microseconds."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._addresses: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._copies: dict[Hashable, list[Buffer]] = {}

    def key_for(self, buffers: Sequence[Buffer]) -> tuple[Hashable, Hashable | None]:
        """Their layout, and their addresses or else None if they are to be copied."""
        layout = tuple([(each.shape, each.dtype) for each in buffers])
        if layout in self._copies:
            return layout, None
        if len(self._addresses) >= _MOST_REMEMBERED:
            self._addresses.popitem()
        known, addresses = self._addresses[layout], tuple([each.ptr for each in buffers])
        if addresses not in known:
            if len(known) >= _MOST_ADDRESSES or len(self._addresses) > _MOST_LAYOUTS:
                return layout, None
            known.add(addresses)
        return layout, addresses

    def copies_of(self, layout: Hashable, buffers: Sequence[Buffer]) -> Sequence[Buffer] | None:
        """None if there is no room for another layout."""
        stream = self._stream
        if (copies := self._copies.get(layout)) is None:
            if len(self._copies) >= MOST_GRAPHS:
                return None
            copies = self._copies[layout] = [
                stream.device.empty(it.shape, it.dtype, stream) for it in buffers
            ]
        for copy, buffer in zip(copies, buffers, strict=True):
            stream.copy(copy, buffer)
        return copies
