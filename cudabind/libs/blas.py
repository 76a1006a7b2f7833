from __future__ import annotations

import threading
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cudabind._backends.host.memory import array_at
from cudabind._engine import Buffer, Stream, as_one_operation, enqueue_call, operand, overlap, stream_state
from cudabind._native.libraries import Library
from cudabind.libs.handle import Calls, StreamBound

_TYPES = {"float32": "CUDA_R_32F", "float16": "CUDA_R_16F", "bfloat16": "CUDA_R_16BF"}
_ROLES = "gemm's a", "gemm's b", "gemm's out"
_GEMM = "gemm", "kernel"
_WORKSPACE_BYTES = 32 << 20  # what cuBLAS asks for on Hopper


class _Plan(NamedTuple):
    """A product that has been checked, as cuBLAS takes it: column-major, and so as b' a' = (a b)'."""

    transposed: tuple[bool, bool]
    extents: tuple[int, int, int]
    strides: tuple[int, ...]  # from row to row of a, b and out, in elements
    types: tuple[str, str]  # of the inputs, and of the output


@lru_cache(1024)
def _plan(transpose_a: bool, transpose_b: bool, *layouts: Any) -> _Plan:
    """`layouts` are the shapes of a, b and out, and then their dtypes."""
    (a, b, out), (of_a, of_b, of_out) = shapes, _ = layouts[:3], layouts[3:]
    for role, shape in zip(_ROLES, shapes, strict=True):
        if len(shape) != 2 or max(shape) >= 2**31:
            raise ValueError(f"{role} must be a matrix with extents below 2**31, not of shape {shape}")
    if of_a.name not in _TYPES or of_b != of_a or of_out not in (of_a, np.float32):
        raise TypeError(
            f"dtype mismatch: gemm cannot multiply {of_a} by {of_b} into {of_out}. "
            f"The inputs must share one of {', '.join(_TYPES)}, and the output must have that or float32."
        )
    left, right = a[:: -1 if transpose_a else 1], b[:: -1 if transpose_b else 1]
    if left[1] != right[0] or out != (left[0], right[1]):
        raise ValueError(f"size mismatch: gemm cannot multiply {left} by {right} into {out}")
    strides, types = tuple(max(shape[1], 1) for shape in shapes), (_TYPES[of_a.name], _TYPES[of_out.name])
    return _Plan((transpose_b, transpose_a), (out[1], out[0], left[1]), strides, types)


