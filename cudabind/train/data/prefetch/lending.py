"""Hands out views of a slot's buffers, and tells whether any of them, or anything made of them, is alive."""

import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from cudabind.core import Buffer

Wrap = Callable[[Buffer], Any]


class Lender:
    """Counts references, so that a batch costs no finalizer and is known to be free the moment it is."""

    def __init__(self, buffers: Sequence[Buffer], wrap: Wrap | None) -> None:
        self._loan = object()
        self.counters: list[Callable[[], int]] = [partial(sys.getrefcount, self._loan)]
        torch = sys.modules.get("torch") if wrap else None
        # What is wrapped during an evaluation may serve a training step later.
        with torch.inference_mode(False) if torch else nullcontext():
            # Each call gives a new view, which the consumer may close or reshape.
            self.viewers = [self._viewer(buffer.view(keep=self._loan), wrap) for buffer in buffers]
        self.idle = sum(map(operator.call, self.counters))  # their sum while nothing is held

    def _viewer(self, buffer: Buffer, wrap: Wrap | None) -> Callable[[], Any]:
        if wrap is None:
            return buffer.view
        theirs = wrap(buffer.view())
        if (buffer.nbytes and _address_of(theirs) != buffer.ptr) or (
            buffer.shape and len(theirs) != len(buffer)
        ):
            raise ValueError(
                "wrap must return an array with the same memory and rows, as torch.from_dlpack does: it is "
                "called once, and a copy would never see a batch. Cast or move each batch in the loop."
            )
        if isinstance(theirs, Buffer):
            return theirs.view
        torch = sys.modules.get("torch")
        if torch and isinstance(theirs, torch.Tensor) and hasattr(torch._C, "_storage_Use_Count"):
            # Views, exports and what autograd saves all share the storage.
            storage = theirs.untyped_storage()
            self.counters.append(partial(torch._C._storage_Use_Count, storage._cdata))
            # Its one Python object counts once there, however many hold that.
            self.counters.append(partial(sys.getrefcount, storage))
            # Through a slice, torch would tie the slot to the graph of whatever was done to a batch in place.
            return theirs.detach  # type: ignore[no-any-return]
        if type(theirs).__module__.partition(".")[0] in ("numpy", "cupy"):
            # Every view refers to the first array over the memory.
            self.counters.append(partial(sys.getrefcount, theirs[...].base))
            return partial(operator.getitem, theirs, ...)
        return lambda: wrap(buffer.view())  # whose views cannot be counted, but keep their export


def _address_of(array: Any) -> object:
    if isinstance(array, Buffer):
        return array.ptr
    if hasattr(array, "data_ptr"):
        return array.data_ptr()
    interface = getattr(array, "__cuda_array_interface__", None) or getattr(
        array, "__array_interface__", None
    )
    return interface and interface["data"][0]
