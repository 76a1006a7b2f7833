"""Memory that is lent out for a time, and so must know of every block that comes to lie over it.

A buffer that is exported and then wrapped again has a block of its own.
"""

import weakref

from cudabind.core.block import Block

_leases: set[weakref.ref["Lease"]] = set()


class Lease:
    __slots__ = ("__weakref__", "blocks", "end", "start")

    def __init__(self, block: Block, start: int, end: int) -> None:
        self.blocks, self.start, self.end = [block], start, end
        _leases.add(weakref.ref(self, _leases.discard))


def join(block: Block, address: int, nbytes: int) -> None:
    for reference in _leases.copy():
        if (lease := reference()) and lease.start < address + nbytes and address < lease.end:
            lease.blocks.append(block)
