import re
import struct

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from tqdm import tqdm

import lenet_mnist
from cudabind import train


@pytest.fixture
def run(device, tmp_path, capsys, monkeypatch):
    """On the bundled digits, enlarged to MNIST's size and stored in its format."""
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    pixels, labels = load_digits(return_X_y=True)
    images = np.pad(np.kron(pixels.reshape(-1, 8, 8), np.full((3, 3), 15)), [(0, 0), (2, 2), (2, 2)])
    for part, rows in (("train", slice(1600)), ("t10k", slice(1600, None))):
        for name, array in (("images", images[rows]), ("labels", labels[rows])):
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            (tmp_path / f"{part}-{name}-idx{array.ndim}-ubyte").write_bytes(
                header + array.astype("u1").tobytes()
            )

    def run(*args):
        lenet_mnist.main(["--data", str(tmp_path), "--device", device.kind, *map(str, args)])
        return capsys.readouterr().out

    return run


def test_the_sample_learns_resumes_exactly_and_plots(run, tmp_path):
    unbroken = run("--max-iter", 60, "--snapshots", tmp_path / "unbroken")
    assert float(re.search(r"test accuracy (.*)", unbroken)[1]) > 0.8
    run("--max-iter", 35, "--snapshots", tmp_path / "broken")
    resumed = run("--max-iter", 60, "--resume", tmp_path / "broken", "--plot", tmp_path / "curves.png")
    assert "at iteration 35" in resumed
    first, second = (train.Snapshot.read(max((tmp_path / it).iterdir())) for it in ("unbroken", "broken"))
    np.testing.assert_equal(first.weights, second.weights)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [
        ("--resume", ".", "holds no snapshot"),
        ("--resume", "none", "No such file"),
        ("--plot", "a/b", "not a folder"),
    ],
)
def test_bad_paths_are_refused_before_training(run, tmp_path, capsys, flag, name, message):
    with pytest.raises(SystemExit) as raised:
        run(flag, tmp_path / name)
    assert message in f"{raised.value}{capsys.readouterr().err}"
