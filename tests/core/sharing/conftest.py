import pytest

from support.remote import Remote


@pytest.fixture(scope="module")
def _lasting_peer(device):
    with Remote(device) as remote:
        yield remote


@pytest.fixture
def peer(_lasting_peer):
    """Another process, which is kept from test to test."""
    yield _lasting_peer

    def forget(it):
        vars(it).update(dict.fromkeys(vars(it).keys() - {"device", "stream"}))
        it.stream = it.device.stream()
        it.device.trim()

    _lasting_peer(forget)


@pytest.fixture
def victim(device):
    """Another process, for the test to kill."""
    with Remote(device) as remote:
        yield remote
