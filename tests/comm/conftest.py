from contextlib import ExitStack

import pytest

import cudabind as cb


@pytest.fixture
def ranks(team):
    """Makes a (comm, stream) pair for each of so many ranks, and closes them afterwards."""
    with ExitStack() as stack:

        def make(size, timeout=20):
            comms = cb.Comm.init_all(team(size), timeout)
            return [(stack.enter_context(comm), stack.enter_context(comm.device.stream())) for comm in comms]

        yield make
