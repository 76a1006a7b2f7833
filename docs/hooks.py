"""Makes the README, the changelog and the samples pages of the site, so that links to them work there."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    for sample in root.glob("samples/*.py"):
        text = f"# `samples/{sample.name}`\n\n```python\n{sample.read_text('utf-8')}```\n"
        files.append(File.generated(config, f"samples/{sample.stem}.md", content=text))
    for source, page in PAGES.items():
        text = (root / source).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    for source, page in PAGES.items():
        markdown = markdown.replace(f"](../{source}", f"]({page}").replace(f"]({source}", f"]({page}")
    return re.sub(r"\]\((?:\.\./)?(samples/\w+)\.py\)", r"](\1.md)", markdown)
