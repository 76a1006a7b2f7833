"""Accumulation, several ranks and evaluation give what one large batch gives, whatever the loss counts."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, log_softmax, nll_loss
from torch.utils.checkpoint import checkpoint

from cudabind import train
from cudabind.torch import TorchModel
from support.torch_modules import assert_same, loop, solve

pytestmark = [pytest.mark.usefixtures("repeatable", "traced_early")]

WEIGHTS = torch.tensor([0.0, 3.0, 0.5], dtype=torch.float64)
OPTIMIZER = train.SGD(0.2, weight_decay=0.1)


def by_hand(output, target):
    counted = target >= 0
    errors = (output[:, 0] - target).square() * counted
    return train.Mean(errors.sum() / counted.sum(), counted.sum())


def masked_by_hand(output, target):
    mask = (target >= 0).view(2, -1)
    return (
        cross_entropy(output, target.clamp(min=0), reduction="none").view(2, -1) * mask
    ).sum() / mask.sum()


LOSSES = {
    "the function": lambda: cross_entropy,
    "another ignored index": lambda: lambda out, it: cross_entropy(out, it.clamp(min=0), ignore_index=0),
    "class weights": lambda: nn.CrossEntropyLoss(WEIGHTS),
    "smoothing": lambda: functools.partial(cross_entropy, label_smoothing=0.2),
    "nll_loss": lambda: lambda out, target: nll_loss(log_softmax(out, 1), target),
    "pixels": lambda: lambda out, target: cross_entropy(out.T[None], target[None]),
    "two heads": lambda: lambda out, it: (cross_entropy(out, it) + cross_entropy(2 * out, it)) / 2,
    "a stack": lambda: lambda out, it: torch.stack([cross_entropy(out, it), cross_entropy(-out, it)]).mean(),
    "a sum, divided": lambda: lambda out, it: cross_entropy(out, it, reduction="sum") / (it >= 0).sum(),
    "masked by hand": lambda: masked_by_hand,
    "checkpointed": lambda: lambda *args: checkpoint(cross_entropy, *args, use_reentrant=False),
    "compiled": lambda: torch.compile(lambda out, it: cross_entropy(out, it), backend="aot_eager"),
    "a Mean": lambda: by_hand,
}


def rows():
    """In batches of 4. Some count nothing, and so do all of the third group of 16."""
    target = torch.randint(0, 3, (128,)).masked_fill(torch.rand(128) < 0.4, -100)
    target[4:8] = target[32:48] = -100
    return torch.randn(128, 5, dtype=torch.float64), target


def value(loss):
    return loss.value if isinstance(loss, train.Mean) else loss


def in_large_batches(module, loss_of, data, size):
    optimizer = torch.optim.SGD(module.parameters(), 0.2, weight_decay=0.1)
    for batch in zip(*(field.split(size) for field in data), strict=True):
        optimizer.zero_grad()
        if not (loss := loss_of(*batch)).isnan():
            loss.backward()
            optimizer.step()
    return loss_of(*data).item()


def assert_as_one_batch(build, module, loss_of, data, devices, iter_size, tolerance=1e-9):
    last_loss = in_large_batches(module, loss_of, data, 16)
    settings = {"batch_size": 16 // iter_size, "iter_size": iter_size, "shuffle": False, "test": data}
    with train.fit(build, data, OPTIMIZER, devices, **settings) as fitted:
        trained = copy.deepcopy(fitted.model.module).cpu()
        [metrics] = fitted.history.metrics.values()
        assert all(step.loss is None or step.loss == step.loss for step in fitted.history.steps)
    torch.testing.assert_close(trained.state_dict(), module.state_dict(), rtol=0, atol=tolerance)
    assert metrics["loss"] == pytest.approx(last_loss, abs=tolerance)


@pytest.mark.parametrize(
    ("name", "workers", "iter_size"),
    [*((name, 2, 2) for name in LOSSES), *((name, 1, 1) for name in ("the function", "a Mean", "smoothing"))],
)
def test_a_loss_counts_its_targets(team, name, workers, iter_size):
    start, data, loss = nn.Linear(5, 3).double(), rows(), LOSSES[name]()
    module = copy.deepcopy(start)

    def build(worker):
        return TorchModel(copy.deepcopy(start), LOSSES[name](), worker.stream)

    assert_as_one_batch(build, module, lambda x, y: value(loss(module(x), y)), data, team(workers), iter_size)


def test_a_mean_over_rows_overrides_the_targets_of_a_mixed_loss(team):
    start, (x, y) = nn.Linear(5, 3).double(), rows()
    module, y[::4] = copy.deepcopy(start), 0  # so that no batch's cross-entropy is NaN

    def mixed(out, target):
        return train.Mean(out.square().mean() + 0.01 * cross_entropy(out, target), len(out))

    def by_rows(x, y):
        batches = zip(module(x).split(4), y.split(4), strict=True)
        return torch.stack([mixed(*batch).value for batch in batches]).mean()

    def build(worker):
        return TorchModel(copy.deepcopy(start), mixed, worker.stream)

    assert_as_one_batch(build, module, by_rows, (x, y), team(1), 4)


@pytest.mark.checked
@pytest.mark.parametrize("iter_size", [1, 2])
def test_buckets_are_weighted_as_they_come(threaded, iter_size):
    def work(devices):
        torch.manual_seed(0)
        start = nn.Sequential(
            nn.Linear(5, 400), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 3)
        )
        module, data = copy.deepcopy(start.double()), rows()
        in_large_batches(module, lambda x, y: cross_entropy(module(x), y), data, 16)
        settings = {"batch_size": 16 // iter_size, "iter_size": iter_size, "shuffle": False, "graphs": True}
        with train.fit(
            lambda worker: TorchModel(copy.deepcopy(start), cross_entropy, worker.stream),
            *(data, OPTIMIZER, devices),
            exchange=train.AverageGradients(bucket_bytes=1),
            **settings,
        ) as fitted:
            torch.testing.assert_close(
                copy.deepcopy(fitted.model.module).cpu().state_dict(), module.state_dict()
            )

    threaded(2, work)


SMALL = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
UNDROPPED = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TEXT_MODELS = {
    "BERT": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(intermediate_size=8, **SMALL, **UNDROPPED)
    ),
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=8, **SMALL)),
}


class Text(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, labels):
        return self.model(input_ids=ids, attention_mask=mask, labels=labels)


def padded(count=64):
    mask = (torch.arange(10) < torch.randint(2, 11, (count, 1))).long()
    ids = torch.randint(3, 20, mask.shape) * mask
    return ids, mask, ids.masked_fill(mask == 0, -100)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_hugging_face_models_own_loss_counts_its_tokens(team, name):
    start = Text(TEXT_MODELS[name]())
    module = copy.deepcopy(start)

    def build(worker):
        return TorchModel(copy.deepcopy(start), None, worker.stream)

    assert_as_one_batch(build, module, lambda *batch: module(*batch).loss, padded(), team(2), 2, 1e-4)


def test_a_compiled_module_that_returns_its_loss_counts_its_targets(team):
    class Own(nn.Linear):
        def forward(self, x, y):
            return cross_entropy(super().forward(x), y)

    start = Own(5, 3).double()
    module = copy.deepcopy(start)

    def build(worker):
        (own := copy.deepcopy(start)).compile(backend="aot_eager", fullgraph=True)
        return TorchModel(own, None, worker.stream)

    assert_as_one_batch(build, module, module, rows(), team(1), 4)


@pytest.mark.parametrize(("name", "replayed"), [("BERT", True), ("Llama", True), ("layer drop", False)])
def test_a_hugging_face_model_is_replayed_unless_it_drops_layers(stream, name, replayed):
    config = transformers.OPTConfig(
        ffn_dim=8, word_embed_proj_dim=8, layerdrop=0.5, **SMALL | {"num_hidden_layers": 2}
    )
    module = Text(TEXT_MODELS.get(name, lambda: transformers.OPTForCausalLM(config))())
    with TorchModel(module, None, stream) as model:
        solver = train.Solver(model, [tuple(map(stream.upload, padded(4)))] * 12, OPTIMIZER, stream=stream)
        solver.solve()
        assert solver.replaying == replayed, solver.replay_status


def test_a_metric_counts_rows_unless_it_says_otherwise(stream):
    def correct(output, target):
        return output.argmax(1) == target

    metrics = {
        "of rows": lambda *it: correct(*it).double().mean(),
        "of targets": lambda out, it: train.Mean(
            correct(out, it).sum().double() / (it >= 0).sum(), (it >= 0).sum()
        ),
        "entropy": cross_entropy,
    }
    module, (x, y) = nn.Linear(5, 3).double(), rows()
    expected = {name: value(metric(module(x), y)).item() for name, metric in metrics.items()}
    with TorchModel(module, cross_entropy, stream, metrics=metrics) as model:
        batches = [tuple(map(stream.upload, batch)) for batch in zip(x.split(4), y.split(4), strict=True)]
        found = train.Solver(model, [], OPTIMIZER, stream=stream).evaluate(batches)
    assert found == pytest.approx(expected | {"loss": expected["entropy"]})


def test_a_pass_that_leaves_the_call_out_and_returns_0_counts_nothing(team):
    def loss(output, target):
        return cross_entropy(output, target) if (target >= 0).any() else output.sum() * 0

    module = copy.deepcopy(start := nn.Linear(5, 3).double())

    def build(worker):
        return TorchModel(copy.deepcopy(start), loss, worker.stream)

    assert_as_one_batch(build, module, lambda x, y: cross_entropy(module(x), y), rows(), team(1), 4)


def test_a_losss_other_terms_are_trained_without_any_target(stream, place):
    def loss(output, target):
        return output.square().mean() + cross_entropy(output, target).nan_to_num()

    module, batch = nn.Linear(5, 3), (torch.randn(4, 5), torch.full((4,), -100))
    expected = loop(
        place,
        copy.deepcopy(module),
        [[it.numpy() for it in batch]],
        lambda it: torch.optim.SGD(it, 0.1),
        loss,
    )
    assert_same(solve(stream, module, [batch], train.SGD(0.1), loss), expected, 1e-6)


def test_a_count_of_several_elements_is_refused(stream):
    model = TorchModel(nn.Linear(5, 3).double(), lambda out, it: train.Mean(out.mean(), it), stream)
    with pytest.raises(Exception, match=r"the count of the loss must be .* of shape \(128,\)"):
        train.Solver(model, [tuple(map(stream.upload, rows()))], OPTIMIZER, stream=stream).solve()
