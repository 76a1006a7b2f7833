"""The examples in the docstrings of `cudabind.torch`."""

import doctest

import pytest
import torch

import cudabind as cb
import cudabind.torch
from cudabind import train

pytestmark = pytest.mark.only("host")

PUBLIC = {name: getattr(cudabind.torch, name) for name in cudabind.torch.__all__}
EXAMPLES = {
    found.name: found
    for name, it in PUBLIC.items()
    for found in doctest.DocTestFinder().find(it, name, globs={})
    if found.examples
}


def test_every_public_name_has_an_example():
    assert PUBLIC.keys() <= EXAMPLES.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_what_it_shows(name):
    EXAMPLES[name].globs = {"torch": torch, "cb": cb, "train": train, **PUBLIC}
    assert not doctest.DocTestRunner(verbose=False).run(EXAMPLES[name]).failed
