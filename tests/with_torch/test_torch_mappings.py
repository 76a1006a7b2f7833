"""Batches that are mappings, hold Python objects, or change their shapes."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy

from cudabind import train
from cudabind.torch import TorchModel
from cudabind.torch.replay import guards
from cudabind.train.batches import map_leaves
from cudabind.train.segments import MOST_GRAPHS

pytestmark = pytest.mark.usefixtures("repeatable", "traced_early")


def solve(stream, module, loss, batches, **settings):
    """Whether each step was replayed."""
    replayed, callback = [], train.Callback()
    callback.on_step_end = lambda solver: replayed.append(solver.replaying)
    with (
        train.Prefetcher(batches, stream) as prefetcher,
        TorchModel(module, loss, stream, target=settings.pop("target", None)) as model,
        train.Solver(
            model, prefetcher, train.SGD(0.1), stream=stream, callbacks=[callback], **settings
        ) as solver,
    ):
        solver.solve()
    return replayed


def trained_alike(stream, module, loss, batches, by_hand, **settings):
    expected = copy.deepcopy(module)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        by_hand(expected, batch).backward()
        optimizer.step()
    replayed = solve(stream, module, loss, batches, **settings)
    torch.testing.assert_close(module.cpu().state_dict(), expected.state_dict(), rtol=0, atol=2e-4)
    return replayed


class Named(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, left, right, name=None):
        return super().forward(left - 2 * right["deep"])


class Whole(Named):
    def forward(self, batch):
        return cross_entropy(super().forward(batch["left"], batch["right"]), batch["labels"])


def named(step):
    left, deep = torch.randn(2, 4, 3)
    return {
        "labels": torch.arange(4) % 2,
        "name": [f"{step}.{row}" for row in range(4)],
        "right": {"deep": deep},
        "left": left,
    }


def named_loss(module, batch):
    return cross_entropy(Named.forward(module, batch["left"], batch["right"]), batch["labels"])


@pytest.mark.parametrize("form", ["keywords", "a pair", "another target", "one argument"])
def test_a_mapping_is_passed_by_name_and_replayed_whatever_its_unread_strings(stream, form):
    plain = list(map(named, range(12)))
    inputs = [{key: each for key, each in batch.items() if key != "labels"} for batch in plain]
    batches = {
        "a pair": [(each, batch["labels"]) for each, batch in zip(inputs, plain, strict=True)],
        "another target": [
            {"class": batch["labels"]} | each for each, batch in zip(inputs, plain, strict=True)
        ],
    }.get(form, plain)
    module, loss = (Whole(), None) if form == "one argument" else (Named(), cross_entropy)
    originals = iter(plain)
    settings = {"target": "class"} if form == "another target" else {}
    assert trained_alike(
        stream, module, loss, batches, lambda it, _: named_loss(it, next(originals)), **settings
    )[-1]


@pytest.mark.parametrize("graphs", ["auto", True])
def test_a_string_that_the_module_reads_takes_effect(stream, graphs):
    class Reading(nn.Linear):
        def forward(self, x, task):
            return super().forward(x).square().mean() * (2 if task == "hard" else 1)

    batches = [{"x": torch.randn(4, 3), "task": "hard" if step > 9 else "easy"} for step in range(12)]
    replayed = trained_alike(
        stream, Reading(3, 2), None, batches, lambda it, batch: it(**batch), graphs=graphs
    )
    assert replayed[9:11] == [graphs == "auto", False]


def test_a_module_of_one_input_is_not_given_the_text_beside_it(stream):
    batches = [{"path": ["a", "b"], "image": torch.randn(2, 3), "label": torch.arange(2)}] * 3
    trained_alike(
        stream,
        nn.Linear(3, 2),
        cross_entropy,
        batches,
        lambda it, own: cross_entropy(it(own["image"]), own["label"]),
    )


def test_a_batch_whose_first_field_is_empty_is_trained_on(stream):
    class Detecting(nn.Linear):
        def forward(self, boxes, x):
            return super().forward(x).square().mean() + boxes.sum()

    batches = [{"boxes": torch.ones(step % 2, 4), "x": torch.randn(4, 3)} for step in range(1, 5)]
    trained_alike(stream, Detecting(3, 2), None, batches, lambda it, batch: it(**batch))


def test_a_mapping_without_a_known_target_is_refused(stream):
    with pytest.raises(Exception, match=r"name its target with TorchModel\(..., target=\)"):
        solve(
            stream, nn.Linear(3, 2), cross_entropy, [{"x": torch.ones(2, 3), "class": torch.ones(2).long()}]
        )


def test_lists_with_an_item_for_each_row_count_their_rows(stream):
    class Boxes(nn.Linear):
        def forward(self, images, targets):
            pairs = zip(images, targets, strict=True)
            return sum(
                (nn.Linear.forward(self, it.mean((1, 2))) - own["boxes"]).square().mean() for it, own in pairs
            ) / len(images)

    def batch(rows):
        return [torch.randn(3, 2 + row, 5) for row in range(rows)], [
            {"boxes": torch.randn(1 + row, 4)} for row in range(rows)
        ]

    (first, second), module = (batch(2), batch(5)), Boxes(3, 4)
    expected = copy.deepcopy(module)
    expected(first[0] + second[0], first[1] + second[1]).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    solve(stream, module, None, [first, second], iter_size=2)
    torch.testing.assert_close(module.cpu().state_dict(), expected.state_dict())


def text(width):
    mask = (torch.arange(width) < torch.tensor([[width], [width // 2], [3]])).long()
    ids = torch.randint(3, 20, mask.shape) * mask
    fields = {"token_type_ids": (ids > 9).long(), "input_ids": ids, "attention_mask": mask}
    return transformers.BatchEncoding(fields | {"labels": ids.masked_fill(mask == 0, -100)})


def test_bert_on_changing_widths_is_traced_once_and_replayed(stream, monkeypatch):
    traces, begin = [], guards.Trace.__init__
    monkeypatch.setattr(guards.Trace, "__init__", lambda *args: traces.append(1) or begin(*args))
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    batches = list(map(text, [8, 16, 24, 32, 40] * 12))
    replayed = trained_alike(
        stream, transformers.BertForMaskedLM(config), None, batches, lambda it, batch: it(**batch).loss
    )
    assert all(replayed[30:])
    assert len(traces) == 1


@pytest.mark.parametrize("graphs", ["auto", True])
def test_many_shapes_get_a_bounded_number_of_graphs(stream, monkeypatch, graphs):
    class Pooling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mean(1)).square().mean()

    captures, capture = [], TorchModel.capture
    monkeypatch.setattr(TorchModel, "capture", lambda *args: captures.append(1) or capture(*args))
    batches = [(torch.randn(2, width, 3),) for width in range(2, 82)] * 5
    trained_alike(stream, Pooling(3, 2), None, batches, lambda it, batch: it(*batch), graphs=graphs)
    assert len(captures) == MOST_GRAPHS
    assert solve(stream, Pooling(3, 2), None, batches + [(torch.randn(2, 99, 3),)] * 80, graphs=graphs)[-1]


def test_batches_at_ever_new_addresses_are_replayed(stream):
    batches = [map_leaves(stream.upload, (torch.randn(4, 3), torch.arange(4) % 2)) for _ in range(30)]
    expected = copy.deepcopy(module := nn.Linear(3, 2))
    for each, graphs in ((expected, False), (module, "auto")):
        with TorchModel(each, cross_entropy, stream) as model:
            (solver := train.Solver(model, batches, train.SGD(0.1), stream=stream, graphs=graphs)).solve()
            assert solver.replaying == bool(graphs)
    torch.testing.assert_close(module.state_dict(), expected.state_dict())
