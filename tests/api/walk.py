"""Finds a namespace's public names. What differs between versions of Python is read from the source."""

import ast
import dataclasses
import functools
import importlib
import inspect
import typing
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from api.stub import standing_for

# Their constructors are not public. Nor are those of errors and protocols.
NOT_FOR_USERS_TO_MAKE = {
    *("Buffer", "Event", "Graph", "Memory", "SharedEvent", "SharedHandle", "Stream", "WorkspaceStats"),
    *("Fitted", "Optimizer", "PrefetchStats", "RankState", "Replica", "Snapshot", "StepResult", "Worker"),
}
# The special methods that offer something. Others, such as `__repr__`, may come and go.
SPECIAL = {
    *("__call__", "__enter__", "__exit__", "__await__", "__iter__", "__next__", "__len__", "__getitem__"),
    *("__array__", "__cuda_array_interface__", "__cuda_stream__", "__dlpack__", "__dlpack_device__"),
}


@dataclasses.dataclass
class Name:
    name: str
    kind: str
    parameters: str | None = None  # in brackets, if it can be called
    doc: str = ""
    type: str = ""  # of its value or its result, as the source has it
    bases: tuple[str, ...] = ()
    members: list["Name"] = dataclasses.field(default_factory=list)

    @property
    def needs_doc(self) -> bool:
        return self.kind not in ("attribute", "type alias") and self.name not in SPECIAL


def exported(namespace: str) -> list[Name]:
    module = importlib.import_module(namespace)
    values = {name: standing_for(getattr(module, name)) for name in sorted(module.__all__, key=str.lower)}
    classes = [each for each in values.values() if inspect.isclass(each)]
    names = []
    for name, value in values.items():
        if inspect.ismodule(value):
            names.append(Name(name, "module", doc=inspect.getdoc(value) or ""))
            names += (dataclasses.replace(it, name=f"{name}.{it.name}") for it in exported(value.__name__))
        elif typing.get_origin(value):
            names.append(Name(name, "type alias", type=str(value).removeprefix("collections.abc.")))
        elif inspect.isclass(value):
            names.append(_class(name, value, classes))
        else:
            names.append(_function(name, "function", value))
    return names


@functools.cache
def _source(value: Any) -> Any:
    text = inspect.getsource(value)
    return ast.parse(f"if 1:\n{text}").body[0].body[0] if text[0].isspace() else ast.parse(text).body[0]


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("cudabind.")


def _class(name: str, cls: type, public: list[type]) -> Name:
    """Has the members of its private bases too. Those of a public base are that base's."""
    bases = list(dict.fromkeys(_visible_bases(cls, public)))
    inherited = {
        (it.name, it.parameters) for base in bases if base in public for it in _members(base.__mro__)
    }
    members = [it for it in _members(cls.__mro__) if (it.name, it.parameters) not in inherited]
    made = (
        name not in NOT_FOR_USERS_TO_MAKE and not issubclass(cls, Exception) and typing.Protocol not in bases
    )
    constructor = cls.__new__ if "__new__" in vars(cls) else cls.__init__
    return Name(
        name,
        "class",
        _parameters(constructor, bound=True) if made and constructor is not object.__init__ else None,
        ast.get_docstring(_source(cls)) or "",
        bases=tuple(base.__name__ for base in bases),
        members=members,
    )


def _visible_bases(cls: type, public: list[type]) -> Iterator[type]:
    for base in cls.__bases__:
        if base in public or base is typing.Protocol or base.__module__ == "builtins":
            if base is not object:
                yield base
        else:
            yield from _visible_bases(base, public)


def _members(classes: tuple[type, ...]) -> list[Name]:
    """Attributes first, and then in the order of the source. The first class that has a name counts."""
    found: dict[str, Name] = {}
    for cls in filter(_is_ours, map(standing_for, classes)):
        for member in (*_attributes(cls), *_methods(cls)):
            found.setdefault(member.name, member)
    return sorted(found.values(), key=lambda it: it.kind != "attribute")


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name in SPECIAL


