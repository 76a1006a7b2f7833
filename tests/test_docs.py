import pytest

from support import pages

EXAMPLES = pages.examples(with_torch=False)


@pytest.mark.parametrize("page", EXAMPLES)
def test_an_example_prints_what_its_last_comment_says(device, page, capsys, monkeypatch):
    pages.check_example(EXAMPLES[page], device, capsys, monkeypatch)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert pages.broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    (tmp_path / "b.md").write_text("# The `fit` call\n```sh\n# comment\n```\n")
    (page := tmp_path / "a.md").write_text(
        "# Top\n[`a`](b.md#the-fit-call) [b](#top) `x[0](y)` [c](b.md#comment) ![d](c.png) [e](#bottom)"
    )
    assert pages.broken_links(page) == ["b.md#comment", "c.png", "#bottom"]
