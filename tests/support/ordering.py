"""Asserts that a stream waits for a stalled one."""

import pytest

import cudabind as cb
from support.running import GLANCE


def assert_held_back(stream):
    with pytest.raises(cb.Timeout):
        stream.synchronize(GLANCE)
