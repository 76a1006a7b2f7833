"""The `>>>` examples in the docstrings of all that `cudabind` exports."""

import doctest
import inspect

import numpy as np
import pytest

import cudabind as cb


def public_objects():
    for name in cb.__all__:
        yield name, (exported := getattr(cb, name))
        if inspect.isclass(exported):
            yield from ((f"{name}.{own}", it) for own, it in inspect.getmembers(exported) if own[0] != "_")


DOCSTRINGS = {name: it.__doc__ for name, it in public_objects() if ">>>" in (it.__doc__ or "")}


def test_examples_are_found_in_python_and_in_the_engine():
    assert {"Device.empty", "Stream.copy", "Workspace", "load_tensors"} <= DOCSTRINGS.keys()


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_an_example_gives_what_it_shows(device, stream, name):
    given = {"cb": cb, "np": np, "device": device, "stream": stream}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], given, name, None, 0)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted
    assert not failed, "".join(report)
