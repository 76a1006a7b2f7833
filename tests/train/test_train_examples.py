"""The examples in the docstrings of `cudabind.train`."""

import doctest

import numpy as np
import pytest

import cudabind as cb
from cudabind import train

pytestmark = pytest.mark.only("host")

EXAMPLES = {
    found.name: found
    for name in train.__all__
    for found in doctest.DocTestFinder().find(getattr(train, name), name, globs={})
    if found.examples
}


def test_the_main_names_have_examples():
    assert {"ArraySource", "Prefetcher", "Solver", "fit", "run_workers", "schedules"} <= EXAMPLES.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_what_it_shows(name):
    EXAMPLES[name].globs = {"np": np, "cb": cb, "train": train}
    assert not doctest.DocTestRunner(verbose=False).run(EXAMPLES[name]).failed
