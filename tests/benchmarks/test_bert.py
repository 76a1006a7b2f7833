"""BERT-base in bfloat16, on 32 rows that are padded to a multiple of 8 tokens, up to 128."""

import copy
import itertools
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader

from cudabind import train
from cudabind.torch import TorchModel, TorchOptimizer
from support.timing import race

ROWS, STEPS, LR = 32, 39, 2e-5  # steps of a round


class Padded(torch.utils.data.Dataset):
    """Each item is a whole batch, so that no loader pays for collating."""

    def __init__(self, shapes):
        self.shapes = shapes

    def __len__(self):
        return len(self.shapes)

    def __getitem__(self, index):
        (rows, width), random = self.shapes[index], np.random.default_rng(index)
        mask = (np.arange(width) < random.integers(width // 2, width + 1, (rows, 1))).astype("int64")
        ids = random.integers(1000, 2000, mask.shape) * mask
        fields = {
            "input_ids": ids,
            "attention_mask": mask,
            "token_type_ids": 0 * ids,
            "labels": ids[:, 0] % 2,
        }
        return {name: torch.from_numpy(each) for name, each in fields.items()}


def fused_adamw(module):
    return torch.optim.AdamW(module.parameters(), LR, fused=True)


@contextmanager
def torch_loop(module, data, workers, autocast=False):
    optimizer = fused_adamw(module.cuda())
    batches = iter(DataLoader(data, None, num_workers=workers, pin_memory=True))

    def run():
        for batch in itertools.islice(batches, STEPS):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16) if autocast else nullcontext():
                loss = module(**{name: each.cuda(non_blocking=True) for name, each in batch.items()}).loss
            loss.backward()
            optimizer.step()
        return loss.item()

    yield run


@contextmanager
def solver_loop(stream, module, data, optimizer, warm_up):
    with (
        train.Prefetcher(DataLoader(data, None), stream) as batches,
        TorchModel(module, None, stream) as model,
        train.Solver(model, batches, optimizer, stream=stream) as solver,
    ):
        solver.step(warm_up)
        assert solver.replaying == bool(warm_up), solver.replay_status
        yield lambda: solver.step(STEPS) and solver.read_loss()


def milliseconds(loops, rounds):
    with ExitStack() as stack:
        runs = {name: stack.enter_context(loop) for name, loop in loops.items()}
        seconds = race(runs, {}, 1, rounds, torch.cuda.synchronize)
    return {name: each / STEPS * 1e3 for name, each in seconds.items()}


def test_bert_base(score, device):
    bert = transformers.BertForSequenceClassification(transformers.BertConfig()).bfloat16().train()
    recurring = Padded([(ROWS, width) for width in range(32, 129, 8)] * 500)
    loops = {
        f"torch, {workers} workers": torch_loop(copy.deepcopy(bert), recurring, workers) for workers in (0, 2)
    }
    loops["autocast, torch"] = torch_loop(copy.deepcopy(bert).float(), recurring, 2, autocast=True)
    for name, optimizer in (
        ("cudabind", train.AdamW(LR)),
        ("with TorchOptimizer", TorchOptimizer(fused_adamw)),
    ):
        loops[name] = solver_loop(device.stream(), copy.deepcopy(bert), recurring, optimizer, 2 * STEPS)
    times = milliseconds(loops, 3)
    score.show("BERT-base step, 13 widths", times, "ms")
    best = min(time for name, time in times.items() if name.startswith("torch"))
    score.hold("BERT: speed against torch's eager loop", best / times["cudabind"], at_least=3)
    score.hold("BERT: the same with TorchOptimizer", best / times["with TorchOptimizer"])

    score.hold("BERT: against torch with float32 weights too", times["autocast, torch"] / times["cudabind"])

    shapes = list(itertools.product(range(ROWS - 3, ROWS + 1), range(32, 129)))
    unique = Padded([shapes[at] for at in np.random.default_rng(0).permutation(len(shapes))])
    loops = {
        "torch": torch_loop(copy.deepcopy(bert), unique, 2),
        "cudabind": solver_loop(device.stream(), copy.deepcopy(bert), unique, train.AdamW(LR), 0),
    }
    # cuDNN's attention plans each new shape for longer than a step takes, on whichever side meets it first.
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]):
        times = milliseconds(loops, 3)
    score.show("BERT-base step, no shape twice", times, "ms")
    score.hold(
        "BERT: time against torch's when no shape recurs", times["cudabind"] / times["torch"], at_most=1
    )
    score.require_all_met()
