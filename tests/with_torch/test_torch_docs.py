import pytest

from support import pages
from support.running import ROOT, output_of, start_python

EXAMPLES = pages.examples(with_torch=True)


@pytest.mark.parametrize("page", EXAMPLES)
def test_an_example_prints_what_its_last_comment_says(device, page, capsys, monkeypatch):
    pages.check_example(EXAMPLES[page], device, capsys, monkeypatch)


@pytest.mark.only("host")
def test_the_walkthroughs_benchmark_passes_under_pytest(tmp_path):
    [code] = (each for each in pages.blocks_of(ROOT / "docs/measure-something.md") if "def test_" in each)
    (tmp_path / "test_upload.py").write_text(code)
    options = tmp_path, f"--rootdir={tmp_path}"
    with start_python("-m", "pytest", *options) as process:
        assert "2 passed" in output_of(process)
