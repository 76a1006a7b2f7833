"""Packs a kernel's argument that is a struct."""

import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from cudabind._engine import Buffer, Stream, operand

_TENSOR_MAP_BYTES = 128
_CTYPES = (ctypes.Structure, ctypes.Union, ctypes.Array)


class Struct:
    """Its bytes, the buffers that it points to, what else they need alive, and its value for a twin."""

    def __init__(self, stream: Stream, value: object, role: str) -> None:
        self._stream, self._role = stream, role
        self.reads: list[Buffer] = []
        self.writes: list[Buffer] = []
        self.keep: list[object] = []
        if not isinstance(value, tuple) and _is_array(value):
            raise TypeError(f"{role} is no pointer with a *, so an array goes in a tuple, as a field does")
        self.data, _, self.twin = self._field(value)

    def _field(self, value: Any) -> tuple[bytes, int, object]:
        """Its bytes, their alignment, and a value that later changes to this one do not reach."""
        if isinstance(value, tuple):
            data, most, twins = b"", 1, []
            for own, alignment, twin in map(self._field, value):
                data, most = data + bytes(-len(data) % alignment) + own, max(most, alignment)
                twins.append(twin)
            return (data + bytes(-len(data) % most)) or b"\0", most, tuple(twins)
        if value is None:
            return bytes(8), 8, None
        if _is_array(value):
            buffer = operand(self._stream, value, f"a field of {self._role}", "", True)
            (self.reads if buffer.readonly else self.writes).append(buffer)
            return buffer.ptr.to_bytes(8, "little"), 8, buffer
        if isinstance(value, np.generic | np.ndarray) and not value.dtype.hasobject:
            return value.tobytes(), value.dtype.alignment, value.copy()
        if isinstance(value, _CTYPES):
            return bytes(value), ctypes.alignment(value), type(value).from_buffer_copy(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value), 1, bytes(value)
        for address in _tensor_map(value):
            self.keep.append(value)  # which keeps the memory that it describes
            return ctypes.string_at(address, _TENSOR_MAP_BYTES), _TENSOR_MAP_BYTES, value
        raise TypeError(
            f"{self._role} cannot take {type(value).__name__}, whose layout in C is unknown. Give a NumPy "
            "scalar such as np.int32(1), a record, a ctypes structure, bytes, a tensor map, or a tuple of "
            "those and of arrays."
        )


def _is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):  # CuPy's users give a struct as an array of one record
        return not (value.dtype.names and value.size == 1)
    if isinstance(value, np.generic):  # which has __dlpack__ from NumPy 2.6 on
        return False
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _tensor_map(value: Any) -> Iterator[int]:
    """The address of its bytes, if it is cuda.bindings' or cuda.core's."""
    if type(value).__name__.removesuffix("_st") == "CUtensorMap":
        yield value.getPtr()
    elif type(value).__name__ == "TensorMapDescriptor":
        # cuda.core shows them only to the packer of its own launches.
        packer = sys.modules[type(value).__module__.rpartition(".")[0] + "._kernel_arg_handler"].ParamHolder
        packed = packer([value])
        yield ctypes.c_size_t.from_address(packed.ptr).value
