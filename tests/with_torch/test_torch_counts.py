"""Accumulation, several ranks and evaluation give what one large batch gives, whatever the loss counts."""

import copy
import functools
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy, kl_div, log_softmax, mse_loss, nll_loss
from torch.utils.checkpoint import checkpoint

from cudabind import train
from cudabind.errors import CaptureError
from cudabind.torch import TorchModel
from cudabind.torch.loss.donation import without_donation
from cudabind.torch.loss.terms import Table, Term
from support.torch_modules import assert_same, loop, solve

pytestmark = pytest.mark.usefixtures("repeatable")


@pytest.fixture(autouse=True)
def _replayed(request, device):
    """A host device's replay runs the same Python, so tracing every form of a loss only takes time."""
    if device.kind == "cuda" or "replay" in request.node.name or "rows and targets" in request.node.name:
        request.getfixturevalue("traced_early")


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


def in_large_batches(module, loss_of, data, size, also=()):
    optimizer = torch.optim.SGD([*module.parameters(), *also], 0.2, weight_decay=0.1)
    for batch in zip(*(field.split(size) for field in data), strict=True):
        optimizer.zero_grad()
        if not (loss := loss_of(*batch)).isnan():
            loss.backward()
            optimizer.step()
    return loss_of(*data).item()


def assert_as_one_batch(build, module, loss_of, data, devices, iter_size, tolerance=1e-9, also=(), test=None):
    last_loss = in_large_batches(module, loss_of, data, 16, also)
    settings = {"batch_size": 16 // iter_size, "iter_size": iter_size, "shuffle": False, "test": test or data}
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


def sparser(target):
    return target.masked_fill(target == 1, -100)


def added_in_place(out, target):
    loss = cross_entropy(out, target)
    loss *= 0.5
    loss += out.square().mean()
    loss -= cross_entropy(-out, sparser(target))
    return loss


def assigned(out, target):
    losses = out.new_zeros(3)
    losses[0] = out.abs().mean()
    losses[1] += cross_entropy(out, target)
    losses[2] += cross_entropy(-out, sparser(target))
    return (losses * losses.new_full((3,), 2).cumsum(0)).sum() / 8


def mixed(out, target):
    return out.square().mean() + 0.3 * cross_entropy(out, target)


def left_out_without_targets(out, target):
    return out.square().mean() + (cross_entropy(out, target) if (target >= 0).any() else 0)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.spread = nn.Parameter(torch.tensor([0.3, -0.2], dtype=torch.float64))

    def forward(self, out, target):
        weights = (-self.spread).exp()
        return weights[0] * cross_entropy(out, target) + weights[1] * out.square().mean() + self.spread.sum()


COMPILED = torch.compile(added_in_place, backend="aot_eager", fullgraph=True)


def compiled_for_accumulation(out, target):
    return (COMPILED if len(out) < 16 else added_in_place)(out, target)


MIXED = {
    "rows and targets": lambda: mixed,
    "other targets": lambda: lambda out, it: cross_entropy(out, it) + cross_entropy(-out, sparser(it)),
    "other weights": lambda: (
        lambda out, it: sum([nll_loss(out, it), cross_entropy(out, it, WEIGHTS.to(out))])
    ),
    "from zero": lambda: (
        lambda out, it: 1.5 - (out.new_zeros(()) - cross_entropy(out, it) - out.square().mean())
    ),
    "a stack": lambda: lambda out, it: torch.stack([cross_entropy(out, it), out.square().mean()]).mean(),
    "in place": lambda: added_in_place,
    "cast": lambda: lambda out, it: (loss := cross_entropy(out, it)) + out.square().mean().to(loss),
    "assigned": lambda: assigned,
    "divided by hand": lambda: lambda out, it: masked_by_hand(out, it) + out.square().mean(),
    "left out": lambda: left_out_without_targets,
    "learned weights": Learned,
    "checkpointed": lambda: lambda *args: checkpoint(mixed, *args, use_reentrant=False),
    "compiled": lambda: compiled_for_accumulation,
}


def rows_with_targets():
    """Batches of 4 may have no targets, but each 16 rows have some of every class."""
    x, target = rows()
    target[13::16], target[14::16], target[15::16] = 0, 1, 2
    return x, target


@pytest.mark.parametrize(
    ("name", "workers", "iter_size"),
    [
        *((name, 2, 2) for name in MIXED),
        *((name, *how) for name in ("rows and targets", "other targets") for how in ((1, 4), (4, 1), (1, 1))),
    ],
)
def test_each_term_of_a_sum_has_its_own_count(team, name, workers, iter_size):
    start, loss = nn.Linear(5, 3).double(), MIXED[name]()
    module = copy.deepcopy(start)
    trained = [*module.parameters(), *(loss.parameters() if isinstance(loss, nn.Module) else ())]

    def build(worker):
        return TorchModel(copy.deepcopy(start), MIXED[name](), worker.stream)

    data, devices = rows_with_targets(), team(workers)
    assert_as_one_batch(
        build, module, lambda x, y: loss(module(x), y), data, devices, iter_size, also=trained[2:]
    )


def test_a_steps_loss_is_the_sum_of_its_terms_means(stream):
    module, (x, y) = nn.Linear(5, 3).double(), rows_with_targets()
    expected = [mixed(module(x[at : at + 16]), y[at : at + 16]).item() for at in range(0, 128, 16)]
    batches = [tuple(map(stream.upload, batch)) for batch in zip(x.split(4), y.split(4), strict=True)]
    with TorchModel(module, mixed, stream) as model:
        history = train.History()
        train.Solver(model, batches, train.SGD(0.0), stream=stream, iter_size=4, callbacks=[history]).solve()
    assert [step.loss for step in history.steps] == pytest.approx(expected)


def assert_as_torch(loss, devices, iter_size, data=None, reference=None, **more):
    module = copy.deepcopy(start := nn.Linear(5, 3).double())

    def build(worker):
        return TorchModel(copy.deepcopy(start), loss, worker.stream)

    data, reference = data or [field[:64] for field in rows_with_targets()], reference or loss
    assert_as_one_batch(
        build, module, lambda x, y: reference(module(x), y), tuple(data), devices, iter_size, **more
    )


def squares(out):
    return out.square().mean()


def entropy_if_any(out, target):
    return cross_entropy(out, target) if (target >= 0).any() else 0


def z_sum(out, mask):
    return (out.logsumexp(1).square() * mask).sum()


def summed(out, target):
    return cross_entropy(out, target, reduction="sum")


def distilled(out, target):
    chosen = out[target >= 0].log_softmax(1)
    return cross_entropy(out, target) + kl_div(chosen, torch.full_like(chosen, 1 / 3), reduction="batchmean")


def logged(out, target):
    (loss := mixed(out, target)).cpu().item()
    with torch.no_grad():
        loss.double()
    return loss.type(out.dtype)


def stated(out, mask):
    return train.Mean(z_sum(out, mask) * (1 / mask.sum().double()), mask.sum())


FORMS = {
    "the first left out": lambda out, it: entropy_if_any(out, it) + squares(out),
    "two left out": lambda out, it: (
        squares(out) + entropy_if_any(out, sparser(it)) + entropy_if_any(-out, it)
    ),
    "a masked sum": lambda out, it: cross_entropy(out, it) + 0.1 * z_sum(out, it >= 0) / (it >= 0).sum(),
    "a masked sum alone": lambda out, it: z_sum(out, it >= 0) / (it >= 0).sum(),
    "selected rows": lambda out, it: squares(out) + mse_loss(out[it > 0, 0], it[it > 0].double()),
    "distilled": distilled,
    "smoothed by hand": lambda out, it: nll_loss(out, it) - 0.1 * out.log_softmax(1)[it >= 0].mean(),
    "clamped": lambda out, it: summed(out, it) / (it >= 0).sum().clamp(min=1),
    "at least 1": lambda out, it: summed(out, it) / max(1, int((it >= 0).sum())),
    "at least 1, masked": lambda out, it: squares(out) + z_sum(out, it > 0) / max(1, (it > 0).sum()),
    "a true count of 1": lambda out, it: (out[:, 0].relu() * (it > 0)).sum() / (it > 0).sum().clamp(min=1),
    "stated": lambda out, it: cross_entropy(out, it) - 0.1 * stated(out, it > 0),
    "two stated": lambda out, it: (stated(out, it > 0) if (it > 0).any() else 0) + stated(-out, it < 1) / 2,
    "stated, added": lambda out, it: stated(out, it > 0) + train.Mean(squares(out), len(out)),
    "logged": logged,
    "iterated": lambda out, it: sum(torch.stack([cross_entropy(out, it), squares(out)])),
    "hstack": lambda out, it: torch.hstack([cross_entropy(out, it), squares(out)]).sum(),
    "a column": lambda out, it: torch.stack([cross_entropy(out, it)[None], squares(out)[None]]).sum(),
    "a loop over heads": lambda out, it: sum(
        cross_entropy(out, it.masked_fill(it == k, -100)) for k in range(4)
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_terms_are_found_and_matched_however_they_are_written(team, name):
    assert_as_torch(FORMS[name], team(2), 2)


def test_ranks_match_terms_that_only_some_of_them_ever_have(team):
    x, y = (field[:64] for field in rows_with_targets())
    y[::4] = -100  # all of rank 0's
    assert_as_torch(FORMS["the first left out"], team(4), 1, (x, y))


@pytest.mark.parametrize(("workers", "iter_size"), [(1, 4), (4, 1)])
@pytest.mark.parametrize("beside", [lambda out: 0, lambda out: out[torch.ones(len(out)) > 0].abs().mean()])
def test_terms_that_never_come_together_are_one_mean(team, workers, iter_size, beside):
    def either(out, target):
        return (cross_entropy(out, target) if target[0] else squares(out)) + beside(out)

    def by_rows(out, target):
        each = [either(out[at : at + 1], target[at : at + 1]) for at in range(len(out))]
        return sum(each) / len(out)

    tasks = torch.tensor([0, 1, 2, 1, 0, 0, 2, 0]).view(2, 4, 1).expand(2, 4, 4)
    test = torch.randn(32, 5).double(), tasks.flatten()
    dealt = torch.arange(32).view(2, 4, 4).mT.flatten() if workers > 1 else slice(None)  # ranks take turns
    assert_as_torch(either, team(workers), iter_size, [it[dealt] for it in test], by_rows, test=test)


@pytest.mark.parametrize("iter_size", [1, 4])
def test_a_loop_over_rows_counts_rows(team, iter_size):
    def loss(out, target):
        each = [cross_entropy(out[at].expand(4, 3), target[at]) for at in range(len(out))]
        return sum(each) / len(out) + squares(out)

    target = torch.randint(3, (33, 4)).masked_fill(torch.arange(4) > torch.randint(4, (33, 1)), -100)
    assert_as_torch(loss, team(1), iter_size, (torch.randn(33, 5).double(), target))


@pytest.mark.parametrize("loss", [mixed, MIXED["divided by hand"]()])
def test_one_pass_without_targets_trains_the_other_terms(team, loss):
    def reference(out, target):
        return loss(out, target) if (target >= 0).any() else squares(out)

    assert_as_torch(loss, team(1), 1, rows(), reference)


def test_a_capture_does_not_make_room_for_a_term():
    table, term = Table(torch.zeros(4, 9, dtype=torch.float64)), Term(torch.ones(()), 1)
    table.place({"a": term}, capturing=False)
    assert list(table.place({"a": term}, capturing=True)) == [0]
    with pytest.raises(CaptureError, match="other terms"):
        table.place({"a": term, "b": term}, capturing=True)
    assert list(table.place({"b": term, "a": term}, capturing=False)) == [1, 0]


def test_a_loss_with_stated_terms_is_replayed(stream):
    batch = tuple(stream.upload(field[:16]) for field in rows_with_targets())
    with TorchModel(nn.Linear(5, 3).double(), FORMS["stated"], stream) as model:
        solver = train.Solver(model, [batch] * 12, OPTIMIZER, stream=stream, iter_size=2)
        solver.solve()
        assert solver.replaying, solver.replay_status


class OwnTerms(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, x, y):
        out, mask = super().forward(x), y > 0
        return (
            z_sum(out, y >= 0) / (y >= 0).sum()
            + squares(out)
            + train.Mean(z_sum(-out, mask) / mask.sum(), mask.sum())
        )


def test_a_compiled_module_of_several_terms_takes_empty_and_short_batches(team):
    module = copy.deepcopy(start := OwnTerms().double())

    def build(worker):
        (own := copy.deepcopy(start)).compile(backend="aot_eager", fullgraph=True)
        return TorchModel(own, None, worker.stream)

    assert_as_one_batch(build, module, module, tuple(it[:31] for it in rows_with_targets()), team(1), 4)


def test_a_graph_that_has_donated_its_buffers_is_refused_with_a_hint(stream, place):
    torch.compiler.reset()
    module = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3)).double().to(place)
    compiled, (x, y) = torch.compile(module, backend="aot_eager"), (it[12:16] for it in rows_with_targets())
    compiled(x.to(place, copy=True)).sum().backward()
    batches = [(stream.upload(x), stream.upload(y))] * 2
    with pytest.raises(Exception, match="donated buffers") as raised:
        train.Solver(
            TorchModel(compiled, mixed, stream), batches, OPTIMIZER, stream=stream, iter_size=2
        ).solve()
    assert "train.Mean(loss, count)" in str((raised.value.__cause__ or raised.value).__notes__)


def test_a_thread_that_ends_its_pass_leaves_donation_off_for_another():
    entered, left, seen = threading.Event(), threading.Event(), []

    def other():
        with without_donation():
            entered.set()
            left.wait(10)
            seen.append(torch._functorch.config.donated_buffer)

    with torch._functorch.config.patch(donated_buffer=True):
        with without_donation():
            (thread := threading.Thread(target=other)).start()
            entered.wait(10)
        left.set()
        thread.join()
    assert seen == [False]


@pytest.mark.parametrize(("heads", "passes"), [("same", 1), ("different", 3), ("too many", 1), ("stated", 1)])
def test_a_backward_pass_is_made_for_each_kind_of_term(stream, heads, passes):
    made = []

    def loss(out, target):
        out.register_hook(made.append)
        targets = {"same": [target.view(-1) for _ in range(3)], "too many": [target + 0 for _ in range(9)]}
        total = sum(cross_entropy(out, it) for it in targets.get(heads, [target + 0 for _ in range(3)]))
        return train.Mean(total, len(out)) if heads == "stated" else total

    batch = torch.randn(4, 5), torch.arange(4) % 3
    with TorchModel(nn.Linear(5, 3), loss, stream) as model:
        train.Solver(
            model, [tuple(map(stream.upload, batch))] * 2, OPTIMIZER, stream=stream, iter_size=2
        ).solve()
    assert len(made) == 2 * passes


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, loss):
        return loss * 1

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


