"""The public names, and the two things that are made of them: their record, and their reference."""

import difflib
from pathlib import Path

from api import record, reference
from api.walk import Name, exported

ROOT = Path(__file__).parents[2]
COMMAND = "python tests/write_api.py"


def files_of(namespace: str) -> dict[Path, str]:
    """What each generated file should hold."""
    names = exported(namespace)
    return {
        ROOT / "tests/data/signatures" / f"{namespace}.txt": record.text(names),
        ROOT / "docs" / reference.PAGES[namespace]: reference.text(namespace, names, COMMAND),
    }


def differences(namespace: str, suffix: str) -> str:
    """Between the record (".txt") or the reference (".md") and the code, with what to do about them."""
    [(path, text)] = (each for each in files_of(namespace).items() if each[0].suffix == suffix)
    stored = path.read_text("utf-8").splitlines(True)
    diff = "".join(difflib.unified_diff(stored, text.splitlines(True), path.name, "the code", n=0))
    advice = "A line that goes or changes breaks users. If that is meant, run" if suffix == ".txt" else "Run"
    return diff and f"{diff}{advice} `{COMMAND}`."


def undocumented(names: list[Name]) -> list[str]:
    found = [each.name for each in names if each.needs_doc and not each.doc]
    return found + [f"{each.name}.{member}" for each in names for member in undocumented(each.members)]
