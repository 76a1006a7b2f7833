"""Run with -rP to see the figures."""

import pytest

from support.soak import verdict_of_soak

pytestmark = [pytest.mark.only("cuda"), pytest.mark.timeout(300)]


def test_three_minutes_with_workers(device):
    assert verdict_of_soak(device, 180) == "flat"


def test_a_minute_through_nccl(device):
    assert verdict_of_soak(device, 60, "--nccl") == "flat"
