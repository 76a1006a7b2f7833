"""Turns source, compiled code and other libraries' kernels into functions of the current context."""

from __future__ import annotations

from typing import Any

from cudabind._backends.cuda import driver
from cudabind._backends.cuda.compiler import compile_cubin
from cudabind._backends.cuda.facts import GpuFacts
from cudabind._backends.protocol import Function, Program
from cudabind.errors import CompileError, CudaError

_INVALID_VALUE, _NO_BINARY, _NOT_FOUND = 1, 209, 500
_BAD_IMAGE_CODES = (200, _NO_BINARY, 218, 222, 300)
_LOG_BYTES = 8192
_INTROSPECTION = 12040  # the first driver that tells a function's parameters and a module's functions
_PORTABLE_CLUSTER = 8
_KERNEL_TYPES = {"cuda.Kernel", "cuda.CUkernel", "cuda.CUfunction", "cupy.RawKernel", "cupy.Function"}


class Functions:
    """Of one GPU. Its modules are never unloaded, since that waits for the whole device."""

    def __init__(self, facts: GpuFacts) -> None:
        self._facts = facts
        self._loaded: dict[object, int] = {}
        self._modules: dict[bytes, object] = {}

    def load(self, program: Program) -> Function:
        if not isinstance(program.code, str | bytes):
            handle = _handle_of(program.code)
        elif (handle := self._loaded.get(key := (program.code, program.name, program.options), 0)) == 0:
            handle = self._loaded[key] = self._function_in(program)
        shared_bytes = _attribute(handle, "MAX_DYNAMIC_SHARED_SIZE_BYTES")
        return Function(handle, shared_bytes, 1, _parameter_sizes(handle))

    def _function_in(self, program: Program) -> int:
        major, minor = self._facts.compute_capability()
        gpu = f"{self._facts.name()} (sm_{major}{minor})"
        if isinstance(program.code, bytes):
            symbol, image = program.name.encode(), program.code
        else:
            symbol, image = compile_cubin(program, f"sm_{major}{minor}", gpu)
        if image not in self._modules:
            self._modules[image] = _load_module(image, f"kernel {program.name} does not load on {gpu}")
        try:
            return int(driver.call("cuModuleGetFunction", self._modules[image], symbol))
        except CudaError as error:
            if error.code != _NOT_FOUND:
                raise
        raise ValueError(f"the image has no kernel named {program.name}{_listing(self._modules[image])}")

    def allow(self, name: str, function: Function, shared_bytes: int, cluster: int) -> Function:
        if shared_bytes > function.shared_bytes:
            most = self._facts.attribute("max_shared_memory_per_block_optin")
            most -= _attribute(function.handle, "SHARED_SIZE_BYTES")
            if shared_bytes > most:
                gpu = self._facts.name()
                raise ValueError(
                    f"shared_bytes can be at most {most} for {name} on {gpu}, not {shared_bytes}"
                )
            # All at once, so that threads which ask for different amounts cannot lower each other's.
            _set_attribute(function.handle, "MAX_DYNAMIC_SHARED_SIZE_BYTES", most)
            function = function._replace(shared_bytes=most)
        if cluster > function.cluster:
            if not self._facts.attribute("cluster_launch"):
                raise ValueError(f"{self._facts.name()} has no clusters, which need compute capability 9.0")
            if cluster > _PORTABLE_CLUSTER:
                _set_attribute(function.handle, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
            function = function._replace(cluster=cluster)
        return function


def _attribute(function: int, name: str) -> int:
    which = getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    return int(driver.call("cuFuncGetAttribute", which, function))


def _set_attribute(function: int, name: str, value: int) -> None:
    which = getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
    driver.call("cuFuncSetAttribute", function, which, value)


def _load_module(image: bytes, failure: str) -> object:
    option, log = driver.bindings().CUjit_option, bytearray(_LOG_BYTES)
    options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    try:
        return driver.call("cuModuleLoadDataEx", image, 2, options, [log, _LOG_BYTES])
    except CudaError as error:
        if error.code not in _BAD_IMAGE_CODES:
            raise
        cause = "it was compiled for other GPUs" if error.code == _NO_BINARY else error.detail
        text = log.partition(b"\0")[0].decode(errors="replace")
        raise CompileError(f"{failure}: {cause} ({error.name})\n{text}".strip()) from None


def _listing(module: object) -> str:
    if driver.version() < _INTROSPECTION:
        return ""
    count = driver.call("cuModuleGetFunctionCount", module)
    functions = driver.call("cuModuleEnumerateFunctions", count, module)
    return f". It has: {', '.join(driver.call('cuFuncGetName', each).decode() for each in functions)}"


def _parameter_sizes(function: int) -> tuple[int, ...] | None:
    if driver.version() < _INTROSPECTION:
        return None
    sizes: list[int] = []
    while not (answer := driver.bindings().cuFuncGetParamInfo(function, len(sizes)))[0]:
        sizes.append(int(answer[2]))
    if answer[0] != _INVALID_VALUE:  # which is the answer past the last
        driver.fail("cuFuncGetParamInfo", int(answer[0]))
    return tuple(sizes)


def is_kernel(given: object) -> bool:
    """Whether it is a kernel of cuda.core's or CuPy's, or a handle. It loads nothing."""
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(given).__mro__}
    return (type(given) is int and given > 0) or bool(kinds & _KERNEL_TYPES)


def _handle_of(kernel: Any) -> int:
    kernel = getattr(kernel, "kernel", kernel)  # CuPy's RawKernel, which compiles for the current device
    kernel = getattr(kernel, "handle", getattr(kernel, "ptr", kernel))  # cuda.core's, or CuPy's Function
    if isinstance(kernel, driver.bindings().CUkernel):  # which belongs to no context
        kernel = driver.call("cuKernelGetFunction", kernel)
    return int(kernel)
