import pytest
import torch


@pytest.fixture
def place(device):
    return "cuda" if device.kind == "cuda" else "cpu"


@pytest.fixture
def repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
