import pytest
import torch
import tqdm

from cudabind.torch.replay.guards import Guards

tqdm.tqdm.monitor_interval = 0  # torch's tracer makes bars, whose thread would count as a leak


@pytest.fixture
def place(device):
    return "cuda" if device.kind == "cuda" else "cpu"


@pytest.fixture
def repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def traced_early(monkeypatch):
    """So that a test's short run is traced and replayed, as a long one would be."""
    monkeypatch.setattr(Guards, "_cost", lambda *_: 4)
