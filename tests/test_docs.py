import re

import pytest

from cudabind._backends import driver
from support.running import ROOT

EXAMPLES = {
    f"{path.name}, {number}": code
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL), 1)
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_an_example_prints_what_its_last_comment_says(device, page, capsys, monkeypatch):
    if device.kind == "host":
        monkeypatch.setattr(driver, "device_count", lambda: 0)
    exec(EXAMPLES[page], {"__name__": "example"})
    assert capsys.readouterr().out == EXAMPLES[page].rpartition("# ")[2]
