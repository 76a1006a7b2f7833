"""The stub against the compiled engine. tests/write_stub.py copies the docstrings."""

import ast
import inspect

import cudabind as cb
import write_stub as stub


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
