"""The public signatures as text: a sorted line for each name, so that a diff shows just what has changed."""

from api.walk import Name


def _line(prefix: str, it: Name) -> str:
    bases = f" < {', '.join(it.bases)}" if it.bases else ""
    return f"{prefix}{it.name}{it.parameters or ''}: {it.kind}{bases}\n"


def text(names: list[Name]) -> str:
    return "".join(
        _line("", each) + "".join(sorted(_line(f"{each.name}.", member) for member in each.members))
        for each in names
    )
