"""The public names against their record and their reference. tests/write_api.py rewrites both."""

import ast
import inspect

import pytest

import api
import cudabind as cb
from api import stub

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
        (lambda patch: patch.delattr(stub.MODULE.Stream, "fill"), "-Stream.fill(dst, value)"),
        (
            lambda patch: patch.setattr(cb.Device.event, "__defaults__", (True, False)),
            "+Device.event(timing=T",
        ),
        (
            lambda patch: patch.setattr(stub.MODULE.Stream.record, "__defaults__", ()),
            "+Stream.record(event)",
        ),
        (lambda patch: patch.setattr(cb, "Timeout", cb.Forked), "-Timeout: class < Error, TimeoutError"),
        (lambda patch: patch.setattr(cb.Comm, "timeout", cb.Comm.rank), "-Comm.timeout: settable"),
    ],
)
def test_a_break_is_noticed(monkeypatch, change, line):
    change(monkeypatch)
    assert f"\n{line}" in api.differences("cudabind", ".txt")


def test_the_stub_has_the_engines_docstrings():
    assert stub.PATH.read_text() == stub.with_docstrings()


def test_the_stub_has_the_engines_names_and_parameters():
    for node, compiled in stub.definitions():
        assert compiled is not None or node.name == "__buffer__", node.name  # a slot without a name in 3.11
        if isinstance(node, ast.ClassDef):
            fields = {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
            assert fields <= set(dir(compiled))
            if node.name in cb.__all__:
                declared = fields | {getattr(each, "name", None) for each in node.body}
                assert {name for name in vars(compiled) if not name.startswith("_")} <= declared
        elif inspect.isroutine(compiled) and hasattr(compiled, "__code__"):
            for each in ast.walk(node.args):
                each.annotation = None
            assert f"({ast.unparse(node.args)})" == str(inspect.signature(compiled)), node.name


def test_a_missing_docstring_is_noticed(monkeypatch):
    def bare(self):
        pass

    monkeypatch.setattr(cb.Kernel, "bare", bare, raising=False)
    assert "Kernel.bare" in api.undocumented(api.exported("cudabind"))
    assert "+- `bare()`" in api.differences("cudabind", ".md")
