"""The safetensors format: its dtypes, and its header. The `safetensors` package judges what we read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors

from cudabind._engine.values import as_dtype
from cudabind.errors import BadFile

_DTYPES = {
    **{
        f"{code}{bits}": f"{name}{bits}"
        for code, name in (("I", "int"), ("U", "uint"))
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz"},
    **{"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
_CODES = {name: code for code, name in _DTYPES.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # which NumPy has no dtype for
_METADATA = "__metadata__"
_MOST_HEADER_BYTES = 100_000_000  # that the package reads


class Kind(NamedTuple):
    """Tensors that are alike share one, since a file may have very many."""

    shape: tuple[int, ...]
    code: str
    nbytes: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtype_of(self.code)


@cache
def _dtype_of(code: str) -> np.dtype[Any]:
    return as_dtype("uint8" if code in _PACKED_BITS else _DTYPES[code])


@cache
def code_of(dtype: np.dtype[Any]) -> str | None:
    return _CODES.get(dtype.name)


def read_header(file: BinaryIO) -> tuple[dict[str, Kind], dict[str, int], dict[str, str]]:
    """Each tensor's kind and its offset, in the file's order, and the metadata."""

    @cache
    def kind_of(code: str, *shape: int) -> Kind:
        if code in _PACKED_BITS:
            nbytes, row_bits = (math.prod(part) * _PACKED_BITS[code] for part in (shape, shape[-1:]))
            return Kind((nbytes // 8,) if row_bits % 8 else (*shape[:-1], row_bits // 8), code, nbytes // 8)
        if code not in _DTYPES:
            raise BadFile(f"{file.name} has the dtype {code}, which this cudabind does not know")
        return Kind(shape, code, math.prod(shape) * int(re.findall(r"\d+|$", code)[0] or 8) // 8)

    try:
        with safetensors.safe_open(
            f"/proc/self/fd/{file.fileno()}", "numpy"
        ) as it:  # the very file that is open
            names, metadata = it.offset_keys(), it.metadata() or {}
            kinds = [kind_of(each.get_dtype(), *each.get_shape()) for each in map(it.get_slice, names)]
    except safetensors.SafetensorError as error:
        if (start := file.read(19)).startswith(b"PK\3\4"):
            raise BadFile(f"{file.name} is a zip file, as torch.save and np.savez write") from None
        if start == b"version https://git":
            raise BadFile(f"{file.name} is only a pointer of Git LFS: run `git lfs pull`") from None
        raise BadFile(f"{file.name} is corrupt, cut short or no safetensors file: {error}") from None
    # The package has checked that the tensors lie end to end.
    starts = accumulate([kind.nbytes for kind in kinds], initial=8 + int.from_bytes(file.read(8), "little"))
    return dict(zip(names, kinds, strict=True)), dict(zip(names, starts, strict=False)), metadata


def require_text(metadata: Mapping[str, str]) -> dict[str, str]:
    for key, value in (metadata := dict(metadata)).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata maps strings to strings, not {key!r} to {type(value).__name__}")
    return metadata


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


class Header:
    """Of a file to write. Its tensors lie end to end in this order, and its metadata may grow by `spare`."""

    def __init__(self, tensors: Mapping[str, Any], metadata: Mapping[str, str], spare: int) -> None:
        listed, end = {}, 0
        for name, it in tensors.items():
            if not isinstance(name, str) or name == _METADATA:
                raise TypeError(f"a tensor's name must be a string other than {_METADATA}, not {name!r}")
            if (code := code_of(it.dtype)) is None:
                raise TypeError(f"{name!r} is {it.dtype}, but safetensors has only {', '.join(_CODES)}")
            listed[name] = {"dtype": code, "shape": it.shape, "data_offsets": (end, end := end + it.nbytes)}
        self._listed, self._metadata = _json(listed)[1:-1], require_text(metadata)
        self.nbytes = 8 + (len(self._text({})) + spare + 7) // 8 * 8
        if self.nbytes > _MOST_HEADER_BYTES:
            raise ValueError(f"the names and metadata take {self.nbytes:,} bytes, past the format's 100 MB")

    def _text(self, late: Mapping[str, str]) -> bytes:
        metadata = self._metadata | require_text(late)
        parts = [_json({_METADATA: metadata})[1:-1]] * bool(metadata) + [self._listed] * bool(self._listed)
        return b"{" + b",".join(parts) + b"}"

    def packed(self, late: Mapping[str, str]) -> bytes:
        if len(text := self._text(late)) > (room := self.nbytes - 8):
            raise ValueError(f"the metadata from `finish` takes {len(text) - room} bytes more than its room")
        return room.to_bytes(8, "little") + text.ljust(room)
