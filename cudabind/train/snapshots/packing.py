"""Nested Python state as plain arrays, without pickle: a JSON tree, and an array for each of its leaves."""

import json
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind.core import Buffer, Stream
from cudabind.errors import SnapshotError
from cudabind.train.checks import library
from cudabind.train.distributed.peers import Arrays

Download = Callable[[Buffer], NDArray[Any]]

DTYPES = (  # that a snapshot's tensors may have
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64"),
)
_TREE = "tree"
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# Any other dtype is stored as its bytes, so that reading the file needs no further library.
_STORED_AS_IS = set(DTYPES) - {"bfloat16", "complex64"}


def pack(value: object, path: str, download: Download, in_place: Stream | None = None) -> Arrays:
    """A copy that shares no memory with `value`, which errors call `path`. Waits for tensors on a GPU.

    With a stream, most buffers and tensors on its device are not copied, and give buffers in place of arrays.
    """
    packer = _Packer(download, in_place)
    tree = json.dumps(packer.node(value, path), separators=(",", ":"))
    return packer.arrays | {_TREE: np.frombuffer(tree.encode(), np.uint8)}


def can_stay(buffer: Buffer, stream: Stream | None) -> bool:
    """Whether a copy in the stream's order has its present values. The host may write to pinned memory."""
    return stream is not None and buffer.device is stream.device and not buffer.pinned


def require_packable(value: object, path: str) -> None:
    """Raises what `pack` would, but copies nothing and never waits."""
    _Packer(None).node(value, path)


def unpack(arrays: Arrays) -> Any:
    """A new copy each time. Buffers come back as NumPy arrays, and torch's tensors on the CPU."""
    return _value(json.loads(arrays[_TREE].tobytes()), arrays)


class _Packer:
    """A node is null, a bool, an int, a string, or a list that starts with its kind."""

    def __init__(self, download: Download | None, in_place: Stream | None = None) -> None:
        self.arrays: Arrays = {}
        self._download, self._in_place = download, in_place
        self._enclosing: set[int] = set()

    def node(self, value: Any, path: str) -> object:
        kind = type(value)  # exactly, since a subclass would come back as something else
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return ["float", repr(value)]  # as text, since JSON has no NaN
        if kind is bytes:
            return ["bytes", self._add(np.frombuffer(value, np.uint8))]
        if kind in _MAPPINGS.values() or kind in _COLLECTIONS.values():
            return self._container(value, path)
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic | Buffer):
            return self._array(value, path)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return self._tensor(torch, value, path)
        raise _refusal(path, f"of type {kind.__qualname__}")

    def _container(self, value: Any, path: str) -> object:
        if id(value) in self._enclosing:
            raise _refusal(path, "inside itself")
        self._enclosing.add(id(value))
        if isinstance(value, dict):
            items: list[object] = [
                [self.node(key, f"a key of {path}"), self.node(each, f"{path}[{key!r}]")]
                for key, each in value.items()
            ]
        else:
            items = [self.node(each, f"{path}[{at}]") for at, each in enumerate(value)]
        self._enclosing.remove(id(value))
        return [type(value).__name__, *items]

    def _array(self, value: Any, path: str) -> object:
        dtype = value.dtype
        if dtype.name != "bfloat16" and dtype.kind not in "biufcSUmM":
            raise _refusal(path, f"an array of {dtype}")
        if self._download is None:
            return None
        as_is = dtype.name in _STORED_AS_IS and dtype.isnative
        if not isinstance(value, Buffer):
            array: Any = np.array(value, order="C")
        else:
            array = value if as_is and can_stay(value, self._in_place) else self._download(value)
        name = self._add(array if as_is else array.reshape(-1).view(np.uint8))
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return [kind, name, dtype.name if dtype.name == "bfloat16" else array.dtype.str, array.shape]

    def _tensor(self, torch: Any, value: Any, path: str) -> object:
        if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
            raise _refusal(path, "a sparse, nested, quantized or meta tensor")
        if self._download is None:
            return None
        dtype, stream = str(value.dtype).removeprefix("torch."), self._in_place
        if stream is not None and dtype in _STORED_AS_IS and str(value.device) == str(stream.device):
            buffer: Any = stream.device.wrap(value.detach().resolve_conj().resolve_neg(), stream)
            return ["tensor", self._add(buffer), dtype, list(value.shape)]
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        whole = flat.view(value.shape).copy_(value.detach())  # which waits for torch's current stream
        stored = whole if dtype in _STORED_AS_IS else flat.view(torch.uint8)
        return ["tensor", self._add(stored.numpy()), dtype, list(value.shape)]

    def _add(self, array: NDArray[Any]) -> str:
        self.arrays[name := str(len(self.arrays))] = array
        return name


def _refusal(path: str, what: str) -> SnapshotError:
    return SnapshotError(
        f"a snapshot cannot hold {path}, which is {what}. Give numbers, strings, bytes, None, arrays, "
        "Buffers and dense tensors, in plain dicts, lists, tuples and sets."
    )


def _value(node: Any, arrays: Arrays) -> Any:
    if not isinstance(node, list):
        return node
    kind, *items = node
    if kind == "float":
        return float(items[0])
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_value(key, arrays): _value(each, arrays) for key, each in items})
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_value(each, arrays) for each in items)
    raw = arrays[items[0]].reshape(-1).view(np.uint8)
    if kind == "bytes":
        return raw.tobytes()
    dtype, shape = items[1:]
    if kind == "tensor":
        return tensor_from(raw, dtype, shape)
    if dtype == "bfloat16":
        library("ml_dtypes", "this snapshot holds bfloat16", "bfloat16")  # which tells NumPy of it
    array = raw.copy().view(dtype).reshape(shape)
    return array[()] if kind == "scalar" else array


def tensor_from(raw: NDArray[np.uint8], dtype: str, shape: tuple[int, ...]) -> Any:
    """A new CPU tensor with these bytes. torch takes no bfloat16 from NumPy in any other way."""
    torch = library("torch", "this snapshot holds torch's tensors", "torch")
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if raw.size:
        tensor.view(-1).view(torch.uint8).numpy()[:] = raw
    return tensor
