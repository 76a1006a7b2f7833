"""Puts torch's work on a cudabind stream, and in order with the stream that its user has."""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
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
    return _Switch(stream, handover)


@lru_cache(maxsize=256)
def _stream_known_as(stream_id: int, device_index: int, device_type: int) -> Any:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


class _Switch:
    """`torch.cuda.stream` alone would open a context on the GPU that was current: GPU 0, on every rank."""

    def __init__(self, stream: Any, handover: Any) -> None:
        self._stream, self._handover = stream, handover

    def __enter__(self) -> None:
        stream, index = self._stream, self._stream.device_index
        self._before = before = _stream_known_as(*torch._C._cuda_getCurrentStream(index))
        self._device = torch.cuda.device(index)
        self._device.__enter__()
        try:
            torch.cuda.set_stream(stream)
            if before.cuda_stream == stream.cuda_stream:  # only the GPU was another
                self._handover = None
            elif self._handover is not None:
                self._handover.record(before)
                self._handover.wait(stream)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        before = self._before
        try:
            torch.cuda.set_stream(before)
            if self._handover is not None:
                self._handover.record(self._stream)
                self._handover.wait(before)
        except RuntimeError:  # after a kernel's fault, which cudabind's next call reports with its cause
            pass
        finally:
            self._device.__exit__(None, None, None)