class Blas(StreamBound):
    """Matrix products on one stream. On a GPU this is a cuBLAS handle with a 32 MiB workspace.

    A graph that captured its products uses that workspace too, so replay the graph on the same stream, or
    order it with that stream. On a host device NumPy does the work.

    Args:
        stream: The stream that runs the products.
        tf32: Let a GPU round float32 inputs to 10 bits of mantissa, and use its tensor cores.

    Raises:
        Unavailable: cuBLAS is missing.

    Examples:
        >>> a, out = stream.upload(np.array([[1, 2], [3, 4]], "float32")), device.empty((2, 2), "float32")
        >>> with cb.Blas(stream) as blas:
        ...     blas.gemm(a, a, out)
        >>> stream.download(out).tolist()
        [[7.0, 10.0], [15.0, 22.0]]
    """

    def __init__(self, stream: Stream, *, tf32: bool = False) -> None:
        super().__init__(stream)
        self._engine = _Cublas(stream, tf32) if stream.device.kind == "cuda" else _Numpy(stream)

    def gemm(
        self,
        a: object,
        b: object,
        out: object,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        """Enqueue `out = alpha * a @ b + beta * out`, summing in float32 (`cublasGemmEx`).

        Only the first product of a kind may wait, while cuBLAS loads its kernel.

        Args:
            a: A C-contiguous matrix of float32, float16 or bfloat16.
            b: Another, of the same dtype.
            out: The result, of that dtype or float32.
            transpose_a: Use the transpose of `a`.
            transpose_b: Use the transpose of `b`.
            alpha: The factor of the product.
            beta: The factor of `out`. With 0, `out` is not read.

        Raises:
            ValueError: The shapes do not fit, an operand is not contiguous, or `out` overlaps an input.
            TypeError: The dtypes do not fit.
        """
        self._open()
        stream, (role_a, role_b, role_out) = self.stream, _ROLES
        a, b, out = operand(stream, a, role_a), operand(stream, b, role_b), operand(stream, out, role_out)
        layouts = a.shape, b.shape, out.shape, a.dtype, b.dtype, out.dtype
        plan = _plan(bool(transpose_a), bool(transpose_b), *layouts)
        if overlap(out, a) or overlap(out, b):
            raise ValueError("gemm's out overlaps an input")
        if out.size:
            scalars = float(alpha), float(beta)
            as_one_operation(stream, self._gemm, plan, a, b, out, *scalars, require_open=self._open)

    def _gemm(self, *args: object) -> None:
        """A sequence keeps this, and not the engine, so that `close` releases the handle."""
        self._open().gemm(*args)


def _status_name(library: Library, code: int) -> str:
    return str(library.ffi.string(library.lib.cublasGetStatusName(code)).decode())


class _Cublas:
    def __init__(self, stream: Stream, tf32: bool) -> None:
        self._stream = stream
        self._call = call = Calls("cublas", stream.device, _status_name)
        self._compute = call.lib.CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 else call.lib.CUBLAS_COMPUTE_32F
        self._lock = threading.Lock()  # two products at once would interleave in the workspace
        self._alpha, self._beta = call.ffi.new("float *"), call.ffi.new("float *")
        self._handle = call.handle("cublasHandle_t", "cublasCreate_v2", "cublasDestroy_v2")
        # Without a workspace of ours, cuBLAS would allocate inside graphs. Setting the stream resets it.
        self._workspace = stream.device.empty(_WORKSPACE_BYTES, np.uint8)
        handle, cast = self._handle.value, call.ffi.cast
        call("cublasSetMathMode", handle, call.lib.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
        call("cublasSetStream_v2", handle, cast("cudaStream_t", stream.handle))
        call("cublasSetWorkspace_v2", handle, cast("void *", self._workspace.ptr), _WORKSPACE_BYTES)

    def gemm(self, plan: _Plan, a: Buffer, b: Buffer, out: Buffer, alpha: float, beta: float) -> None:
        call, (inputs, output), strides = self._call, plan.types, plan.strides
        lib, cast, kind = call.lib, call.ffi.cast, getattr(call.lib, inputs)
        # A bool is a cublasOperation_t.
        args = (
            self._handle.value, *plan.transposed, *plan.extents, self._alpha,
            cast("void *", b.ptr), kind, strides[1], cast("void *", a.ptr), kind, strides[0], self._beta,
            cast("void *", out.ptr), getattr(lib, output), strides[2], self._compute, lib.CUBLAS_GEMM_DEFAULT,
        )  # fmt: skip
        with self._lock:
            self._alpha[0], self._beta[0] = alpha, beta
            enqueue_call(self._stream, self._gemm, args, (a, b), (out, self._workspace), _GEMM, self._handle)

    def _gemm(self, _: int, *args: object) -> None:
        self._call("cublasGemmEx", *args)


class _Numpy:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def gemm(self, plan: _Plan, a: Buffer, b: Buffer, out: Buffer, alpha: float, beta: float) -> None:
        x, y, result = (array_at(each.ptr, each.shape, each.dtype) for each in (a, b, out))
        flip_b, flip_a = plan.transposed
        work = partial(_multiply, x.T if flip_a else x, y.T if flip_b else y, result, alpha, beta)
        submit = stream_state(self._stream).owner.backend.submit
        enqueue_call(self._stream, submit, (work,), (a, b), (out,), _GEMM)


def _multiply(a: NDArray[Any], b: NDArray[Any], out: NDArray[Any], alpha: float, beta: float) -> None:
    result = a.astype(np.float32, copy=False) @ b.astype(np.float32, copy=False)
    result *= alpha
    if beta:
        result += beta * out.astype(np.float32, copy=False)
    out[...] = result
