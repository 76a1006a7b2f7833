import re

import pytest

from support.running import ROOT

EXAMPLES = {
    path.name: code
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for code in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_an_example_prints_what_its_last_comment_says(page, capsys):
    names = {"__name__": "example"}
    exec(EXAMPLES[page], names)
    names.clear()  # as at exit: a host graph holds its twins, and so their globals
    assert capsys.readouterr().out == EXAMPLES[page].rpartition("# ")[2]