def hooked(out, target):
    (loss := mixed(out, target)).register_hook(lambda gradient: 2 * gradient) if out.requires_grad else None
    return loss


def written_through_a_view(out, target):
    (loss := mixed(out, target)).view(1).mul_(3)
    return loss


@pytest.mark.parametrize(
    "loss",
    [
        lambda *it: Doubled.apply(mixed(*it)),
        lambda *it: mixed(*it).log(),
        lambda *it: 1 / mixed(*it),
        lambda *it: mixed(*it) * mixed(*it),
        lambda out, it: sum(cross_entropy(out * at, it + 0) for at in range(12)) + out.mean(),
        hooked,
        written_through_a_view,
    ],
)
def test_a_loss_that_is_no_plain_sum_keeps_its_whole_gradient(stream, loss):
    module, batch = nn.Linear(5, 3).double(), (torch.randn(4, 5).double(), torch.arange(4) % 3)
    expected = copy.deepcopy(module)
    in_large_batches(expected, lambda x, y: loss(expected(x), y), batch, 4)
    with TorchModel(module, loss, stream) as model:
        train.Solver(
            model, [tuple(map(stream.upload, batch))] * 2, OPTIMIZER, stream=stream, iter_size=2
        ).solve()
    torch.testing.assert_close(module.cpu().state_dict(), expected.state_dict())


