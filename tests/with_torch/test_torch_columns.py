"""Named columns and tables through `fit`."""

import numpy as np
import pytest
import torch

import cudabind as cb
from cudabind import train
from cudabind.torch import TorchModel
from cudabind.train.data.sources.same_rows import contents_of
from cudabind.train.snapshots import positions

COLUMNS = {"row": np.arange(12), "x": np.linspace(0, 1, 12, dtype="float32")}
REORDERED = dict(reversed(COLUMNS.items()))


def rows_trained(data, **settings):
    seen = []

    class Module(torch.nn.Linear):
        def forward(self, row, x):
            seen.extend(row.tolist())
            return super().forward(x[:, None]).mean()

    def model(worker):
        return TorchModel(Module(1, 1), None, worker.stream)

    train.fit(model, data, train.SGD(0.1), cb.devices("host")[:1], epochs=1, **settings).close()
    return seen


def resumed(data, folder, **settings):
    callbacks = [train.Snapshots(folder, resume=True)]
    return rows_trained(data, batch_size=4, shuffle=False, callbacks=callbacks, **settings)


def test_columns_resume_in_another_order_but_not_with_other_rows(tmp_path):
    assert resumed(COLUMNS, tmp_path, steps=1) == [0, 1, 2, 3]
    for other in ({"x": COLUMNS["x"], "row": COLUMNS["row"][::-1]}, REORDERED | {"x": COLUMNS["x"] + 1}):
        with pytest.raises(cb.SnapshotError, match="other rows"):
            resumed(other, tmp_path)
    assert resumed(REORDERED, tmp_path) == list(range(4, 12))


def test_a_snapshot_without_a_checksum_by_name_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(positions, "contents_of", lambda it: {"contents": contents_of(it)["contents"]})
        resumed(REORDERED, tmp_path, steps=1)
    with pytest.raises(cb.SnapshotError, match="or its columns in another order"):
        resumed(COLUMNS, tmp_path)
    assert resumed(REORDERED, tmp_path) == list(range(4, 12))


def test_a_list_of_tables_is_one_of_batches():
    frame = pytest.importorskip("pandas").DataFrame(COLUMNS)
    assert rows_trained([frame[:5], frame[5:]]) == list(range(12))
