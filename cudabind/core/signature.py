"""Reads a kernel's parameters from its source."""

import re

import numpy as np

from cudabind._backends.protocol import Parameter

_DTYPES = {
    "bool": "bool",
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "__half": "float16",
    "size_t": "uint64",
    "ptrdiff_t": "int64",
    **{f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_INTEGER_WORDS = {"signed", "unsigned", "char", "short", "int", "long"}
_QUALIFIERS = {"const", "volatile", "__restrict__", "__restrict", "__grid_constant__", "struct"}
_COMMENTS_AND_STRINGS = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)


def parse(source: str, name: str | None) -> tuple[str, tuple[Parameter, ...]]:
    """Return the kernel's name and parameters. The name may be left out if there is one kernel."""
    code = _COMMENTS_AND_STRINGS.sub(" ", source)
    code = re.sub(r"__(launch_bounds|cluster_dims|maxnreg)__\s*\((?:[^()]|\([^()]*\))*\)", " ", code)
    kernels = dict(re.findall(r"__global__[\w\s]*?\b(\w+)\s*\(([^()]*)\)\s*\{", code))
    if name is None and len(kernels) == 1:
        (name,) = kernels
    if name is None or name not in kernels:
        wanted = (
            "exactly one __global__ function, or else a name" if name is None else f"a kernel named {name}"
        )
        raise ValueError(f"expected {wanted}, but the source defines: {', '.join(kernels) or 'none'}")
    declarations = [] if kernels[name].strip() in ("", "void") else kernels[name].split(",")
    return name, tuple(_parameter(name, text, index) for index, text in enumerate(declarations))


def _parameter(kernel: str, text: str, index: int) -> Parameter:
    words = [word.rpartition("::")[2] for word in re.findall(r"[\w:]+|[*&\[]", text.partition("=")[0])]
    array = "[" in words
    words = words[: words.index("[")] if array else words
    stars = words.count("*") + array
    const = "const" in (words[: words.index("*")] if "*" in words else words)
    words = [word for word in words if word != "*" and word not in _QUALIFIERS]
    named = len(words) > 1 and words[-1] not in _INTEGER_WORDS
    name = words.pop() if named else f"#{index}"
    dtype = _dtype(words) if stars < 2 else None
    if not stars and dtype is None:
        raise ValueError(
            f"kernel {kernel} cannot take `{text.strip()}`: a parameter must be a pointer, or a built-in "
            "integer, bool or floating-point type that is spelled out"
        )
    # By C's convention, a char pointer is raw bytes.
    if stars and words == ["char"]:
        dtype = None
    return Parameter(name, " ".join(words) + "*" * stars, dtype, stars > 0, const)


def _dtype(words: list[str]) -> np.dtype[np.generic] | None:
    if words and set(words) <= _INTEGER_WORDS:
        bits = 8 if "char" in words else 16 if "short" in words else 64 if "long" in words else 32
        return np.dtype(f"{'u' * ('unsigned' in words)}int{bits}")
    name = _DTYPES.get(" ".join(words))
    return None if name is None else np.dtype(name)
