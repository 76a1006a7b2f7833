"""The public names against their record and their reference. tests/write_api.py rewrites both."""

import pytest

import api
import cudabind as cb
from cudabind.core.shortcuts import python_methods

each_namespace = pytest.mark.parametrize("namespace", ["cudabind", "cudabind.train"])


@each_namespace
def test_the_signatures_are_as_recorded(namespace):
    assert not (differences := api.differences(namespace, ".txt")), differences


@each_namespace
def test_the_reference_is_current(namespace):
    assert not (differences := api.differences(namespace, ".md")), differences


@each_namespace
def test_every_public_name_has_a_docstring(namespace):
    assert api.undocumented(api.exported(namespace)) == []


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda patch: patch.delattr(cb.Stream, "fill"), "-Stream.fill(dst, value)"),
        (
            lambda patch: patch.setattr(cb.Device.event, "__defaults__", (True, False)),
            "+Device.event(timing=T",
        ),
        (
            lambda patch: patch.setattr(python_methods["Stream.record"], "__defaults__", ()),
            "+Stream.record(event)",
        ),
        (lambda patch: patch.setattr(cb, "Timeout", cb.Forked), "-Timeout: class < Error, TimeoutError"),
        (lambda patch: patch.setattr(cb.Comm, "timeout", cb.Comm.rank), "-Comm.timeout: settable"),
    ],
)
def test_a_break_is_noticed(monkeypatch, change, line):
    change(monkeypatch)
    assert f"\n{line}" in api.differences("cudabind", ".txt")


def test_a_missing_docstring_is_noticed(monkeypatch):
    def bare(self):
        pass

    monkeypatch.setattr(cb.Graph, "bare", bare, raising=False)
    assert "Graph.bare" in api.undocumented(api.exported("cudabind"))
    assert "+- `bare()`" in api.differences("cudabind", ".md")
