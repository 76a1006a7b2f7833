"""Compiles with the real NVRTC, which needs no GPU."""

import importlib
import pkgutil

import pytest

import cudabind as cb
from cudabind._backends.cuda import compiler
from support.running import ROOT


def every_kernel():
    names = [module.name for module in pkgutil.walk_packages(cb.__path__, "cudabind.")]
    names += [path.stem for path in (ROOT / "samples").glob("*.py") if "Kernel(" in path.read_text()]
    names += [module.name for module in pkgutil.iter_modules([ROOT / "tests/support"], "support.")]
    found = set()
    for name in names:
        for value in vars(importlib.import_module(name)).values():
            found.update(
                each
                for each in (value.values() if type(value) is dict else [value])
                if type(each) is cb.Kernel
            )
    return sorted(found, key=repr)


def test_no_kernel_escapes_the_search():
    sources = [*(ROOT / "cudabind").rglob("*.py"), *(ROOT / "samples").glob("*.py")]
    written = [
        line.split("__global__ void")[1].split("(")[0].strip()
        for path in sources
        for line in path.read_text().splitlines()
        if "__global__ void" in line
    ]
    assert written
    assert set(written) <= {kernel.name for kernel in every_kernel()}


@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("kernel", every_kernel(), ids=lambda kernel: kernel.name)
def test_every_kernel_compiles(kernel, arch):
    assert kernel.compile(arch).startswith(b"\x7fELF")


def test_a_kernel_may_include_cudas_headers():
    source = "#include <cuda_fp16.h>\n__global__ void f(__half* x) { *x = __float2half(1); }"
    assert cb.Kernel(source).compile("sm_90").startswith(b"\x7fELF")


def test_a_kernel_that_does_not_compile_shows_the_log():
    with pytest.raises(cb.CompileError, match=r'broken.cu\(2\).*"nowhere" is undefined'):
        cb.Kernel("__global__ void broken() {\n nowhere++; }").compile("sm_90")


def test_the_cache_is_used_keyed_and_mended(tmp_path, monkeypatch):
    compiled, compile_now = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *args: compiled.append(args) or compile_now(*args))
    monkeypatch.setenv("CUDABIND_CACHE_DIR", str(tmp_path))

    def cubin(value):
        return cb.Kernel("__global__ void f(int* x) { *x = VALUE; }", options=[f"-DVALUE={value}"]).compile(
            "sm_90"
        )

    first = cubin(1)
    assert (cubin(1), len(compiled)) == (first, 1)
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert (cubin(1), len(compiled)) == (first, 2)
    assert cubin(2) != first


@pytest.mark.parametrize(("arch", "remedy"), [("sm_70", "cu12 extra"), ("sm_990", "Upgrade NVRTC")])
def test_a_gpu_that_nvrtc_does_not_know_is_named_with_the_remedy(arch, remedy):
    with pytest.raises(
        cb.Unavailable, match=f"NVRTC 13.* cannot compile for Old card, only for sm_75.*{remedy}"
    ):
        compiler.compile_cubin(cb.Kernel("__global__ void f() {}")._program, arch, "Old card")


def test_a_whole_cubin_is_taken_and_any_cut_one_refused():
    image = cb.Kernel(
        "__global__ void f() { __shared__ volatile char x[40000]; x[threadIdx.x] = 1; }"
    ).compile("sm_90")
    assert cb.Kernel.from_binary(image, "f", "").name == "f"
    for end in range(4, len(image), 37):
        with pytest.raises(ValueError, match="truncated"):
            cb.Kernel.from_binary(image[:end], "f", "")


def test_options_may_name_a_gpus_own_features():
    source = '__global__ void f() { asm("wgmma.fence.sync.aligned;"); }'
    assert cb.Kernel(source, options=["-arch=sm_90a"]).compile("sm_90").startswith(b"\x7fELF")


def test_a_kernel_may_use_cooperative_groups():
    source = (
        "#include <cooperative_groups.h>\n__global__ void f() { cooperative_groups::this_grid().sync(); }"
    )
    assert cb.Kernel(source).compile("sm_90").startswith(b"\x7fELF")
