"""Shared libraries that stand in for NVIDIA's, below the real cuda.bindings and cuda.pathfinder."""

import os
import subprocess

from support.running import ROOT


def build(source, path, soname=None):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{soname or path.name}", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def empty_driver(folder, version=13000, init_code=0, other_code=0):
    """The variables under which a new process loads it."""
    source = (ROOT / "tests/programs/empty_driver.c").read_text()
    (folder / "libcuda.so.1").symlink_to(build(source, folder / "libcuda.so.999.1", "libcuda.so.1"))
    codes = {"DRIVER_VERSION": version, "INIT_CODE": init_code, "OTHER_CODE": other_code}
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": path} | {name: str(code) for name, code in codes.items()}
