"""Copies the compiled engine's docstrings into its stub, which editors and the site read."""

import ast
import inspect
import types
from pathlib import Path

from cudabind import _engine

PATH = Path(_engine.__file__).with_suffix(".pyi")


def definitions(node=None, owner=_engine):
    """Each class and function of the stub with the compiled one, or with None if there is none."""
    for each in (node or ast.parse(PATH.read_text())).body:
        if isinstance(each, ast.ClassDef | ast.FunctionDef):
            yield each, (compiled := getattr(owner, each.name, None))
            if isinstance(each, ast.ClassDef):
                yield from definitions(each, compiled)


def with_docstrings():
    """The stub's text, with the compiled docstrings. A slot such as `__len__` can have none of its own."""
    lines = PATH.read_text().splitlines(keepends=True)
    for node, compiled in reversed(list(definitions())):
        if isinstance(compiled, types.WrapperDescriptorType) or not getattr(compiled, "__doc__", None):
            continue
        if node.name in vars(object):
            continue
        indent, first = " " * (node.col_offset + 4), node.body[0]
        text = inspect.cleandoc(compiled.__doc__)
        quoted = '"""' + text + ("\n" if "\n" in text else "") + '"""'
        block = "".join(f"{indent}{line}\n" if line else "\n" for line in quoted.split("\n"))
        if ast.get_docstring(node) is not None:
            lines[first.lineno - 1 : first.end_lineno] = [block]
        elif ast.unparse(first) == "...":
            lines[first.lineno - 1] = lines[first.lineno - 1].replace(" ...\n", "\n") + block
        else:
            lines[node.lineno - 1] += block + "\n"
    return "".join(lines)


if __name__ == "__main__":
    PATH.write_text(with_docstrings())
