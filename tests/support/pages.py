"""The examples of README.md, CHANGELOG.md and docs/."""

import contextlib
import re
import tempfile

from cudabind._backends.cuda import driver
from support.running import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
WALKTHROUGHS = ("build-a-framework.md", "move-a-torch-script.md", "measure-something.md")


def blocks_of(path):
    return re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL)


def _uses_torch(blocks):
    return bool(re.search(r"^(import|from) (cudabind\.)?torch\b", "".join(blocks), re.MULTILINE))


def examples(*, with_torch):
    """Each is a list of blocks: all of a walkthrough's, or any other page's one."""
    found = {}
    for path in PAGES:
        if path.name in WALKTHROUGHS:
            found[path.name] = blocks_of(path)
        else:
            found |= {f"{path.name}, {number}": [code] for number, code in enumerate(blocks_of(path), 1)}
    return {name: blocks for name, blocks in found.items() if _uses_torch(blocks) == with_torch}


def check_example(blocks, device, capsys, monkeypatch):
    """A block that prints ends with its output, as a comment."""
    if device.kind == "host":
        monkeypatch.setattr(driver, "device_count", lambda: 0)
    names = {"__name__": "example"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for the files that it writes
        for code in blocks:
            exec(code, names)
            assert capsys.readouterr().out == (code.rpartition("# ")[2] if "print(" in code else "")
