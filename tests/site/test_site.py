import re

from support.running import ROOT, output_of, start_python


def test_the_site_builds_with_no_broken_link_and_has_the_engines_reference(tmp_path):
    with start_python("-m", "mkdocs", "build", "-f", ROOT / "mkdocs.yml", "-d", tmp_path) as process:
        output_of(process)
    documented = set(re.findall(r'id="(cudabind[\w.]+)"', (tmp_path / "api.html").read_text("utf-8")))
    assert {"cudabind.Stream.copy", "cudabind.Comm.all_reduce", "cudabind.load_tensors"} <= documented
