"""What the protocols do not say of torch and CuPy. Neither is imported or started here."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cudabind.core.device import Device


def _is_tensor(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def _laziness(array: Any) -> str | None:
    """What torch has only noted on a tensor, and left undone in its memory. DLPack cannot say it."""
    if not _is_tensor(array):
        return None
    if array.is_neg():
        return "negated"
    return "conjugated" if array.is_conj() else "zeroed" if array._is_zerotensor() else None


def resolved(array: Any) -> Any:
    """For taking values: the array, or a copy if its memory does not hold them."""
    if _laziness(array) is None:
        return array
    return array.clone(memory_format=sys.modules["torch"].contiguous_format)


def require_resolved(array: object) -> None:
    if (laziness := _laziness(array)) is not None:
        raise ValueError(
            f"the tensor is lazily {laziness}, so its memory does not hold its values and cannot be shared "
            "or written: use tensor.clone()"
        )


@contextmanager
def exporting(array: object, device: Device) -> Iterator[None]:
    """A producer orders its export after the current device's current stream, so make that the array's.

    The runtime's current device is that of the current context. Popping a context opens no other, whereas
    `cupy.cuda.Device` leaves with `cudaSetDevice`, which would open one on GPU 0.
    """
    if not _is_tensor(array):
        with device.current():
            yield
        return
    cuda = sys.modules["torch"].cuda
    before = cuda.current_device()
    try:
        # While its current device has no context, torch keeps that device's number to itself.
        with device.current(), cuda.device(device.index):
            yield
    finally:
        if cuda.current_device() != before:  # it has one by now, so torch set it, and the pop undid that
            cuda.set_device(before)
