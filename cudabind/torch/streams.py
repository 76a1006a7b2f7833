"""Puts torch's work on a cudabind stream, and in order with the stream that its user has."""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch

from cudabind.core import Stream
from cudabind.train.model import DEFAULT_STREAM

_AS_IT_IS = nullcontext()
_C = torch._C  # whose public wrappers each take as long as a launch


def as_torch_stream(stream: Stream, place: torch.device) -> Any:
    if stream.handle == DEFAULT_STREAM:  # which torch knows as 0
        return torch.cuda.default_stream(place)
    return torch.cuda.ExternalStream(stream.handle, place)


@lru_cache(maxsize=256)
def _stream_known_as(stream_id: int, device_index: int, device_type: int) -> Any:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


class Current:
    """Gives blocks in which a torch stream and its GPU are current."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.index, self._handle = stream, stream.device_index, stream.cuda_stream
        self.identity = stream.stream_id, stream.device_index, stream.device_type

    def block(self, handover: Any = None) -> AbstractContextManager[None]:
        """With an event, the caller's work before and after is in order with the stream."""
        on_device = _C._cuda_getDevice() == self.index
        if _C._cuda_getCurrentRawStream(self.index) != self._handle:
            return _Switch(self, on_device, handover)
        return _AS_IT_IS if on_device else torch.cuda.device(self.index)


class _Switch:
    """`torch.cuda.stream` alone would open a context on the GPU that was current: GPU 0, on every rank."""

    __slots__ = "_before", "_device", "_handover", "_wanted"

    def __init__(self, wanted: Current, on_device: bool, handover: Any) -> None:
        self._wanted, self._handover = wanted, handover
        self._device = None if on_device else torch.cuda.device(wanted.index)

    def __enter__(self) -> None:
        wanted, handover = self._wanted, self._handover
        self._before = before = _C._cuda_getCurrentStream(wanted.index)
        if self._device is not None:
            self._device.__enter__()
        try:
            _C._cuda_setStream(*wanted.identity)
            if handover is not None:
                _C._CudaEventBase.record(handover, _stream_known_as(*before))
                _C._CudaEventBase.wait(handover, wanted.stream)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        before, handover = self._before, self._handover
        try:
            _C._cuda_setStream(*before)
            if handover is not None:
                _C._CudaEventBase.record(handover, self._wanted.stream)
                _C._CudaEventBase.wait(handover, _stream_known_as(*before))
        except RuntimeError:  # after a kernel's fault, which cudabind's next call reports with its cause
            pass
        finally:
            if self._device is not None:
                self._device.__exit__(None, None, None)
