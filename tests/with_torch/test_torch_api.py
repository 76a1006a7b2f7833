"""As tests/test_api.py, for the names that need torch."""

import api


def test_the_signatures_are_as_recorded():
    assert not (differences := api.differences("cudabind.torch", ".txt")), differences


def test_the_reference_is_current():
    assert not (differences := api.differences("cudabind.torch", ".md")), differences


def test_every_public_name_has_a_docstring():
    assert api.undocumented(api.exported("cudabind.torch")) == []
