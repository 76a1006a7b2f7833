"""Switches the race checker for a block, whatever the environment says."""

from contextlib import contextmanager

from cudabind.core import observers


@contextmanager
def checking(wanted=True):
    before = observers.checker() is not None
    observers.set_checking(wanted)
    try:
        yield
    finally:
        observers.set_checking(before)
