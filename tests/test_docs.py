import pytest

from support import pages

EXAMPLES = pages.examples(with_torch=False)


@pytest.mark.parametrize("page", EXAMPLES)
def test_an_example_prints_what_its_last_comment_says(device, page, capsys, monkeypatch):
    pages.check_example(EXAMPLES[page], device, capsys, monkeypatch)
