"""A GPT of 6 layers of width 384, on 16 rows of 256 tokens, with bfloat16 autocast, AdamW and clipping."""

import time
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from cudabind import train
from cudabind.torch import TorchModel
from support.timing import race
from torch_loops import pinned_eager_loop

LAYERS, WIDTH, HEADS, TOKENS, VOCABULARY, ROWS = 6, 384, 6, 256, 8192, 16
STEPS, LR = 40, 3e-4  # in a round


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        widen, narrow = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), widen, nn.GELU(), narrow)

    def forward(self, x):
        heads = self.mix(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    def __init__(self, counting=False):
        super().__init__()
        self.tokens, self.positions = (
            nn.Embedding(VOCABULARY, WIDTH),
            nn.Parameter(torch.zeros(TOKENS, WIDTH)),
        )
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))
        self.counting, self.passes = counting, 0

    def forward(self, text):
        if self.counting:  # which keeps it from being replayed
            self.passes += 1
        logits = self.head(self.blocks(self.tokens(text[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def torch_step():
    module = GPT().cuda()
    optimizer = torch.optim.AdamW(module.parameters(), LR, fused=True)

    def step(text):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = module(text)
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


@contextmanager
def solver_loop(stream, module, text, slowest):
    with (
        train.Prefetcher(train.ArraySource(text, ROWS, shuffle=True), stream) as batches,
        TorchModel(module, None, stream, autocast=torch.bfloat16) as model,
        train.Solver(model, batches, train.AdamW(LR, clip_norm=1.0), stream=stream) as solver,
    ):
        solver.step(2)
        began = time.perf_counter()
        solver.step(10)
        slowest.append(time.perf_counter() - began)
        assert solver.replaying != module.counting, solver.replay_status
        yield lambda: solver.step(STEPS) and solver.read_loss()


def test_small_gpt(score, device):
    text, warming = np.random.default_rng(0).integers(0, 64, (STEPS * ROWS, TOKENS + 1)), []
    loops = {
        "torch eager": pinned_eager_loop(torch_step(), [text], ROWS),
        "torch eager, one thread": pinned_eager_loop(torch_step(), [text], ROWS, False),
        "cudabind": solver_loop(device.stream(), GPT(), text, warming),
        "cudabind, not replayable": solver_loop(device.stream(), GPT(counting=True), text, warming),
    }
    with ExitStack() as stack:
        rounds = {name: stack.enter_context(loop) for name, loop in loops.items()}
        seconds = race(rounds, {}, 1, 9, torch.cuda.synchronize)
        assert all(each() < 5 for each in rounds.values())
    score.show("GPT step", {name: each / STEPS * 1e3 for name, each in seconds.items()}, "ms")
    score.show("GPT's steps 3 to 12, with tracing and capturing", {"cudabind": warming[0] * 1e3}, "ms")
    theirs = seconds["torch eager"]
    score.hold("GPT: speed against torch's eager loop", theirs / seconds["cudabind"], at_least=2.5)
    eager = seconds["cudabind, not replayable"] / theirs
    score.hold("GPT: time of an eager step against torch's", eager, at_most=1.03)
    tuned = seconds["cudabind, not replayable"] / seconds["torch eager, one thread"]
    score.hold("GPT: the same, with torch's backward on one thread", tuned)
    score.require_all_met()
