"""What the driver says of itself and its GPUs. Nothing here creates a context."""

import os
from collections.abc import Sequence

from cudabind._backends.cuda import driver
from cudabind._native.libraries import locate
from cudabind.core import Device
from cudabind.errors import Error, Unavailable

_STUB_LIBRARY, _NO_DEVICE = 34, 100


def _release(code: int) -> str:
    return f"CUDA {code // 1000}.{code % 1000 // 10}"


def describe_driver() -> str:
    from cuda.bindings import driver as cu

    try:
        driver.bindings()
    except Unavailable as error:
        if error.__cause__ or cu.cuInit(0)[0] in (_STUB_LIBRARY, _NO_DEVICE):
            raise
        raise Error(str(error)) from None  # the driver is there, and broken
    # The file behind the link is named after the driver's own version.
    return f"for {_release(driver.version())}, {os.path.realpath(locate('cuda'))}"


def describe_bindings() -> str:
    driver.prepare_hot_calls()
    return f"for {_release(driver.bindings().CUDA_VERSION)}, which this driver can run"


def _handle(gpu: Device) -> object:
    return driver.call("cuDeviceGet", gpu.index)


def describe(gpu: Device) -> str:
    (major, minor), gibibytes = gpu.compute_capability, gpu.total_memory / 2**30
    return f"{gpu.name}, sm_{major}{minor}, {gpu.multiprocessor_count} multiprocessors, {gibibytes:.1f} GiB"


def describe_peers(gpu: Device, gpus: Sequence[Device]) -> str:
    peers: dict[str, list[str]] = {"peer access to": [], "no peer access to": []}
    for other in gpus:
        if other is not gpu:
            reaches = driver.call("cuDeviceCanAccessPeer", _handle(gpu), _handle(other))
            peers["peer access to" if reaches else "no peer access to"].append(str(other))
    parts = [f"{access} {', '.join(names)}" for access, names in peers.items() if names]
    return "; ".join(parts) or "none, since it is the only GPU"
