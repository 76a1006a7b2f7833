"""Compiles kernels to cubins with NVRTC, and caches them on disk. Needs no GPU."""

import hashlib
import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cudabind._backends.protocol import Program
from cudabind._native.libraries import locate
from cudabind.errors import CompileError, CudaError, Unavailable

_USER_HEADERS = re.compile(r'#\s*include\s*["<]\s*/|#\s*include\s*"|(^|\s)(-I|--?include|--pre-include)')
_ARCHITECTURE = re.compile(r"(-arch|--gpu-architecture)=sm_")


class Cubin(NamedTuple):
    symbol: bytes  # the kernel's mangled name
    image: bytes


def compile_cubin(program: Program, arch: str, gpu: str | None = None) -> Cubin:
    """`gpu` names the target in errors."""
    locate("nvrtc")
    _require_supported(arch, gpu or arch)
    options = list(program.options)
    if not any(_ARCHITECTURE.match(option) for option in options):  # such as sm_90a, for one GPU's features
        options.insert(0, f"--gpu-architecture={arch}")
    # The key cannot see into the user's own headers, so an entry could go stale.
    if _USER_HEADERS.search(" ".join([str(program.code), *options])):
        return _compile(program, options)
    key = repr((program.code, program.name, options, _call("nvrtcVersion")))
    path = _cache_folder() / hashlib.sha256(key.encode()).hexdigest()
    cubin = _read(path)
    if cubin is None:
        cubin = _compile(program, options)
        _write(path, cubin)
    return cubin


def _require_supported(arch: str, gpu: str) -> None:
    (known,) = _call("nvrtcGetSupportedArchs")
    if (wanted := re.fullmatch(r"sm_(\d+)[a-z]?", arch)) and int(wanted[1]) not in known:
        major, minor = _call("nvrtcVersion")
        remedy = "Upgrade NVRTC, with `pip install -U` of the cu13 extra's nvidia-cuda-nvrtc"
        if int(wanted[1]) < min(known):
            remedy = "Install cudabind's cu12 extra in place of cu13" if major > 12 else "It is too old"
        raise Unavailable(
            f"NVRTC {major}.{minor} cannot compile for {gpu}, only for sm_{min(known)} to sm_{max(known)}. "
            f"{remedy}. Kernel.from_binary needs no NVRTC."
        )


def _call(function: str, *args: object) -> list[Any]:
    from cuda.bindings import nvrtc

    code, *outputs = getattr(nvrtc, function)(*args)
    if code:
        raise CudaError(function, int(code), code.name)
    return list(outputs)


def _fetch(what: str, handle: object) -> bytes:
    data = bytearray(*_call(f"nvrtcGet{what}Size", handle))
    _call(f"nvrtcGet{what}", handle, data)
    return bytes(data)


def _compile(program: Program, options: list[str]) -> Cubin:
    from cuda import pathfinder

    source = str(program.code)
    if "include" in source:
        folders = map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl"))
        options = [*options, *(f"-I{folder}" for folder in folders if folder)]
    name = program.name.encode()
    (handle,) = _call("nvrtcCreateProgram", source.encode(), name.partition(b"<")[0] + b".cu", 0, [], [])
    try:
        _call("nvrtcAddNameExpression", handle, name)
        try:
            _call("nvrtcCompileProgram", handle, len(options), [option.encode() for option in options])
        except CudaError as error:
            log = _fetch("ProgramLog", handle).rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"kernel {program.name} does not compile ({error.name}):\n{log}") from None
        return Cubin(_call("nvrtcGetLoweredName", handle, name)[0], _fetch("CUBIN", handle))
    finally:
        _call("nvrtcDestroyProgram", handle)


def _cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CUDABIND_CACHE_DIR") or Path(caches, "cudabind"))


# An entry is a SHA-256 digest of the rest, the symbol, a NUL and the image. The driver trusts a
# cubin's own lengths, so a damaged one must never reach it.
def _read(path: Path) -> Cubin | None:
    with suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            return Cubin(*entry[32:].split(b"\0", 1))
    return None


def _write(path: Path, cubin: Cubin) -> None:
    body = b"\0".join(cubin)
    with suppress(OSError):  # without a writable cache, the next process compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(uuid.uuid4().hex)
        partial.write_bytes(hashlib.sha256(body).digest() + body)
        partial.replace(path)
