"""Marks the tests that CI runs a second time, under the race checker."""

import os
from fnmatch import fnmatch
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]

# For each layer, the files that order its work on streams. tests/debug/races has the checker on anyway.
# "[[]" is the bracket before a test's parameters.
CHECKED = {
    "_backends": ["engine/test_ordering.py"],
    "_engine": [f"engine/test_{name}.py" for name in ("dlpack", "sequence", "strict", "wrap")],
    "core": [
        "core/copy/*",
        "core/sharing/test_foreign_streams.py",
        "core/sharing/test_shared_buffers.py::test_both_*",
        "core/sharing/test_shared_events.py::test_two_*",
        "core/test_graph.py",
    ],
    "libs": ["libs/*"],
    "comm": [
        "comm/test_checking.py",
        "comm/test_layouts.py",
        "comm/test_operations.py::test_every_operation_matches_numpy[[]*-2]",
        "comm/test_operations.py::test_every_operation_is_captured*",
        "comm/test_operations.py::test_a_*",
    ],
    "files": ["files/*"],
    "workspace": ["workspace/test_cycles.py"],
    "train": [
        "train/data/test_prefetch.py",
        *(f"train/solver/test_{name}.py" for name in ("callbacks", "replaying", "solver", "steady")),
        "train/distributed/test_exchanges.py::"
        "test_each_exchange_matches_its_reference_on_uneven_data[[]in-process*",
        "train/distributed/test_exchanges.py::test_a_bucket_is_reduced_while*",
        "train/workers/test_fit.py",
    ],
    "torch": [f"with_torch/test_torch_{name}.py" for name in ("graphs", "loop", "workers")],
    "_debug": ["debug/test_trace.py"],
}
PATTERNS = [pattern for patterns in CHECKED.values() for pattern in patterns]


def pytest_configure(config):
    config.addinivalue_line("markers", "checked: CI runs it under the race checker too")


def pytest_itemcollected(item):
    file = os.path.relpath(item.path, TESTS)
    if any(fnmatch(name, pattern) for name in (file, f"{file}::{item.name}") for pattern in PATTERNS):
        item.add_marker(pytest.mark.checked)
