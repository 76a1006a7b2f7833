"""What sharing costs a step, and the speed of encoding."""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import cudabind as cb
from cudabind import train
from cudabind.train.distributed.exchanges.encoded import Encoder
from support.crews import free_address
from support.timing import race
from test_small_steps import LOADERS, MODELS, STEPS, learnable, microseconds, without_torch
from torch_loops import eager_step, loader_loop, solver_loop

EXCHANGES = {
    "gradients": train.AverageGradients(),
    "gradients in 2 buckets": train.AverageGradients(bucket_bytes=1 << 20),
    "gradients in bfloat16": train.AverageGradients(dtype="bfloat16"),
    "averaging every 8": train.AverageParameters(8),
    "encoded": train.EncodedUpdates(),
    "sharded": train.ShardedUpdate(),
}
BUILD, BATCH_SIZE, SHAPE = MODELS["MLP"]


@contextmanager
def through_nccl(loop, device, *args, exchange, control=False):
    [comm] = cb.Comm.init_all([device], transport="nccl")
    with comm, ExitStack() as stack:
        with as_among_several() if control else nullcontext():
            epoch = stack.enter_context(loop(device.stream(), *args, comm=comm, exchange=exchange))
        yield epoch


@contextmanager
def as_among_several():
    """Makes a lone rank do all that one among several does. Two on one GPU would wait for each other."""
    with mock.patch(
        "cudabind.train.distributed.peers.Peers.shared", property(lambda it: it.comm is not None)
    ):
        yield


def test_one_rank_step(score, device):
    given = learnable(STEPS * BATCH_SIZE, SHAPE), BATCH_SIZE
    loops = {"alone": solver_loop(device.stream(), BUILD(), *given)}
    for name, exchange in EXCHANGES.items():
        loops[name] = through_nccl(solver_loop, device, BUILD(), *given, exchange=exchange)
    loops["gradients and control all-reduce"] = through_nccl(
        solver_loop, device, BUILD(), *given, exchange=EXCHANGES["gradients"], control=True
    )
    loops["without torch, alone"] = without_torch(device.stream(), *given)
    loops["without torch, gradients"] = through_nccl(
        without_torch, device, *given, exchange=EXCHANGES["gradients"]
    )
    loops["alone again"] = solver_loop(device.stream(), BUILD(), *given)
    times, loaders = microseconds(loops, 15), {}
    alone = min(times["alone"], times["alone again"])  # which differ by as much as the target allows
    torch.distributed.init_process_group("nccl", f"tcp://{free_address()}", rank=0, world_size=1)
    try:
        for name, settings in LOADERS.items():
            ddp = torch.nn.parallel.DistributedDataParallel(
                BUILD().cuda(), gradient_as_bucket_view=True, static_graph=True, broadcast_buffers=False
            )
            loaders |= microseconds({f"DDP, {name}": loader_loop(eager_step(ddp), *given, *settings)}, 3)
    finally:
        torch.distributed.destroy_process_group()
    score.show("MLP step on one NCCL rank", times | loaders, "us")
    for name in (*EXCHANGES, "gradients and control all-reduce"):
        bound = 1.05 if name == "gradients" else None
        score.hold(f"MLP: time with {name}", times[name] / alone, at_most=bound)
    bare = times["without torch, gradients"] / times["without torch, alone"]
    score.hold("MLP without torch: time with gradients", bare)
    score.hold("MLP: speed against the fastest DDP", min(loaders.values()) / times["gradients"], at_least=5)
    score.require_all_met()


def test_encoding(score, stream):
    """Each call finds a new random update, of which about a hundredth reaches the threshold."""
    count, device = 105 << 20, stream.device
    weights, update, copied = (device.empty(count, "float32") for _ in range(3))
    encoder, share = Encoder(stream, weights), stream.upload(np.ones(1, "float32"))
    with cb.Random(stream, 0) as random:
        random.normal(encoder.before)
        random.normal(update)
    room, rates = count // 64, {}
    start, end = device.event(timing=True), device.event(timing=True)
    stream.fill(encoder.state[0], 3.64)  # the difference has a variance of 2
    for name, nbytes, work in (
        ("copy", 8, lambda: stream.copy(copied, weights)),
        ("bitmap", 20, lambda: encoder.encode(share, 0)),
        ("sparse", 20, lambda: encoder.encode(share, room)),
    ):
        seconds = []
        for _ in range(15):
            stream.copy(weights, update)
            stream.fill(encoder.residual, 0)
            stream.record(start)
            message = work()
            stream.record(end)
            seconds.append(end.seconds_since(start))
        rates[name] = nbytes * count / np.median(seconds) / 1e9
        score.show(f"encoding, {name}", {"time": np.median(seconds) * 1e6}, "us")
    assert stream.download(message[:1])[0] == pytest.approx(count / 100, rel=0.05)
    decoding = race({"it": lambda: encoder.decode(message, room)}, {}, 200, 3, stream.synchronize)["it"]
    score.show("decoding, sparse", {"time": decoding * 1e6}, "us")
    score.show("encoding, bytes read and written", rates, "GB/s")
    for name in ("bitmap", "sparse"):
        score.hold(f"encoding, {name}: of copy bandwidth", rates[name] / rates["copy"], at_least=0.5)
    score.require_all_met()
