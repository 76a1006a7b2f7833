from __future__ import annotations

import math
import operator
import threading
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cudabind._backends.host_memory import array_at
from cudabind._native.libraries import Library
from cudabind.core.buffer import Buffer, require_operand
from cudabind.core.kernel import Kernel
from cudabind.core.stream import Stream
from cudabind.libs.handle import Calls, StreamBound

_STRETCH = """
__global__ void stretch(REAL* values, size_t count, REAL low, REAL high, REAL below_high) {
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < count) values[i] = fmin(low + (1 - values[i]) * (high - low), below_high);
}
"""


def _stretch(values: NDArray[Any], count: int, low: float, high: float, below_high: float) -> None:
    values[...] = np.minimum(low + (1 - values) * (high - low), below_high)


# Takes cuRAND's (0, 1] to [low, high).
STRETCH = {
    dtype: Kernel(_STRETCH.replace("REAL", real), twin=_stretch)
    for dtype, real in (("float32", "float"), ("float64", "double"))
}


class Random(StreamBound):
    """Seeded random fills on one stream, for float32 and float64 buffers.

    The same seed and calls give the same numbers on one kind of device, but a GPU's (cuRAND's Philox)
    differ from a host's (NumPy's). Creating one on a GPU may wait for work that is running there.
    Fills cannot be captured, since every replay would repeat the same numbers.
    """

    def __init__(self, stream: Stream, seed: int) -> None:
        super().__init__(stream)
        if not 0 <= (seed := operator.index(seed)) < 2**64:
            raise ValueError(f"seed must be in [0, 2**64), not {seed}")
        stream._refuse_capture("seeding a generator")
        self._engine = _Curand(stream, seed) if stream.device.kind == "cuda" else _Numpy(stream, seed)
        for kernel in STRETCH.values():
            kernel.load(stream.device)

    @property
    def position(self) -> int:
        """How far the generator has got. One with the same seed that is set to it gives the same numbers.

        On a GPU, the first fill after setting it waits for the device.
        """
        return int(self._open().position)

    @position.setter
    def position(self, position: int) -> None:
        if not 0 <= (position := operator.index(position)) < 2**63:
            raise ValueError(f"position must be in [0, 2**63), not {position}")
        self._open().seek(position)

    def _checked(self, out: Buffer) -> Any:
        engine = self._open()
        require_operand(out, self.stream.device, "a random fill's destination")
        if out.dtype.name not in STRETCH:
            raise TypeError(f"dtype mismatch: random fills take float32 or float64, not {out.dtype}")
        self.stream._refuse_capture("a random fill")
        return engine

    def uniform(self, out: Buffer, low: float = 0.0, high: float = 1.0) -> None:
        """Enqueue a fill from [low, high). The stream keeps `out` alive."""
        engine, real = self._checked(out), out.dtype.type
        with np.errstate(over="ignore", invalid="ignore"):
            if not 0 < real(high) - real(low) < math.inf:
                raise ValueError(f"[{low}, {high}) is not a finite, non-empty range of {out.dtype}")
        if out.size:
            engine.draw(out, "Uniform")
            below_high = np.nextafter(real(high), real(low))
            grid = -(-out.size // 256)
            self.stream.launch(STRETCH[out.dtype.name], grid, 256, out, out.size, low, high, below_high)

    def normal(self, out: Buffer, mean: float = 0.0, std: float = 1.0) -> None:
        """Enqueue a fill from a normal distribution. The stream keeps `out` alive."""
        engine = self._checked(out)
        if not (math.isfinite(mean) and 0 <= std < math.inf):
            raise ValueError(f"mean must be finite and std finite and not negative, not {mean} and {std}")
        if out.size:
            engine.draw(out, "Normal", float(mean), float(std))


def _status_name(library: Library, code: int) -> str:
    return str(library.ffi.typeof("curandStatus_t").elements.get(code, "an unknown status"))


class _Curand:
    def __init__(self, stream: Stream, seed: int) -> None:
        self._stream = stream
        self._call = call = Calls("curand", stream.device, _status_name)
        self._lock = threading.Lock()  # the generator's offset is host state
        philox = call.lib.CURAND_RNG_PSEUDO_PHILOX4_32_10
        self._handle = call.handle(
            "curandGenerator_t", "curandCreateGenerator", "curandDestroyGenerator", philox
        )
        generator = self._handle.value
        call("curandSetStream", generator, call.ffi.cast("cudaStream_t", stream.handle))
        call("curandSetPseudoRandomGeneratorSeed", generator, seed)
        self.seek(0)
        stream._enqueue(lambda _: call("curandGenerateSeeds", generator), (), keep=self._handle)

    def seek(self, position: int) -> None:
        with self._lock:
            self._call("curandSetGeneratorOffset", self._handle.value, position)
            self.position = position

    def draw(self, out: Buffer, distribution: str, *parameters: float) -> None:
        # cuRAND writes normal values in pairs, and may store several values at once.
        direct = out.size % 2 == 0 and out._ptr % 32 == 0
        target = (
            out if direct else self._stream.device.empty(out.size + out.size % 2, out.dtype, self._stream)
        )
        double = out.dtype == np.float64
        function = f"curandGenerate{distribution}{'Double' if double else ''}"
        pointer = self._call.ffi.cast("double *" if double else "float *", target._ptr)
        generate = partial(self._call, function, self._handle.value, pointer, target.size, *parameters)
        with self._lock:
            self._stream._enqueue(lambda _: generate(), (), (), (target,), self._handle)
            self.position += target.size  # as cuRAND's offset does, whatever the dtype
        if not direct:
            self._stream.copy(out, target[: out.size])


class _Numpy:
    def __init__(self, stream: Stream, seed: int) -> None:
        self._stream, self._seed, self.position = stream, seed, 0
        self._lock = threading.Lock()

    def seek(self, position: int) -> None:
        self.position = position

    def draw(self, out: Buffer, distribution: str, *parameters: float) -> None:
        array = array_at(out._ptr, out.shape, out.dtype, out.nbytes)
        with self._lock:
            generator = np.random.default_rng(self._seed << 64 | self.position)
            self.position += out.size

        def generate() -> None:
            if distribution == "Uniform":
                array[...] = 1 - generator.random(array.shape, array.dtype)
            else:
                mean, std = parameters
                array[...] = generator.normal(mean, std, array.shape)

        self._stream._enqueue(self._stream._backend.submit, (generate,), (), (out,))
