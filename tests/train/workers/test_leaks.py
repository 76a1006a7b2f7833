"""Starting and cancelling, over and over, leaks nothing."""

import os
import threading
from unittest import mock

import pytest

from cudabind import train
from support.ledger import Ledger
from support.rules import samples
from support.sharing import EXCHANGES, SGD, At, Layered


def start_and_cancel(devices, number):
    cancel = threading.Event()
    if not number % 5:
        cancel.set()
    settings = {"exchange": list(EXCHANGES.values())[number % 4], "callbacks": [At(number % 5, cancel.set)]}

    def build(worker):
        assert worker.blas.stream is worker.random.stream
        return Layered(worker.stream)

    with train.fit(
        build, samples(64), SGD, devices, batch_size=8, max_iter=10**6, cancel=cancel, **settings
    ) as fitted:
        assert fitted.stopped


def require_no_leaks(devices, ledger, cycles):
    before = ledger.census()
    for number in range(1, cycles + 1):
        start_and_cancel(devices, number)
        if number == len(EXCHANGES):  # libraries keep what they open at first use
            files = len(os.listdir("/proc/self/fd"))
    assert not ledger.leaks_since(before)
    assert len(os.listdir("/proc/self/fd")) <= files


@pytest.mark.crews("in-process", "stand-in")
def test_many_cycles(threaded, ledger, device):
    """The ledger counts exactly, so a few cycles show a leak. A GPU's run has time for more."""
    threaded(2, lambda devices: require_no_leaks(devices, ledger, 200 if device.kind == "cuda" else 40))


@pytest.mark.crews("threads")
def test_cycles_through_real_nccl(threaded):
    """Fewer, since joining is slow. In that process the ledger sees threads and memory, but no handles."""
    threaded(2, lambda devices: require_no_leaks(devices, Ledger(mock.Mock()), 15))
