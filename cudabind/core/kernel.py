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
    """A CUDA kernel, compiled at first use, with an optional NumPy twin that host devices run.

    Parameters are read from the source: scalars take their declared width, `T*` takes an array of that
    dtype, and `const T*` declares one that is only read. The twin is called once a launch, with
    the same arguments and NumPy arrays for pointers. `name` picks a kernel where the source has several,
    and gives a template its arguments, as in "scale<float, 4>". `options` go to NVRTC.

    Any other type counts as a struct. It takes a NumPy scalar or record, a ctypes structure, bytes, a
    tensor map, or a tuple of fields. Arrays in such a tuple become pointers, and are kept alive.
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
        """A kernel in a cubin, a fatbin or PTX, which is given as its contents or as a path. Needs no NVRTC.

        `name` is its symbol. `signature` lists its parameters as C does, such as "float* y, int n". With a
        driver for CUDA 12.4 or later, `load` refuses one with other sizes than the binary's.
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
        """A kernel of cuda.core's or CuPy's, a `CUkernel`, or a `CUfunction`, which may be an integer.

        `signature` is as for `from_binary`. Pending work and graphs keep `kernel` alive. A bare handle's
        module is the caller's to keep, and a `CUfunction` runs only on the GPU that it was loaded on.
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
        """As it was given, or found in the source."""
        return self._program.name

    @property
    def twin(self) -> Callable[..., object] | None:
        """The function that host devices run in its place."""
        return self._program.twin

    def compile(self, arch: str) -> bytes:
        """Return the cubin for an architecture such as "sm_90". Waits for NVRTC, and needs no GPU."""
        if not isinstance(self._program.code, str):
            raise TypeError(f"kernel {self.name} has no source to compile")
        return compile_cubin(self._program, arch).image

    def load(self, device: Device) -> None:
        """Do now what the first launch would. Loading waits for all work that is running on a GPU."""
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
