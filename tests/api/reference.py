"""A namespace's docstrings as a page of Markdown."""

import re
import textwrap

from api.walk import SPECIAL, Name

PAGES = {"cudabind": "api.md", "cudabind.train": "api-train.md", "cudabind.torch": "api-torch.md"}

_PREFACE = """\
# `{namespace}`

Public is what {links}
export, and not the modules that define it. A class that is shown without a call is to be received,
subclassed or caught, and not constructed. Where a default is `...`, the text names the class that has it.

This page is made from the docstrings by `{command}`.
"""


def text(namespace: str, names: list[Name], command: str) -> str:
    *first, last = (f"[`{each}`]({page})" for each, page in PAGES.items())
    preface = _PREFACE.format(namespace=namespace, links=f"{', '.join(first)} and {last}", command=command)
    index = " ·\n".join(f"[`{it.name}`](#{it.name.lower().replace('.', '')})" for it in names)
    return "\n".join([preface, f"{index}\n", *map(_section, names)])


def _section(it: Name) -> str:
    parts = [f"## `{it.name}`"]
    if it.parameters is not None or it.type:
        parts.append(f"`{_signature(it)}`")
    if it.bases:
        parts.append(f"Derives from {_listed(it.bases)}.")
    parts.append(it.doc)
    # A special method says enough by being there, unless it has a docstring.
    bare = [each.name for each in it.members if each.name in SPECIAL and not each.doc]
    parts.append("\n".join(_item(each) for each in it.members if each.name not in bare))
    if bare:
        parts.append(f"Also has {_listed(bare)}.")
    return "\n\n".join(filter(None, parts)) + "\n"


def _listed(names: tuple[str, ...] | list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _signature(it: Name) -> str:
    shown = re.sub(r"\b_(?=[A-Z])", "", it.type)  # a type variable's underscore
    if it.parameters is None:
        return f"{it.name}: {shown}" if shown else it.name
    return f"{it.name}{it.parameters}" + (f" -> {shown}" if shown not in ("", "None") else "")


def _item(it: Name) -> str:
    kind = f" ({it.kind})" if it.kind not in ("method", "attribute", "property") else ""
    return f"- `{_signature(it)}`{kind}" + (f"\\\n{textwrap.indent(it.doc, '  ')}" if it.doc else "")
