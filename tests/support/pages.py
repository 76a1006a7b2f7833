"""The examples of README.md, CHANGELOG.md and docs/."""

import re

from cudabind._backends.cuda import driver
from support.running import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(*, with_torch):
    return {
        f"{path.name}, {number}": code
        for path in PAGES
        for number, code in enumerate(
            re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL), 1
        )
        if bool(re.search(r"^(import|from) (cudabind\.)?torch\b", code, re.MULTILINE)) == with_torch
    }


def check_example(code, device, capsys, monkeypatch):
    if device.kind == "host":
        monkeypatch.setattr(driver, "device_count", lambda: 0)
    exec(code, {"__name__": "example"})
    assert capsys.readouterr().out == code.rpartition("# ")[2]
