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


def finish_unseen(*devices):
    """Work ends and is let go of, by no wait that the checker hears of."""
    observers.this_thread.hidden = True
    try:
        for device in devices:
            device.synchronize()
            device.memory()
    finally:
        observers.this_thread.hidden = False
