"""No import circle has more than three files. Imports for types and in functions count.

The engine's stub is left out: it names `Device`, `Graph` and `Kernel`, which the engine never imports.
"""

import ast
from importlib.util import resolve_name
from pathlib import Path

import cudabind as cb

MOST_FILES = 3


def imports_in(package):
    """Each module of the package in that folder, with those of its modules that it imports."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }

    def imported(module, path):
        parent = module if path.stem == "__init__" else module.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), parent)
                names = (f"{source}.{each.name}" for each in node.names)
                yield from (name if name in paths else source for name in names)

    return {module: set(imported(module, path)) & paths.keys() for module, path in paths.items()}


def circles(imports):
    """The largest sets of modules that all reach each other. So circles that share a file count as one."""
    reached = {module: set(direct) for module, direct in imports.items()}
    for through in imports:
        for others in reached.values():
            if through in others:
                others |= reached[through]
    found = {frozenset(each for each in reached[module] if module in reached[each]) for module in imports}
    return sorted(sorted(circle) for circle in found if len(circle) > 1)


def test_no_circle_has_more_than_three_files():
    imports = imports_in(Path(cb.__file__).parent)
    assert "cudabind.comm.transport" in imports["cudabind.comm.calls"]  # for a type only
    assert [circle for circle in circles(imports) if len(circle) > MOST_FILES] == []


def test_a_circle_is_found_through_every_kind_of_import(tmp_path):
    sources = {
        "__init__": "from p.a import A",
        "a": "if TYPE_CHECKING:\n    from p import b",
        "b": "def f():\n    import p.c",
        "c": "import os\nfrom . import A, d",
        "d": "",
    }
    (package := tmp_path / "p").mkdir()
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source)
    assert circles(imports_in(package)) == [["p", "p.a", "p.b", "p.c"]]
