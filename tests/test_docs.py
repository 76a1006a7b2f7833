import re

import pytest

from cudabind._backends import driver
from support.running import ROOT

EXAMPLES = {
    path.name: code
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for code in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_an_example_prints_what_its_last_comment_says(device, page, capsys, monkeypatch):
    if device.kind == "host":
        monkeypatch.setattr(driver, "device_count", lambda: 0)
    exec(EXAMPLES[page], {"__name__": "example"})
    assert capsys.readouterr().out == EXAMPLES[page].rpartition("# ")[2]
