import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda import pathfinder

import cudabind as cb
from cudabind._native import libraries
from cudabind.comm.nccl import loader
from support.running import PATIENCE


@pytest.fixture
def _nothing_installed(monkeypatch):
    def not_found(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", not_found)
    monkeypatch.setattr(libraries, "loaded", {})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)  # torch's NCCL would do
    monkeypatch.delenv("CUDABIND_NCCL_LIBRARY", raising=False)
    loader._usual_path.cache_clear()


pytestmark = pytest.mark.usefixtures("_nothing_installed")


def test_a_missing_compiler_is_named_with_the_fix():
    with pytest.raises(cb.Unavailable, match="libnvrtc could not be loaded.*cu13 extra"):
        cb.Kernel("__global__ void f() {}").compile("sm_90")


@pytest.mark.only("cuda")
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("cublas", cb.Blas),
        ("curand", lambda stream: cb.Random(stream, 0)),
        ("nccl", lambda stream: cb.Comm.init_all([stream.device])),
    ],
)
def test_a_missing_library_is_named_with_the_fix(stream, name, use):
    with pytest.raises(cb.Unavailable, match=f"lib{name} could not be loaded.*cu13 extra"):
        use(stream)


def test_threads_that_load_a_library_at_once_get_the_same(monkeypatch):
    both = threading.Barrier(2, timeout=PATIENCE)

    def locate(name):
        both.wait()
        return "libc.so.6"

    monkeypatch.setattr(libraries, "locate", locate)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(libraries.load, ["cublas"] * 2)
    assert first is second
