import re
from importlib import metadata

import cudabind as cb
from support.running import ROOT, run_python


def test_the_installed_package_has_the_same_version():
    assert cb.__version__ == metadata.version("cudabind"), "install again after changing the version"


def test_the_version_needs_no_installation():
    program = """
        from importlib import metadata
        metadata.Distribution.discover = lambda **_: iter(())
        import cudabind
        print(cudabind.__version__)
    """
    assert run_python(program) == cb.__version__


def test_the_changelog_names_the_version():
    newest = re.search(r"^## (\d\S*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[1]
    assert newest == cb.__version__ or ".dev" in cb.__version__
