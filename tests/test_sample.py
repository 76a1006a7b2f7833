import gzip
import re
import struct

import numpy as np
import pytest
from tqdm import tqdm

import compare_exchanges
import digit_data
import train_digits
from support.running import ROOT, output_of, start_python


@pytest.fixture(autouse=True)
def _no_monitor_thread(monkeypatch):
    monkeypatch.setattr(tqdm, "monitor_interval", 0)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_sample_learns_the_digits(device, capsys, workers):
    train_digits.main(["--device", device.kind, "--workers", str(workers), "--epochs", "10"])
    first, last = capsys.readouterr().out.splitlines()
    assert f"{device}" in first
    assert float(re.fullmatch(r"test accuracy (0\.\d{4})", last)[1]) >= 0.95


def test_without_a_gpu_the_sample_says_that_it_uses_host_devices():
    with start_python(ROOT / "samples/train_digits.py", "--epochs=1", CUDA_VISIBLE_DEVICES="") as process:
        assert "training on host devices (host:0)" in output_of(process)


@pytest.mark.parametrize("rows", [1, 300])
def test_the_gradient_matches_finite_differences(stream, rows):
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(rows, 4)).astype("float32"), random.integers(0, 3, rows, "int32")
    model = train_digits.MLP(stream, [4, 11, 3], 300)
    parameters = model.parameters
    stream.copy(parameters.weight("b0"), random.normal(size=11).astype("float32"))
    values = {name: stream.download(parameters.weight(name)).astype("float64") for name in parameters.shapes}

    def loss():
        logits = np.maximum(x @ values["w0"] + values["b0"], 0) @ values["w1"] + values["b1"]
        return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(rows), labels])

    for _ in range(2):  # gradients add up
        result = model.forward_backward(stream, (stream.upload(x), stream.upload(labels)))
    assert stream.download(result).item() == pytest.approx(loss(), rel=1e-5)
    for name, value in values.items():
        slopes = np.zeros(value.shape)
        for index in np.ndindex(value.shape):
            before = loss()
            value[index] += 1e-7
            slopes[index] = (loss() - before) / 1e-7
        np.testing.assert_allclose(stream.download(parameters.grad(name)), 2 * slopes, atol=1e-4)


IMAGES = np.random.default_rng(0).integers(0, 256, (6, 2, 3), "uint8")
LABELS = np.array([0, 1, 2, 2, 1, 0], "uint8")


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_set(folder, name="{}-{}-idx{}-ubyte", pack=bytes):
    folder.mkdir(exist_ok=True)
    for part, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        for kind, array in (("images", IMAGES), ("labels", LABELS)):
            (folder / name.format(part, kind, array.ndim)).write_bytes(pack(idx(array[rows])))
    return folder


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("{}-{}-idx{}-ubyte", bytes),
        ("{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", bytes),
        ("{}-{}.idx{}-ubyte", bytes),
        ("emnist-digits-{}-{}-idx{}-ubyte.gz", gzip.compress),
    ],
)
def test_idx_files_read_the_same_however_they_were_saved(tmp_path, name, pack):
    training, test = digit_data.idx_folder(write_set(tmp_path / "my données", name, pack))
    np.testing.assert_allclose(np.vstack([training.images, test.images]), IMAGES.reshape(6, 6) / 255, 1e-6)
    assert (training.labels.tolist(), test.labels.tolist()) == ([0, 1, 2, 2], [1, 0])


def test_the_sample_trains_on_a_folder(device, tmp_path, capsys):
    train_digits.main(["--device", device.kind, "--data", str(write_set(tmp_path))])
    assert re.search(r"with 4 images\ntest accuracy \d\.\d{4}\n$", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "must hold one train-labels.*it has t10k-images"),
        (idx(LABELS[:4])[:-1], "truncated"),
        (gzip.compress(idx(LABELS[:4]), mtime=0)[:-9], "truncated"),
        (b"<html>Not found</html>", "not an IDX file"),
        (idx(LABELS), "4 images, but .* has 6 labels"),
    ],
    ids=["missing", "cut", "cut gzip", "web page", "unequal"],
)
def test_a_bad_file_is_named(device, tmp_path, content, cause):
    path = write_set(tmp_path) / "train-labels-idx1-ubyte"
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        train_digits.main(["--device", device.kind, "--data", str(tmp_path)])


@pytest.mark.timeout(400)  # under the race checker, on two cores
def test_every_exchange_learns_the_digits_and_encoding_sends_least(device, capsys):
    compare_exchanges.main([f"--device={device.kind}", "--epochs=12"])
    rows = {name: figures for name, *figures in map(str.split, capsys.readouterr().out.splitlines()[2:])}
    assert list(rows) == list(compare_exchanges.EXCHANGES)
    assert min(float(accuracy) for accuracy, _, _ in rows.values()) > 0.9
    assert float(rows["gradients"][2]) > 20 * float(rows["encoded"][2]) > 0
