"""Tensors in the order of their memory, and as cudabind's buffers."""

from collections.abc import Mapping

import numpy as np
import torch

from cudabind.core import Buffer, Stream

Named = dict[str, torch.Tensor]


def address(tensor: torch.Tensor) -> int | None:
    return tensor.data_ptr() if tensor.layout == torch.strided else None


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes, outermost first. Keeping them keeps channels_last."""
    axes = range(tensor.ndim)
    return (
        list(axes)
        if address(tensor) is None or tensor.is_contiguous()
        else sorted(axes, key=lambda axis: -tensor.stride(axis))
    )


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor | None:
    """A contiguous view, or None if it is sparse or expanded."""
    if tensor.layout != torch.strided:
        return None
    return view if (view := tensor.detach().permute(memory_order(tensor))).is_contiguous() else None


def usual_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """Undoes `memory_order`."""
    return tuple(np.argsort(memory_order(tensor)).tolist())


def as_buffers(tensors: Named, stream: Stream) -> dict[str, Buffer]:
    buffers = {}
    for name, tensor in tensors.items():
        if (dense := in_memory_order(tensor)) is None:
            raise ValueError(
                f"{name} is sparse or expanded, and cannot be saved or shared: make it contiguous, "
                "or register it with persistent=False"
            )
        buffers[name] = stream.device.wrap(dense, stream)
    return buffers


def as_bytes(
    tensors: Named, stream: Stream, place: torch.device, known: Mapping[str, Buffer]
) -> dict[str, Buffer]:
    """Of those that are dense and in `place`. Wrapping is slow, so `known` buffers serve while they fit."""
    buffers = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.device != place or tensor.is_conj() or tensor.is_neg():
            continue
        if (old := known.get(name)) and (old.ptr, old.nbytes) == (tensor.data_ptr(), tensor.nbytes):
            buffers[name] = old
        elif (dense := in_memory_order(tensor)) is not None:
            buffers[name] = stream.device.wrap(
                dense.as_strided([dense.numel()], [1]).view(torch.uint8), stream
            )
    return buffers
