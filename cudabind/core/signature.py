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


_ATTRIBUTES = re.compile(r"__(launch_bounds|cluster_dims|maxnreg)__\s*\((?:[^()]|\([^()]*\))*\)")
_KERNEL = re.compile(
    r"(?:\btemplate\s*<([^{};]*?)>[\w\s]*?)?__global__[\w\s]*?\b(\w+)\s*\(((?:[^()]|\([^()]*\))*)\)\s*\{"
)


def parse(source: str, name: str | None) -> tuple[str, tuple[Parameter, ...]]:
    """Return the kernel's name and parameters. The name may be left out if there is one kernel."""
    code = _ATTRIBUTES.sub(" ", _COMMENTS_AND_STRINGS.sub(" ", source))
    definitions = _KERNEL.findall(code)
    kernels = {own: (template, listed) for template, own, listed in definitions}
    if name is None and len(kernels) == 1:
        (name,) = kernels
    qualified, _, arguments = (name or "").strip().partition("<")
    if name is None or (plain := qualified.rpartition("::")[2].strip()) not in kernels:
        wanted = (
            "exactly one __global__ function, or else a name" if name is None else f"a kernel named {name}"
        )
        raise ValueError(f"expected {wanted}, but the source defines: {', '.join(kernels) or 'none'}")
    template, listed = kernels[plain]
    if "::" in qualified and len({"".join(it[2].split()) for it in definitions if it[1] == plain}) > 1:
        raise ValueError(
            f"the source has several kernels named {plain} with different parameters: rename one"
        )
    return name, parse_parameters(name, _instantiated(plain, listed, template, arguments.removesuffix(">")))


def parse_parameters(kernel: str, listed: str) -> tuple[Parameter, ...]:
    """Of text such as "float* y, const float* x, int n", in which the names may be left out."""
    if not isinstance(listed, str):
        raise TypeError(f'a signature is text such as "float* x, int n", not {type(listed).__name__}')
    listed = _COMMENTS_AND_STRINGS.sub(" ", listed).strip()
    if listed.startswith("(") and listed.endswith(")"):
        listed = listed[1:-1]
    return tuple(_parameter(kernel, text, index) for index, text in enumerate(_split(listed)))


def _split(listed: str) -> list[str]:
    """At the commas that are in no brackets."""
    parts, depth = [""], 0
    for character in re.findall(r"<<|.", listed, re.DOTALL):
        depth += (character in ("<", "(", "[")) - (character in (">", ")", "]") and depth > 0)
        if character == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += character
    return [] if listed.strip() in ("", "void") else [part.strip() for part in parts]


def _instantiated(kernel: str, listed: str, template: str, arguments: str) -> str:
    """The parameters, with a template's arguments or defaults in place of their names."""
    given, values = _split(arguments), dict[str, str]()

    def substitute(text: str) -> str:
        # Of a pointer type, `const T` is a pointer that cannot change, to memory that can.
        text = re.sub(r"\bconst\s+(\w+)", lambda it: f"{it[1]} const" if it[1] in values else it[0], text)
        return re.sub(r"\w+", lambda word: values.get(word[0], word[0]), text)

    if len(given) > len(_split(template)) and "..." not in template:
        raise ValueError(f"kernel {kernel} has {len(_split(template))} template parameters, not {len(given)}")
    for number, declaration in enumerate(_split(template)):
        declared, _, default = declaration.partition("=")
        if "..." in declared:
            raise ValueError(f"kernel {kernel} cannot be a variadic template")
        if number >= len(given) and not default:
            example = f'name="{kernel}<...>"'
            raise ValueError(
                f"kernel {kernel} is a template of <{template}>: give its arguments, as {example}"
            )
        values[declared.split()[-1]] = given[number] if number < len(given) else substitute(default)
    return substitute(listed)


def _parameter(kernel: str, text: str, index: int) -> Parameter:
    plain = re.sub(r"<.*>", " ", text.partition("=")[0], flags=re.DOTALL)
    words = [word.rpartition("::")[2] for word in re.findall(r"[\w:]+|[*&\[]", plain)]
    array = "[" in words
    words = words[: words.index("[")] if array else words
    stars = words.count("*") + array
    const = "const" in (words[: words.index("*")] if "*" in words else words)
    words = [word for word in words if word != "*" and word not in _QUALIFIERS]
    named = len(words) > 1 and words[-1] not in _INTEGER_WORDS
    name = words.pop() if named else f"#{index}"
    dtype = _dtype(words) if stars < 2 else None
    if "&" in text or "(" in plain or not words or (words == ["void"] and not stars):
        raise ValueError(
            f"kernel {kernel} cannot take `{text}`: a parameter is a pointer, a number or a struct"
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
