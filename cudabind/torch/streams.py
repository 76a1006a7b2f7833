"""Puts torch's work on a cudabind stream, and in order with the stream that its user has."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from cudabind.core import Stream
from cudabind.train.model import DEFAULT_STREAM

_AS_IT_IS = nullcontext()


def as_torch_stream(stream: Stream, place: torch.device) -> Any:
    if stream.handle == DEFAULT_STREAM:  # which torch knows as 0
        return torch.cuda.default_stream(place)
    return torch.cuda.ExternalStream(stream.handle, place)


def current(stream: Any, handover: Any = None) -> AbstractContextManager[None]:
    """Make a torch stream and its GPU current. With an event, work before and after is in order with it."""
    index = stream.device_index
    # As all through a solver's call. The public way to ask takes as long as a launch.
    if (
        torch._C._cuda_getDevice() == index
        and torch._C._cuda_getCurrentRawStream(index) == stream.cuda_stream
    ):
        return _AS_IT_IS
    return _switched(stream, handover)


@contextmanager
def _switched(stream: Any, handover: Any) -> Iterator[None]:
    """`torch.cuda.stream` alone would open a context on the GPU that was current: GPU 0, on every rank."""
    with torch.cuda.device(stream.device_index):
        if (before := torch.cuda.current_stream(stream.device_index)).cuda_stream == stream.cuda_stream:
            yield
            return
        try:
            torch.cuda.set_stream(stream)
            if handover is not None:
                handover.record(before)
                handover.wait(stream)
            yield
        finally:
            torch.cuda.set_stream(before)
            if handover is not None:
                _hand_back(handover, stream, before)


def _hand_back(handover: Any, stream: Any, before: Any) -> None:
    try:
        handover.record(stream)
        handover.wait(before)
    except RuntimeError:  # after a kernel's fault, which cudabind's next call reports with its cause
        return
