"""Runs code on other threads and in other processes, always with a deadline."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 60  # for what must happen
GLANCE = 0.05  # for what must not


def in_threads(fn, items):
    """`fn` on every item at once. Each result is a value or an exception."""
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        futures = [pool.submit(fn, item) for item in items]
        return [future.exception(PATIENCE) or future.result() for future in futures]


def all_succeed(fn, items):
    results = in_threads(fn, items)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


@contextmanager
def start_python(*args, **variables):
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    with subprocess.Popen(
        [sys.executable, "-u", *map(str, args)],
        env={**os.environ, "PYTHONPATH": path, **variables},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, f"{out}\n{err}"
    assert "Traceback" not in err
    return out.strip()


def run_python(code, *args, **variables):
    with start_python("-c", textwrap.dedent(code), *args, **variables) as process:
        return output_of(process)