def test_a_mean_over_rows_overrides_the_targets_of_a_mixed_loss(team):
    start, (x, y) = nn.Linear(5, 3).double(), rows()
    module, y[::4] = copy.deepcopy(start), 0  # so that no batch's cross-entropy is NaN

    def stated(out, target):
        return train.Mean(out.square().mean() + 0.01 * cross_entropy(out, target), len(out))

    def by_rows(x, y):
        batches = zip(module(x).split(4), y.split(4), strict=True)
        return torch.stack([stated(*batch).value for batch in batches]).mean()

    def build(worker):
        return TorchModel(copy.deepcopy(start), stated, worker.stream)

    assert_as_one_batch(build, module, by_rows, (x, y), team(1), 4)


@pytest.mark.checked
@pytest.mark.parametrize("iter_size", [1, 2])
@pytest.mark.parametrize(("loss", "rows"), [(cross_entropy, rows), (mixed, rows_with_targets)])
def test_buckets_are_weighted_as_they_come(threaded, iter_size, loss, rows):
    def work(devices):
        torch.manual_seed(0)
        start = nn.Sequential(
            nn.Linear(5, 400), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 3)
        )
        module, data = copy.deepcopy(start.double()), rows()
        in_large_batches(module, lambda x, y: loss(module(x), y), data, 16)
        settings = {"batch_size": 16 // iter_size, "iter_size": iter_size, "shuffle": False, "graphs": True}
        with train.fit(
            lambda worker: TorchModel(copy.deepcopy(start), loss, worker.stream),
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


def test_berts_pretraining_counts_its_tokens_and_its_sentences(team):
    config = transformers.BertConfig(intermediate_size=8, **SMALL, **UNDROPPED)
    module = copy.deepcopy(start := transformers.BertForPreTraining(config))

    class Pretraining(Text):
        def forward(self, ids, mask, labels, follows):
            return self.model(ids, mask, labels=labels, next_sentence_label=follows)

    def build(worker):
        return TorchModel(Pretraining(copy.deepcopy(start)), None, worker.stream)

    module, data = Pretraining(module), (*padded(), torch.randint(2, (64,)))
    assert_as_one_batch(build, module, lambda *batch: module(*batch).loss, data, team(2), 2, 1e-4)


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


def for_each_row(out, target):
    losses = [mse_loss(row[row > 0], row[row > 0].detach() + 1) for row in out if (row > 0).any()]
    return sum(losses, out.sum() * 0) / len(out)


def logged_first(out, target):
    (errors := out.square().sum()).item()
    return (errors / 2 + out.abs().sum()) / len(out)


def pooled(out, target):
    rows = [(row * (kept := row >= row.median())).sum() / kept.sum() for row in out]
    return mse_loss(torch.stack(rows), target.double())


OF_ROWS = {
    "divided twice": lambda out, it: cross_entropy(out, it, reduction="sum") / 3 / len(it),
    "scaled by a tensor": lambda out, it: out.square().sum() / out.new_full((), 2) / len(it),
    "logged first": logged_first,
    "for each row": for_each_row,
    "pooled": pooled,
    "a mean of means": lambda out, it: (
        cross_entropy(out[..., None], it[:, None], reduction="none").mean(0).mean()
    ),
    "vmap": lambda out, it: torch.vmap(cross_entropy)(out, it).mean(),
    "wrong answers": lambda out, it: out.sum() * 0 + (it < 0)[it >= 0].sum() / len(it) + 1,
}


@pytest.mark.parametrize("name", OF_ROWS)
def test_a_mean_over_rows_counts_rows_however_it_is_written(stream, name):
    module, loss, (x, y) = nn.Linear(5, 3).double(), OF_ROWS[name], rows()
    expected, data = copy.deepcopy(module), (x[:24], y[:24].clamp(min=0))
    last = in_large_batches(expected, lambda x, y: loss(expected(x), y), data, 24)
    batches = [
        tuple(map(stream.upload, it)) for it in zip(*(it.split([16, 7, 1]) for it in data), strict=True)
    ]
    with TorchModel(module, loss, stream) as model:
        (solver := train.Solver(model, batches, OPTIMIZER, stream=stream, iter_size=3)).solve()
        found = solver.evaluate(batches)["loss"]
    torch.testing.assert_close(module.cpu().state_dict(), expected.state_dict())
    assert found == pytest.approx(last)


def test_a_count_of_several_elements_is_refused(stream):
    model = TorchModel(nn.Linear(5, 3).double(), lambda out, it: train.Mean(out.mean(), it), stream)
    with pytest.raises(Exception, match=r"the count of the loss must be .* of shape \(128,\)"):
        train.Solver(model, [tuple(map(stream.upload, rows()))], OPTIMIZER, stream=stream).solve()