def _attributes(cls: type) -> Iterator[Name]:
    """Fields, and whatever a method assigns to `self`. A string after the assignment is its docstring."""
    tree = _source(cls)
    for node in ast.walk(tree):
        blocks = (getattr(node, part, None) for part in ("body", "orelse", "finalbody"))
        for block in (each for each in blocks if isinstance(each, list)):
            for statement, following in zip(block, [*block[1:], None], strict=False):
                for name in filter(_is_public, _assigned(statement, in_class=node is tree)):
                    if not isinstance(getattr(cls, name, None), FunctionType | property):
                        yield Name(name, "attribute", doc=_string(following), type=_declared(statement))


def _assigned(statement: ast.stmt, in_class: bool) -> Iterator[str]:
    targets = (
        [statement.target] if isinstance(statement, ast.AnnAssign) else getattr(statement, "targets", [])
    )
    for target in (part for each in targets for part in getattr(each, "elts", [each])):
        if in_class and isinstance(target, ast.Name):
            yield target.id
        elif isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
            yield target.attr


def _string(statement: ast.stmt | None) -> str:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return inspect.cleandoc(str(statement.value.value))
    return ""


def _declared(statement: ast.stmt) -> str:
    if not isinstance(annotation := getattr(statement, "annotation", None), ast.expr):
        return ""
    if ast.unparse(annotation).startswith(("Final", "ClassVar")):
        return ast.unparse(annotation.slice) if isinstance(annotation, ast.Subscript) else ""
    return ast.unparse(annotation)


def _methods(cls: type) -> Iterator[Name]:
    for name, member in vars(cls).items():
        if not _is_public(name):
            continue
        if isinstance(member, property | functools.cached_property):
            getter = member.fget if isinstance(member, property) else member.func
            kind = "settable property" if getattr(member, "fset", None) else "property"
            yield dataclasses.replace(_function(name, kind, getter), parameters=None)
        elif isinstance(member, staticmethod):
            yield _function(name, "static method", member.__func__)
        elif isinstance(member, classmethod):
            yield _function(name, "class method", member.__func__, bound=True)
        elif name in ("__exit__", "__next__"):  # only Python calls them, so their parameters do not matter
            yield Name(name, "method")
        elif inspect.isfunction(member):
            kind = "abstract method" if getattr(member, "__isabstractmethod__", False) else "method"
            yield _function(name, kind, member, bound=True)


def _function(name: str, kind: str, function: Any, bound: bool = False) -> Name:
    tree = _source(inspect.unwrap(function))
    result = ast.unparse(tree.returns) if tree.returns else ""
    if "contextmanager" in map(ast.unparse, tree.decorator_list):
        result = result.replace("Iterator", "AbstractContextManager", 1)
    return Name(name, kind, _parameters(function, bound), ast.get_docstring(tree) or "", result)


def _parameters(function: Callable[..., object], bound: bool) -> str:
    """Names, kinds and defaults. Keywords that a TypedDict lists are spelled out."""
    parameters = []
    for each in list(inspect.signature(function).parameters.values())[bound:]:
        if typing.get_origin(each.annotation) is typing.Unpack:
            keys = typing.get_args(each.annotation)[0].__annotations__
            parameters += (inspect.Parameter(key, each.KEYWORD_ONLY, default=_Shown("...")) for key in keys)
        else:
            default = each.empty if each.default is each.empty else _Shown(_default(each.default))
            parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


class _Shown(str):
    def __repr__(self) -> str:
        return str(self)


def _default(value: object) -> str:
    if isinstance(value, float):
        return repr(float(f"{value:.12g}"))  # the last bit of a power is the C library's
    if callable(value):
        return f"{value.__module__}.{value.__name__}".removeprefix("builtins.")
    return repr(value)
