"""A model's weights and gradients."""

import fnmatch
import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Final, Self

import numpy as np
from numpy.typing import DTypeLike

from cudabind.core import Buffer, Device, Kernel
from cudabind.train.checks import within

# The C type of each dtype that parameters may have.
REALS = {"float32": "float", "float64": "double"}

ALIGNMENT = 256
MOST_PARTS = 1024  # the flat buffers are followed by the room to make so many equal ones

# A cleared gradient. Adding anything to it, even 0, loses its sign, so it shows what a step did not use.
UNTOUCHED = -0.0


def for_each_real(source: str, twin: Callable[..., None]) -> dict[str, Kernel]:
    """A kernel by the name of each dtype, whose C type takes the place of REAL."""
    return {dtype: Kernel(source.replace("REAL", real), twin=twin) for dtype, real in REALS.items()}


class Parameters:
    """Named weights and gradients, as views of two flat buffers. Waits until those are zeroed.

    Each parameter is padded to a multiple of 256 bytes. The padding stays zero, so that an update or a
    collective can treat `weights` or `grads` as one array. Each flat buffer is followed by 256 KiB of room
    for `in_parts`.

    Args:
        device: Where they are allocated.
        shapes: Each parameter's shape, by name.
        dtype: float32 or float64.
        lr_mult: Factors of the optimizer's rate. A key is a name, or a pattern such as "*.bias". The last key
            that matches counts.
        decay_mult: Factors of the optimizer's weight decay, with the same kind of keys.

    Attributes:
        weights: All weights, flat.
        grads: All gradients, laid out as `weights`. They are cleared to -0.0, which marks them as unused.

    Raises:
        TypeError: `dtype` is another.
        ValueError: A key matches no parameter.

    Examples:
        >>> parameters = train.Parameters("host", {"w": (3, 2), "b": 2}, decay_mult={"b": 0})
        >>> parameters.weight("w").shape, parameters.span("b")
        ((3, 2), slice(64, 66, None))
    """

    def __init__(
        self,
        device: Device | str,
        shapes: Mapping[str, int | Sequence[int]],
        *,
        dtype: DTypeLike = np.float32,
        lr_mult: Mapping[str, float] | None = None,
        decay_mult: Mapping[str, float] | None = None,
    ) -> None:
        self.device: Final[Device] = Device(device)
        self.dtype: Final[np.dtype[Any]] = np.dtype(dtype)
        if self.dtype.name not in REALS:
            raise TypeError(f"parameters must be {' or '.join(REALS)}, not {self.dtype}")
        self.shapes: Final[Mapping[str, tuple[int, ...]]] = MappingProxyType(
            {name: tuple(np.atleast_1d(shape).tolist()) for name, shape in shapes.items()}
        )
        self.lr_mult: Final[Mapping[str, float]] = self._by_name("lr_mult", lr_mult or {})
        self.decay_mult: Final[Mapping[str, float]] = self._by_name("decay_mult", decay_mult or {})
        step = ALIGNMENT // self.dtype.itemsize
        self._spans: dict[str, slice] = {}
        end = 0
        for name, shape in self.shapes.items():
            if not all(isinstance(extent, int) and extent >= 0 for extent in shape):
                raise ValueError(f"parameter {name!r} has shape {shape}: extents must be integers from 0 up")
            self._spans[name] = slice(end, end + math.prod(shape))
            end += -(-math.prod(shape) // step) * step
        room = end + (MOST_PARTS - 1) * step
        self._padded = self.device.zeros(room, self.dtype), self.device.empty(room, self.dtype)
        self.weights: Final[Buffer] = self._padded[0][:end]
        self.grads: Final[Buffer] = self._padded[1][:end]
        self._listener: Callable[[Sequence[str]], object] | None = None  # a solver's, for `ready`
        with self.device.stream() as stream:
            stream.fill(self._padded[1], UNTOUCHED)
            stream.synchronize()

    def _by_name(self, what: str, given: Mapping[str, float]) -> Mapping[str, float]:
        factors = dict.fromkeys(self.shapes, 1.0)
        for key, factor in given.items():
            if not (names := [key] if key in factors else fnmatch.filter(factors, key)):
                raise ValueError(f"{what} has {key!r}, which matches none of: {', '.join(factors)}")
            factors.update(dict.fromkeys(names, within(0, math.inf, f"{what}[{key!r}]", factor)))
        return MappingProxyType(factors)

    def span(self, name: str) -> slice:
        """Where a parameter lies in the flat buffers, without its padding.

        Raises:
            KeyError: There is no parameter of this name.
        """
        if name not in self._spans:
            raise KeyError(f"no parameter {name!r}; there are: {', '.join(self._spans)}")
        return self._spans[name]

    def _view(self, flat: Buffer, name: str) -> Buffer:
        return flat[self.span(name)].view(self.shapes[name])

    def weight(self, name: str) -> Buffer:
        """A view of `weights`, in the parameter's shape, which keeps the memory alive. Never waits."""
        return self._view(self.weights, name)

    def grad(self, name: str) -> Buffer:
        """As `weight`, of `grads`."""
        return self._view(self.grads, name)

    def ready(self, *names: str) -> None:
        """Say in `forward_backward` that its last addition to these gradients is enqueued. Never waits.

        Ranks may then exchange them during the rest of the pass, which must not use them. The call is
        optional.

        Raises:
            KeyError: There is no parameter of such a name.
        """
        for name in names:
            self.span(name)
        if self._listener is not None:
            self._listener(names)

    def in_parts(self, count: int) -> tuple[Buffer, Buffer]:
        """Views of `weights` and `grads` as `count` equal, aligned rows, padded at the end. Never waits.

        Raises:
            ValueError: `count` is not from 1 to 1,024.
        """
        if not 1 <= count <= MOST_PARTS:
            raise ValueError(f"the weights can be split into 1 to {MOST_PARTS} parts, not {count}")
        step = ALIGNMENT // self.dtype.itemsize
        length = -(-self.weights.size // (count * step)) * step
        weights, grads = (each[: count * length].view((count, length)) for each in self._padded)
        return weights, grads

    def close(self) -> None:
        """Close both flat buffers. Views and pending work keep their share. Never waits."""
        for buffer in (self.weights, self.grads, *self._padded):
            buffer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
