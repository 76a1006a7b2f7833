"""Reports the driver, GPUs and libraries that cudabind finds, tests them, and says how to get the rest."""

import argparse
import math
import os
import platform
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cudabind as cb
from cudabind._debug.diagnosis import gpus, self_tests, software, two_processes
from cudabind._debug.diagnosis.report import Report


def _find_gpus(report: Report) -> list[cb.Device]:
    """Those that this driver and this cuda-python let us use."""
    report.heading("Driver and devices")
    found: list[cb.Device] = []

    def driver() -> str:
        description = gpus.describe_driver()
        found.extend(cb.devices())
        return description

    if not report.check("driver", driver):
        return []
    usable = report.check("cuda-python", gpus.describe_bindings)
    for gpu in found:
        report.check(str(gpu), partial(gpus.describe, gpu))
        report.check(f"{gpu} peers", partial(gpus.describe_peers, gpu, found))
    return found if usable else []


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status, which is 1 if something that is there fails."""
    parser = argparse.ArgumentParser(prog="python -m cudabind", description=__doc__)
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each line (default: 60)")
    timeout = parser.parse_args(argv).timeout
    if not 0 < timeout < math.inf:
        parser.error("--timeout must be a positive number of seconds")
    # All ranks are on this machine, so NCCL has no cause to listen on the network.
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")

    report = Report(timeout)
    print(f"cudabind in {Path(cb.__file__).parent}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    report.heading("Packages")
    for name, extra in software.PACKAGES.items():
        report.check(name, partial(software.describe_package, name, extra))
    devices = _find_gpus(report)
    report.heading("Libraries, which only a GPU needs")
    for name, describe in software.LIBRARIES.items():
        report.check(name, describe)

    report.heading("Self-test" if devices else "Self-test on host devices, since no GPU can be used")
    devices = devices or cb.devices("host", 2)
    for device in devices:
        report.check(f"{device} copy", partial(self_tests.copy, device, timeout))
        report.check(f"{device} kernel", partial(self_tests.kernel, device, timeout))
        report.check(f"{device} register", partial(self_tests.registered, device, timeout))
    for device in devices if devices[0].kind == "cuda" else devices[:1]:  # host devices are all alike
        report.check(f"{device} share", partial(two_processes.shared_memory, device, timeout))
    report.check("all-reduce", partial(self_tests.all_reduce, devices, timeout))
    report.check("two processes", partial(two_processes.all_reduce, devices[0], devices[:2][-1], timeout))
    report.conclude()
    return int(bool(report.failed))


if __name__ == "__main__":
    sys.exit(main())
