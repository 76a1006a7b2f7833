"""A model's weights and gradients."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Final, Self

import numpy as np
from numpy.typing import DTypeLike

from cudabind.core import Buffer, Device

# The C type of each dtype that parameters may have.
REALS = {"float32": "float", "float64": "double"}

_ALIGNMENT = 256


class Parameters:
    """Named weights and gradients, as views of two flat buffers that start as zeros.

    Each parameter is padded to a multiple of 256 bytes. The padding stays zero, so that an update or a
    collective can treat `weights` or `grads` as one array. `dtype` is float32 or float64.
    """

    def __init__(
        self,
        device: Device | str,
        shapes: Mapping[str, int | Sequence[int]],
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.device: Final = Device(device)
        self.dtype: Final = np.dtype(dtype)
        if self.dtype.name not in REALS:
            raise TypeError(f"parameters must be {' or '.join(REALS)}, not {self.dtype}")
        self.shapes: Final = MappingProxyType(
            {name: tuple(np.atleast_1d(shape).tolist()) for name, shape in shapes.items()}
        )
        step = _ALIGNMENT // self.dtype.itemsize
        self._spans: dict[str, slice] = {}
        end = 0
        for name, shape in self.shapes.items():
            if not all(isinstance(extent, int) and extent >= 0 for extent in shape):
                raise ValueError(f"parameter {name!r} has shape {shape}: extents must be integers from 0 up")
            self._spans[name] = slice(end, end + math.prod(shape))
            end += -(-math.prod(shape) // step) * step
        self.weights: Final = self.device.zeros(end, self.dtype)
        self.grads: Final = self.device.zeros(end, self.dtype)

    def _view(self, flat: Buffer, name: str) -> Buffer:
        if name not in self._spans:
            raise KeyError(f"no parameter {name!r}; there are: {', '.join(self._spans)}")
        return flat[self._spans[name]].view(self.shapes[name])

    def weight(self, name: str) -> Buffer:
        return self._view(self.weights, name)

    def grad(self, name: str) -> Buffer:
        return self._view(self.grads, name)

    def close(self) -> None:
        """Close both flat buffers. Views and pending work keep their share. Never waits."""
        self.weights.close()
        self.grads.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
