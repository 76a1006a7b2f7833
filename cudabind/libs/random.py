from __future__ import annotations

import math
import operator
import threading
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind._backends.host.memory import array_at
from cudabind._engine import Buffer, Stream, as_one_operation, enqueue_call, observers, operand, stream_state
from cudabind._native.libraries import Library
from cudabind.core.kernel import Kernel
from cudabind.errors import CaptureError
from cudabind.libs.handle import Calls, StreamBound, dtype_name

_BITS = "random bits", "kernel"

# cuRAND gives only bits. Once it has drawn from several distributions, no offset finds its place again.
_SHAPE = """
__device__ float fraction(float bits) { return (__float_as_uint(bits) >> 8) * 0x1p-24f; }
__device__ double fraction(double bits) { return ((size_t)__double_as_longlong(bits) >> 11) * 0x1p-53; }

__global__ void shape(REAL* values, size_t pairs, bool normal, REAL shift, REAL scale, REAL most) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i >= pairs) return;
    REAL x = fraction(values[2 * i]), y = fraction(values[2 * i + 1]);
    if (normal) {  // by Box and Muller's method
        REAL radius = sqrt(-2 * log1p(-x));
        x = radius * cospi(2 * y), y = radius * sinpi(2 * y);
    }
    values[2 * i] = fmin(shift + scale * x, most), values[2 * i + 1] = fmin(shift + scale * y, most);
}
"""


def _shape(values: NDArray[Any], pairs: int, normal: bool, shift: float, scale: float, most: float) -> None:
    digits, both = np.finfo(values.dtype).nmant + 1, values.reshape(pairs, 2)
    x, y = (both.view(f"u{values.itemsize}") >> 8 * values.itemsize - digits).T.astype(
        values.dtype
    ) / 2**digits
    if normal:
        radius = np.sqrt(-2 * np.log1p(-x))
        x, y = radius * np.cos(2 * np.pi * y), radius * np.sin(2 * np.pi * y)
    both[:, 0], both[:, 1] = (np.minimum(shift + scale * each, most) for each in (x, y))


SHAPE = {
    dtype: Kernel(_SHAPE.replace("REAL", real), twin=_shape)
    for dtype, real in (("float32", "float"), ("float64", "double"))
}


@lru_cache(64)
@np.errstate(over="ignore", invalid="ignore")
def _range(dtype: np.dtype[Any], low: float, high: float) -> tuple[float, float]:
    """Its width, and its largest number."""
    first, end = dtype.type(low), dtype.type(high)
    if not 0 < end - first < math.inf:
        raise ValueError(f"[{low}, {high}) is not a finite, non-empty range of {dtype}")
    return float(end - first), float(np.nextafter(end, first))


