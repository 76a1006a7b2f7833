"""Fixtures for each way of having several ranks."""

from contextlib import closing

import pytest

from cudabind import train
from cudabind._backends.host.backend import HostBackend
from cudabind.comm import communicator
from cudabind.comm.nccl import loader, supervisor
from support import crews
from support.running import PATIENCE
from support.stand_in_nccl import StandIn

_CREWS = {
    "in-process": [],
    "stand-in": [pytest.mark.only("host")],
    "shared-memory": [pytest.mark.only("host")],
    "processes": [pytest.mark.only("cuda")],
    "threads": [pytest.mark.only("cuda")],
}
_USUAL_CREWS = {
    "threaded": ("in-process", "stand-in", "threads"),
    "on_ranks": ("in-process", "stand-in", "processes", "threads"),
    "crew": ("in-process", "stand-in", "shared-memory", "processes"),
}


def pytest_configure(config):
    config.addinivalue_line("markers", "crews(*kinds): the ways of having ranks that a test runs over")


def pytest_generate_tests(metafunc):
    mark = metafunc.definition.get_closest_marker("crews")
    for fixture, usual in _USUAL_CREWS.items():
        if fixture in metafunc.fixturenames:
            kinds = [pytest.param(kind, marks=_CREWS[kind]) for kind in (mark.args if mark else usual)]
            metafunc.parametrize(fixture, kinds, indirect=True)


@pytest.fixture
def stand_in(monkeypatch):
    """Makes host devices take the NCCL transport."""
    library = StandIn()
    monkeypatch.setattr(communicator, "_takes_nccl", lambda device: True)
    monkeypatch.setattr(loader, "load", library.load)
    monkeypatch.setattr(HostBackend, "capability", (9, 0))
    yield library
    for each in supervisor.supervisors():
        each.poller.join(PATIENCE / 10)
    assert not library.faults
    assert not library.comms


@pytest.fixture(scope="session")
def processes(device):
    with closing(crews.Processes(device.kind)) as pool:
        yield pool


@pytest.fixture(scope="session")
def library_copies():
    with closing(crews.LibraryCopies()) as copies:
        yield copies


@pytest.fixture
def crew(request, team):
    """`crew(size, work)` calls `work(member)` on every rank, and returns the results."""
    if request.param == "in-process":
        return lambda size, work: crews.run_in_process(team(size), work)
    if request.param == "stand-in":
        library = request.getfixturevalue("stand_in")
        return lambda size, work: crews.run_stand_in(library, team(size), work)
    if request.param in ("processes", "shared-memory"):
        return request.getfixturevalue("processes").run
    return request.getfixturevalue("library_copies").run


def _threaded(request, team):
    if request.param == "threads":
        return request.getfixturevalue("library_copies").call
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    return lambda size, work: work(team(size))


@pytest.fixture
def threaded(request, team):
    """`threaded(size, work)` returns `work(devices)`, where worker threads on those devices join this way."""
    return _threaded(request, team)


@pytest.fixture
def on_ranks(request, team):
    """`on_ranks(size, work)` calls `work(comm, stream)` on worker threads or in processes."""
    if request.param in ("processes", "shared-memory"):
        pool = request.getfixturevalue("processes")
        return lambda size, work: pool.run(size, lambda member: work(member.join(), member.stream()))
    call = _threaded(request, team)
    return lambda size, work: call(
        size, lambda on: train.run_workers(on, lambda it: work(it.comm, it.stream))
    )
