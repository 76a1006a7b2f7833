"""What the protocols do not say of torch and CuPy. Neither is imported or started here."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cudabind._backends.protocol import Backend


def is_tensor(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def laziness(array: Any) -> str | None:
    """What torch has only noted on a tensor, and left undone in its memory. DLPack cannot say it."""
    if not is_tensor(array):
        return None
    if array.is_neg():
        return "negated"
    return "conjugated" if array.is_conj() else "zeroed" if array._is_zerotensor() else None


def resolved(array: Any) -> Any:
    """For taking values: the array, or a copy if its memory does not hold them."""
    if laziness(array) is None:
        return array
    require_memory(array)
    return array.clone(memory_format=sys.modules["torch"].contiguous_format)


def require_memory(tensor: Any) -> None:
    """FSDP, for one, resizes storages to nothing between uses, and torch still exports their tensors."""
    if tensor.numel() and not tensor._is_zerotensor():
        with suppress(RuntimeError):  # a subclass may have no storage
            if not tensor.untyped_storage().nbytes():
                raise ValueError("the tensor has no memory, since its storage was resized to 0 bytes")


def storage_bounds(tensor: Any) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def current_stream(index: int) -> int:
    """torch's, on a GPU."""
    return int(sys.modules["torch"].cuda.current_stream(index).cuda_stream)


def is_plain(kind: type) -> bool:
    """Of a tensor's type."""
    torch = sys.modules["torch"]
    return kind in (torch.Tensor, torch.nn.Parameter)


def storage_under(array: Any, address: int) -> object:
    """A tensor's storage, unless what was exported at `address` is other memory."""
    if is_tensor(array):
        with suppress(RuntimeError):  # a subclass may have none
            if 0 <= address - (storage := array.untyped_storage()).data_ptr() < storage.nbytes():
                return storage
    return None


def for_export(tensor: Any) -> Any:
    if (lazily := laziness(tensor)) is not None:
        raise ValueError(
            f"the tensor is lazily {lazily}, so its memory does not hold its values and cannot be shared "
            "or written: use tensor.clone()"
        )
    require_memory(tensor)
    return tensor.detach()


@contextmanager
def exporting_tensor(backend: Backend, index: int) -> Iterator[None]:
    """Make a GPU torch's current one, and open no context on any other."""
    cuda = sys.modules["torch"].cuda
    before = cuda.current_device()
    try:
        # While its current device has no context, torch keeps that device's number to itself.
        with backend.current(), cuda.device(index):
            yield
    finally:
        if cuda.current_device() != before:  # it has one by now, so torch set it, and the pop undid that
            cuda.set_device(before)
