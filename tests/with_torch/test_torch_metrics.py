"""Metrics that are sums, arrays or torchmetrics' objects."""

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn.metrics import confusion_matrix, f1_score, roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

from cudabind import train
from cudabind.torch import TorchModel

pytestmark = pytest.mark.usefixtures("repeatable", "traced_early")

X, Y = torch.randn(90, 3, generator=torch.Generator().manual_seed(0)), torch.arange(90) % 3
GUESSES = X.argmax(1)
PLAIN = {
    "confusion": lambda out, it: train.Sum(one_hot(it, 3).T.float() @ one_hot(out.argmax(1), 3).float()),
    "right": lambda out, it: train.Sum((out.argmax(1) == it).sum()),
    "logits": lambda out, it: train.Mean(out.mean(0), len(out)),
}


def identity():
    module = nn.Linear(3, 3, bias=False)
    nn.init.eye_(module.weight)
    return module


def evaluated(devices, metrics, test, **settings):
    lines, history = [], train.History()
    train.fit(
        lambda worker: TorchModel(identity(), cross_entropy, worker.stream, metrics=metrics),
        *((X, Y), train.SGD(0), devices),
        **{
            "batch_size": 6,
            "test": test,
            "test_every": 8,
            "callbacks": [history, train.Log(write=lines.append)],
        }
        | settings,
    ).close()
    assert len(history.metrics) == 2
    return list(history.metrics.values()), lines[-1]


def sharded(worker):
    return train.ArraySource((X, Y), 4, rank=worker.rank, size=worker.size)


@pytest.mark.parametrize("test", [(X, Y), sharded], ids=["whole", "sharded"])
def test_sums_and_arrays_are_over_all_rows(team, test):
    rounds, line = evaluated(team(2), PLAIN, test)
    for metrics in rounds:
        np.testing.assert_array_equal(metrics["confusion"], confusion_matrix(Y, GUESSES))
        np.testing.assert_allclose(metrics["logits"], X.mean(0), atol=1e-6)
        assert metrics["right"] == (GUESSES == Y).sum()
    assert "confusion [[" in line


def on_rank_0(worker):
    return None if worker.rank else train.ArraySource((X, Y), 4)


@pytest.mark.parametrize(("test", "graphs"), [((X, Y), True), (sharded, "auto"), (on_rank_0, "auto")])
def test_torchmetrics_objects_see_all_rows_of_each_evaluation_once(team, test, graphs):
    kinds = {"task": "multiclass", "num_classes": 3}
    metrics = {
        "matrix": torchmetrics.ConfusionMatrix(**kinds),
        "scores": torchmetrics.MetricCollection(
            {"f1": torchmetrics.F1Score(**kinds, average="macro"), "auc": torchmetrics.AUROC(**kinds)}
        ),
    }
    for found in evaluated(team(2), metrics, test, graphs=graphs)[0]:
        np.testing.assert_array_equal(found["matrix"], confusion_matrix(Y, GUESSES))
        assert found["scores/f1"] == pytest.approx(f1_score(Y, GUESSES, average="macro"))
        assert found["scores/auc"] == pytest.approx(
            roc_auc_score(Y, X.softmax(1), multi_class="ovr"), abs=1e-6
        )


@pytest.mark.parametrize(
    ("metric", "message"),
    [(lambda out, it: out.mean(0), "see train.Sum"), (lambda out, it: train.Sum(out), "must keep its kind")],
)
def test_an_array_that_cannot_be_combined_is_refused(team, metric, message):
    with pytest.raises(Exception, match=message):
        evaluated(team(1), {"odd": metric}, (X[:8], Y[:8]))
