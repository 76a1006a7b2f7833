"""Every call in the manual's table of equivalents exists, in the library of its column."""

import pkgutil
import re

import pytest

from support.running import ROOT

PAGE = (ROOT / "docs/coming-from.md").read_text()
HEADER, _, *ROWS = [line.split("|")[2:-1] for line in PAGE.splitlines() if line.startswith("|")]
# What the table's first words stand for. Others are modules or, for cuda.core, its own names.
MEANINGS = {
    "torch": {"stream": "torch.cuda.Stream", "event": "torch.cuda.Event", "array": "torch.Tensor"},
    "CuPy": {name: f"cupy.cuda.{name.title()}" for name in ("device", "stream", "event")}
    | {"array": "cupy.ndarray"},
    "cuda.core": {name: name.title() for name in ("device", "stream", "event")} | {"array": "Buffer"},
    "cudabind": {name: f"cudabind.{name.title()}" for name in ("device", "stream", "event")}
    | {"cb": "cudabind", "train": "cudabind.train"},
}


@pytest.mark.parametrize("library", MEANINGS)
def test_the_named_calls_exist(library):
    column, missing = [each.strip() for each in HEADER].index(library), []
    calls = [call for row in ROWS for call in re.findall(r"`(\w+)([\w.]*)[^`]*`", row[column])]
    for first, rest in calls:
        name = "cuda.core." * (library == "cuda.core") + MEANINGS[library].get(first, first) + rest
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            missing.append(name)
    assert len(calls) > 15
    assert not missing
