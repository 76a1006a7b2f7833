"""Tells the means of a loss apart by where they are taken, which is the same in every pass and rank."""

import functools
import itertools
import os
import sys
from types import CodeType, FrameType

import torch

COMPILED = "compiled"
_ADAPTER = os.path.dirname(os.path.dirname(__file__))
_CALLER = os.path.join(_ADAPTER, "forward.py")
_LIBRARIES = os.path.dirname(_ADAPTER) + os.sep, os.path.dirname(torch.__file__) + os.sep


def call_site() -> str:
    """The user's calls that have led here. Compiled code has none, so only their order tells means apart."""
    if torch.compiler.is_dynamo_compiling():
        return COMPILED
    site = ""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (code := frame.f_code).co_filename != _CALLER:
        if not code.co_filename.startswith(_LIBRARIES):
            site += _position(code, frame.f_lasti)
        frame = frame.f_back
    return site


@functools.lru_cache(4096)
def _position(code: CodeType, instruction: int) -> str:
    """With columns, since a line may have several calls. Without the folder, which machines may differ in."""
    position = next(itertools.islice(code.co_positions(), instruction // 2, None), None)
    return f"{os.path.basename(code.co_filename)}{position}"


def may_span_rows(counted: object, rows: int) -> bool:
    """Whether targets or a mask may be a whole batch's, as in a loop over heads and not over rows."""
    if not isinstance(counted, torch.Tensor) or not counted.ndim:
        return False
    if (base := counted._base) is not None and base.shape[:1] == (rows,) and base.is_contiguous():
        reach = sum((extent - 1) * step for extent, step in zip(counted.shape, counted.stride(), strict=True))
        if reach < base.stride(0):
            return False
    return bool(len(counted) % rows == 0 if counted.ndim == 1 else len(counted) == rows)
