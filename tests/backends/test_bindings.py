"""Versions of cuda.bindings differ in the arguments that they take. This tries the installed one."""

import re

import pytest

from support.empty_libraries import empty_driver
from support.running import ROOT, output_of, run_python, start_python


def test_the_bindings_take_every_call_of_the_back_end(tmp_path):
    source = "".join(path.read_text() for path in (ROOT / "cudabind/_backends/cuda").glob("*.py"))
    written = set(re.findall(r"""call\(\s*["'](cu[A-Z]\w+)""", source))
    assert written
    with start_python(ROOT / "tests/programs/every_driver_call.py", **empty_driver(tmp_path)) as process:
        assert set(output_of(process).split()) == written


@pytest.mark.parametrize("code", [801, 998], ids=["known", "newer than the bindings"])
def test_a_drivers_code_becomes_a_cuda_error(tmp_path, code):
    program = f"""
        import cudabind as cb
        from cudabind._backends.cuda import driver
        try:
            driver.fail("cuCall", {code})
        except cb.CudaError as error:
            print(error.call, error.code)
    """
    assert run_python(program, **empty_driver(tmp_path)) == f"cuCall {code}"
