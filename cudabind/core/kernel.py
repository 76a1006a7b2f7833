from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from cudabind._backends.cuda.compiler import compile_cubin
from cudabind._backends.cuda.functions import is_kernel
from cudabind._backends.cuda.images import checked_image
from cudabind._backends.protocol import Function, Program
from cudabind._engine import Launchable, device_state
from cudabind.core.signature import parse, parse_parameters

if TYPE_CHECKING:
    from cudabind.core.device import Device


class Kernel(Launchable):
    """A CUDA kernel for `Stream.launch`. NVRTC compiles it at first use, so creating one never waits.

    The parameters are read from the source. A scalar takes a number that fits its declared type. `T*` takes
    an array of that dtype, and `const T*` one that is only read. Any other type counts as a struct, and takes
    a NumPy scalar or record, a ctypes structure, bytes, a tensor map, or a tuple of fields.

    Args:
        source: CUDA C++ with the definition of a `__global__` function.
        name: Which kernel, if the source has several. It also gives a template its arguments, as in
            `"scale<float, 4>"`.
        twin: A function that host devices call in the kernel's place, once a launch. It gets the same
            arguments, with NumPy arrays for pointers and a plain tuple for a tuple.
        options: NVRTC's options.

    Raises:
        ValueError: The source has no such kernel, or several and no `name`, or a variadic template.

    Examples:
        >>> source = "__global__ void add(int* x, int n) { x[threadIdx.x] += n; }"
        >>> add = cb.Kernel(source, twin=lambda x, n: np.add(x, n, out=x))
        >>> x = device.zeros(3, "int32", stream)
        >>> stream.launch(add, 1, 3, x, 5)
        >>> stream.download(x).tolist()
        [5, 5, 5]
    """

    __slots__ = ("__weakref__",)

    def __init__(
        self,
        source: str,
        name: str | None = None,
        *,
        twin: Callable[..., object] | None = None,
        options: Iterable[str] = (),
    ) -> None:
        if isinstance(options, str):
            raise TypeError("options must be a sequence of strings, not one string")
        source = source.removeprefix("\ufeff")
        name, parameters = parse(source, name)
        super().__init__(Program(source, name, tuple(options), parameters, twin))

    @classmethod
    def from_binary(
        cls,
        image: bytes | bytearray | memoryview | str | os.PathLike[str],
        name: str,
        signature: str,
        *,
        twin: Callable[..., object] | None = None,
    ) -> Kernel:
        """Make a kernel from compiled code. It needs no NVRTC, and loads nothing yet.

        Args:
            image: A cubin, a fatbin or PTX, as its contents or a path.
            name: The kernel's symbol, which is mangled unless it is `extern "C"`.
            signature: Its parameters as in C, with or without names, such as "float* y, int n".
            twin: As for `Kernel`.

        Raises:
            ValueError: The image is truncated, or is none of those formats.
        """
        if isinstance(image, str) and ("\n" in image or "{" in image):
            image = image.encode()
        elif isinstance(image, str | os.PathLike):
            image = Path(image).read_bytes()
        elif not isinstance(image, bytes | bytearray | memoryview):
            raise TypeError(f"an image is bytes, PTX as text, or a path, not {type(image).__name__}")
        if not isinstance(name, str):
            raise TypeError(f"a kernel's name must be a string, not {type(name).__name__}")
        return cls._of(checked_image(bytes(image)), name, signature, twin)

    @classmethod
    def wrap(cls, kernel: object, signature: str, *, twin: Callable[..., object] | None = None) -> Kernel:
        """Make a kernel from another library's. It loads nothing yet.

        A launch with more shared memory or a larger cluster than that kernel allows raises its limit
        (`cuFuncSetAttribute`).

        Args:
            kernel: cuda.core's `Kernel`, CuPy's `RawKernel` or `Function`, a `CUkernel`, or a `CUfunction`,
                which may be an integer. Pending work, graphs and sequences keep the object alive. The caller
                must keep a bare handle's module, and a `CUfunction` runs only on the GPU it was loaded on.
            signature: As for `from_binary`.
            twin: As for `Kernel`.

        Raises:
            TypeError: `kernel` is none of those.
        """
        if not is_kernel(kernel):
            raise TypeError(f"Kernel.wrap takes another library's kernel or its handle, not {kernel!r}")
        return cls._of(kernel, str(getattr(kernel, "name", "wrapped")), signature, twin)

    @classmethod
    def _of(cls, code: object, name: str, signature: str, twin: Callable[..., object] | None) -> Kernel:
        kernel = cls.__new__(cls)
        Launchable.__init__(kernel, Program(code, name, (), parse_parameters(name, signature), twin))
        return kernel

    @property
    def name(self) -> str:
        """The kernel's name, as it was given or found in the source."""
        return self._program.name

    @property
    def twin(self) -> Callable[..., object] | None:
        """The function that host devices run in its place."""
        return self._program.twin

    def compile(self, arch: str) -> bytes:
        """Return the cubin for an architecture (`nvrtcCompileProgram`). Waits for NVRTC, and needs no GPU.

        Args:
            arch: Such as "sm_90".

        Raises:
            CompileError: The source does not compile.
            Unavailable: NVRTC is missing, or cannot compile for `arch`.
            TypeError: The kernel was not made from source.
        """
        if not isinstance(self._program.code, str):
            raise TypeError(f"kernel {self.name} has no source to compile")
        return compile_cubin(self._program, arch).image

    def load(self, device: Device) -> None:
        """Compile and load the kernel now, ahead of its first launch (`cuModuleLoadDataEx`).

        Loading waits for all work that is running on the GPU, and no deadline or Ctrl-C can end that wait.

        Args:
            device: The device that will run it.

        Raises:
            CompileError: The kernel does not compile, or its binary does not load.
            Unavailable: NVRTC is missing, or the kernel has no twin for a host device.
            ValueError: The image lacks the name. Or the signature's count or sizes differ from the binary's,
                which a driver for CUDA 12.4 or later can tell.
        """
        if device not in self._functions:
            function = device_state(device).backend.load(self._program)
            self._require_signature_of(function)
            self._functions[device] = function

    def _require_signature_of(self, function: Function) -> None:
        if (sizes := function.sizes) is None:
            return
        parameters = self._program.parameters
        if len(parameters) != len(sizes):
            listed = f", of {', '.join(map(str, sizes))} bytes" if sizes else ""
            raise ValueError(
                f"{self} has {len(parameters)} parameters, but its binary has {len(sizes)}{listed}"
            )
        for each, size in zip(parameters, sizes, strict=True):
            own = 8 if each.pointer else size if each.dtype is None else each.dtype.itemsize
            if own != size:
                raise ValueError(f"{self} has {own} bytes for {each.name}, but its binary has {size}")

    def __copy__(self) -> Kernel:
        return self  # nothing of it can change

    def __repr__(self) -> str:
        parameters = ", ".join(f"{each.c_type} {each.name}" for each in self._program.parameters)
        return f"{self.name}({parameters})"