class Random(StreamBound):
    """Seeded random fills on one stream.

    The same seed and calls give the same numbers on one kind of device, but a GPU's (cuRAND's Philox) differ
    from a host device's (NumPy's). Creating one on a GPU may wait for work that is running there.

    Args:
        stream: The stream that runs the fills.
        seed: An integer from 0 to 2**64 - 1.

    Raises:
        Unavailable: cuRAND or NVRTC is missing.
        CaptureError: The stream is capturing.

    Examples:
        >>> out = device.empty(1000, "float32")
        >>> with cb.Random(stream, seed=1) as random:
        ...     random.uniform(out, 2, 3)
        >>> round(float(stream.download(out).mean()), 1)
        2.5
    """

    def __init__(self, stream: Stream, seed: int) -> None:
        super().__init__(stream)
        if not 0 <= (seed := operator.index(seed)) < 2**64:
            raise ValueError(f"seed must be in [0, 2**64), not {seed}")
        self._refuse_capture("seeding a generator")
        self._engine = _Curand(stream, seed) if stream.device.kind == "cuda" else _Numpy(stream, seed)
        self._position = 0  # in words of 32 bits
        self._lock = threading.Lock()  # it is host state, as cuRAND's offset is
        for kernel in SHAPE.values():
            kernel.load(stream.device)

    @property
    def position(self) -> int:
        """How far the generator has got. Set it on one with the same seed to go on with the same numbers.

        On a GPU, the first fill after setting it (`curandSetGeneratorOffset`) waits for the device.
        """
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        if not 0 <= (position := operator.index(position)) < 2**63 or position % 2:
            raise ValueError(f"position must be one that a generator has had, not {position}")
        with self._lock:
            self._open().seek(position)
            self._position = position

    def _fill(self, out: Buffer, *shaping: object) -> None:
        as_one_operation(self.stream, self._draw, out, *shaping, require_open=self._open)

    def _draw(self, out: Buffer, *shaping: object) -> None:
        # Values come in pairs, and cuRAND may store several at once.
        stream, pairs = self.stream, -(-out.size // 2)
        observers.check_ahead("random fill", stream_state(stream), out)
        direct = out.size % 2 == 0 and out.ptr % 32 == 0
        target = out if direct else stream.device.empty(2 * pairs, out.dtype, stream)
        with self._lock:
            self._open().fill_with_bits(target, self._position)
            self._position += target.nbytes // 4
        stream.launch(SHAPE[dtype_name(out.dtype)], -(-pairs // 256), 256, target, pairs, *shaping)
        if not direct:
            stream.copy(out, target[: out.size])

    def _refuse_capture(self, what: str) -> None:
        if self.stream.capturing:  # by cudabind or by another framework
            raise CaptureError(f"{what} cannot be captured in a graph: each replay would repeat its numbers")

    def _checked(self, given: object) -> Buffer:
        self._open()
        self._refuse_capture("a random fill")
        out = operand(self.stream, given, "a random fill's destination")
        if dtype_name(out.dtype) not in SHAPE:
            raise TypeError(f"dtype mismatch: random fills take float32 or float64, not {out.dtype}")
        return out

    def uniform(self, out: object, low: float = 0.0, high: float = 1.0) -> None:
        """Enqueue a fill from a uniform distribution (`curandGenerate`, and a kernel). It does not wait.

        Args:
            out: A C-contiguous array of float32 or float64.
            low: The least value.
            high: The bound, which is never drawn.

        Raises:
            TypeError: `out` has another dtype.
            ValueError: The range is empty or not finite, or `out` is not contiguous.
            CaptureError: The stream is capturing, and every replay would repeat the same numbers.
        """
        out = self._checked(out)
        width, most = _range(out.dtype, float(low), float(high))
        if out.size:
            self._fill(out, False, float(low), width, most)

    def normal(self, out: object, mean: float = 0.0, std: float = 1.0) -> None:
        """Enqueue a fill from a normal distribution (`curandGenerate`, and a kernel). It does not wait.

        Args:
            out: A C-contiguous array of float32 or float64.
            mean: The mean.
            std: The standard deviation.

        Raises:
            TypeError: `out` has another dtype.
            ValueError: `mean` or `std` is not finite, `std` is negative, or `out` is not contiguous.
            CaptureError: The stream is capturing, and every replay would repeat the same numbers.
        """
        out = self._checked(out)
        if not (math.isfinite(mean) and 0 <= std < math.inf):
            raise ValueError(f"mean must be finite and std finite and not negative, not {mean} and {std}")
        if out.size:
            self._fill(out, True, float(mean), float(std), math.inf)


def _status_name(library: Library, code: int) -> str:
    return str(library.ffi.typeof("curandStatus_t").elements.get(code, "an unknown status"))


class _Curand:
    def __init__(self, stream: Stream, seed: int) -> None:
        self._stream = stream
        self._call = call = Calls("curand", stream.device, _status_name)
        philox = call.lib.CURAND_RNG_PSEUDO_PHILOX4_32_10
        self._handle = call.handle(
            "curandGenerator_t", "curandCreateGenerator", "curandDestroyGenerator", philox
        )
        generator = self._handle.value
        call("curandSetStream", generator, call.ffi.cast("cudaStream_t", stream.handle))
        call("curandSetPseudoRandomGeneratorSeed", generator, seed)
        self.seek(0)
        enqueue_call(stream, lambda _: call("curandGenerateSeeds", generator), (), keep=self._handle)

    def seek(self, position: int) -> None:
        self._call("curandSetGeneratorOffset", self._handle.value, position)

    def fill_with_bits(self, out: Buffer, position: int) -> None:
        pointer = self._call.ffi.cast("unsigned int *", out.ptr)
        generate = partial(self._call, "curandGenerate", self._handle.value, pointer, out.nbytes // 4)
        enqueue_call(self._stream, lambda _: generate(), (), (), (out,), _BITS, self._handle)


class _Numpy:
    def __init__(self, stream: Stream, seed: int) -> None:
        self._stream, self._seed = stream, seed

    def seek(self, position: int) -> None:
        """Each fill finds its own place."""

    def fill_with_bits(self, out: Buffer, position: int) -> None:
        words = array_at(out.ptr, (out.nbytes // 8,), np.dtype(np.uint64))
        bits = np.random.PCG64(self._seed).advance(position // 2)
        submit = stream_state(self._stream).owner.backend.submit
        enqueue_call(
            self._stream, submit, (lambda: np.copyto(words, bits.random_raw(len(words))),), (), (out,), _BITS
        )
