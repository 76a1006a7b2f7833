"""A short soak. A GPU's is in tests/hardening."""

import pytest

from support.soak import verdict_of_soak

pytestmark = pytest.mark.only("host")


def test_memory_threads_and_files_stay_flat(device):
    assert verdict_of_soak(device, 3) == "flat"


def test_a_leak_of_300_bytes_a_step_shows(device):
    assert "host heap" in verdict_of_soak(device, 3, "--leak", 300)
