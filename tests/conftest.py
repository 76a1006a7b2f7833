import gc
import os
import tempfile

import hypothesis
import pytest

import cudabind as cb
from support.checking import checking
from support.gate import Gate
from support.internals import backend_of
from support.ledger import Ledger

pytest_plugins = ["support.checked", "support.crew_fixtures"]

# Streams that share a hardware queue wait for each other, which a stalled stream would show.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["host", "cuda"], default="host", help="the back end to test")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(kind): concerns one back end, and is left out on the other")
    if config.getoption("device") == "cuda":
        try:
            cb.Device("cuda:0")
        except cb.Unavailable as error:
            raise pytest.UsageError(f"--device=cuda needs a GPU: {error}") from error
    if config.getoption("numprocesses", None):
        # For xdist's workers, whose BLAS threads would spin on the cores that the other workers need.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    cache = tempfile.TemporaryDirectory()
    os.environ["CUDABIND_CACHE_DIR"] = cache.name
    config.add_cleanup(cache.cleanup)


def pytest_collection_modifyitems(config, items):
    def applies(item):
        return all(mark.args == (config.getoption("device"),) for mark in item.iter_markers("only"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


FAILED = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[FAILED] = report.failed or item.stash.get(FAILED, False)
    return report


@pytest.fixture(scope="session")
def device(request):
    return cb.Device(request.config.getoption("device"))


@pytest.fixture(scope="session")
def ledger(device):
    device.memory()  # a back end's own stream lasts as long as the process
    with pytest.MonkeyPatch.context() as patch:
        yield Ledger(patch)


def pytest_collection_finish():
    # Tests collect garbage often, and each collection would go through all of torch's modules.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_leaks(request, ledger):
    before = ledger.census()
    ledger.forget_calls()
    yield
    if not request.node.stash[FAILED]:  # a failure's traceback keeps the test's objects
        assert not ledger.leaks_since(before)


@pytest.fixture
def unobserved():
    """For a test of what happens only while the race checker is off."""
    with checking(False):
        yield


@pytest.fixture
def stream(device):
    with device.stream() as stream:
        yield stream


@pytest.fixture
def other(device):
    """A second stream."""
    with device.stream() as stream:
        yield stream


@pytest.fixture
def foreign(device, monkeypatch):
    """The handle of a stream that cudabind did not make."""
    monkeypatch.setattr(backend_of(device), "owns_stream", lambda _: True)
    handle = backend_of(device).create_stream(0)
    yield handle
    device.synchronize(10)
    backend_of(device).destroy_stream(handle)


@pytest.fixture
def limit(device):
    """Sets the pinned limit for one test."""
    usual = device.pinned_limit
    yield lambda nbytes: setattr(device, "pinned_limit", nbytes)
    device.pinned_limit = usual


@pytest.fixture
def gate(device):
    with Gate(device) as gate:
        yield gate


@pytest.fixture(scope="session")
def team(device):
    """Devices for so many ranks: distinct host devices, or one GPU that they share."""
    return lambda size: cb.devices("host", size) if device.kind == "host" else [device] * size
