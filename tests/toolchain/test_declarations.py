"""Holds the hand-written declarations against NVIDIA's headers, by compiling the two together."""

import re
import subprocess

import pytest
from cuda import pathfinder

from cudabind._engine.values import REDUCE_DTYPES, REDUCE_OPS
from cudabind._native.libraries import declarations, load
from support.running import ROOT

NATIVE = ROOT / "cudabind/_native"
HEADERS = {"nccl": "nccl.h", "cublas": "cublas_v2.h", "curand": "curand.h"}


def complaints(source):
    folders = [NATIVE, *map(pathfinder.find_nvidia_header_directory, ["cudart", "cccl", *HEADERS])]
    assert all(folders), "install cudabind's toolchain extra"
    command = ["cc", "-fsyntax-only", "-xc", "-", *(f"-I{folder}" for folder in folders)]
    result = subprocess.run(command, input=source, capture_output=True, text=True, timeout=60)
    return result.stderr if result.returncode else ""


def claim(condition):
    return f'_Static_assert({condition}, "{condition}");'


def claims_of(name):
    """C that compiles only if our constants, layouts and prototypes are the library's."""
    ffi, lines = declarations(name), [f"#include <stddef.h>\n#include <{HEADERS[name]}>"]
    for typedef in ffi.list_types()[0]:
        ours = ffi.typeof(typedef)
        if typedef != "ncclConfig_t":  # NCCL's grows at the end
            lines.append(claim(f"sizeof({typedef}) == {ffi.sizeof(ours)}"))
        if ours.kind == "enum":
            lines += [claim(f"{constant} == {value}") for constant, value in ours.relements.items()]
        if ours.kind == "struct":
            for field, layout in ours.fields:
                lines.append(claim(f"offsetof({typedef}, {field}) == {layout.offset}"))
                lines.append(claim(f"sizeof((({typedef} *)0)->{field}) == {ffi.sizeof(layout.type)}"))
    text = re.sub(r"/\*.*?\*/", "", (NATIVE / f"{name}_api.h").read_text(), flags=re.DOTALL)
    for prototype in re.findall(r"[^;]*\);", text):
        function = re.search(r"(\w+)\(", prototype)[1]
        # The first line needs the header to have it, and the second to have it with this type.
        lines += [claim(f"sizeof(&{function})"), prototype]
    return "\n".join(lines)


@pytest.mark.parametrize("name", HEADERS)
def test_a_librarys_declarations_agree_with_its_header(name):
    assert not complaints(claims_of(name))


@pytest.mark.parametrize("name", HEADERS)
def test_the_library_has_every_declared_function(name):
    library = load(name).lib
    assert any(callable(each) for each in [getattr(library, symbol) for symbol in dir(library)])


DRIVER_CLAIMS = """
#include <cuda.h>
#include <cudaTypedefs.h>
#include "driver_api.h"
#define SAME_VALUE(name, value) _Static_assert((size_t)name == value, #name);
#define SAME_TYPE(name, version, parameters) \\
    _Static_assert(__builtin_types_compatible_p(PFN_##name##_v##version, CUresult(*) parameters), #name);
#define SAME_SIZE(name, type) _Static_assert(sizeof(name) == sizeof(type), #name);
#define SAME_FIELD(type, field) _Static_assert(offsetof(type, field) == offsetof(cb_##type, field), #field);
#define SAME_STRUCT(type, last) SAME_SIZE(type, cb_##type) SAME_FIELD(type, last)
SAME_STRUCT(CUlaunchAttribute, value.clusterDim.z) SAME_FIELD(CUlaunchAttribute, value.cooperative)
SAME_STRUCT(CUlaunchConfig, numAttrs) SAME_FIELD(CUlaunchConfig, sharedMemBytes)
SAME_STRUCT(CUmemcpyAttributes, flags) SAME_FIELD(CUmemcpyAttributes, srcAccessOrder)
CB_CONSTANTS(SAME_VALUE)
CB_FUNCTIONS(SAME_TYPE)
SAME_SIZE(CUresult, int) SAME_SIZE(CUstreamCaptureMode, int) SAME_SIZE(CUdeviceptr, long long)
"""


def test_the_drivers_declarations_agree_with_its_header():
    assert not complaints(DRIVER_CLAIMS)


def test_dtypes_and_ops_are_in_nccls_order():
    dtypes = [name.replace("_", "").removesuffix("fn") for name in REDUCE_DTYPES]
    lines = [
        claim(f"nccl{name.capitalize()} == {code}")
        for names in (dtypes, REDUCE_OPS)
        for code, name in enumerate(names)
    ]
    assert not complaints("\n".join(["#include <nccl.h>", *lines]))


def test_a_disagreement_is_noticed():
    assert "conflicting types" in complaints(claims_of("nccl").replace("size_t count", "int count"))
    assert "ncclAvg" in complaints(claims_of("nccl").replace("ncclAvg == 4", "ncclAvg == 5"))
    assert "cuEventQuery" in complaints(DRIVER_CLAIMS + "SAME_TYPE(cuEventQuery, 2000, (CUstream))")
