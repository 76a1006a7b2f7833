"""torchvision's ResNet-50 under bfloat16 autocast, on shuffled batches of 128 from uint8 host memory."""

import gc
import time

import numpy as np
import torch
from torchvision.models import resnet50

from cudabind import train
from torch_loops import eager_step, loader_loop, solver_loop

STEPS, BATCH_SIZE, IMAGE = 64, 128, (224, 224, 3)
MEAN, STD = (124, 116, 104), (58, 57, 57)


def network(prepare):
    """channels_last, which is cuDNN's fastest. A batch of HWC images has that layout already."""
    module = resnet50(num_classes=10).to(memory_format=torch.channels_last)
    module.register_forward_pre_hook(lambda _, inputs: prepare(inputs[0]).permute(0, 3, 1, 2))
    return module


def torch_step():
    scale = 1 / torch.tensor(STD, device="cuda")
    shift, scale = (-torch.tensor(MEAN, device="cuda") * scale).bfloat16(), scale.bfloat16()
    return eager_step(network(lambda x: torch.addcmul(shift, x, scale)), torch.bfloat16)


def outside_torch():
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def measure(device, make_loop):
    """Milliseconds a step, and peak MiB: torch's reserved memory, and what else the driver has given out."""
    gc.collect()
    device.trim()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = outside_torch() + torch.cuda.memory_reserved()
    with make_loop() as epoch:
        epoch()
        began = time.perf_counter()
        assert np.isfinite(epoch())
        milliseconds = (time.perf_counter() - began) / STEPS * 1e3
        return milliseconds, (torch.cuda.max_memory_reserved() + outside_torch() - before) / 2**20


def test_resnet_50(score, device, stream, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    images = np.empty((STEPS * BATCH_SIZE, *IMAGE), "uint8")
    images.reshape(-1).view("uint64")[:] = np.random.PCG64(0).random_raw(images.nbytes // 8)
    data = images, np.arange(len(images)) % 10
    torch_step()(
        *(torch.from_numpy(it[:BATCH_SIZE]).cuda() for it in data)
    )  # cuDNN's trials count for nobody
    results = {
        f"DataLoader, {unit}, {workers} workers": measure(
            device, lambda it=(unit == "batches", workers): loader_loop(torch_step(), data, BATCH_SIZE, *it)
        )
        for unit, workers in [("batches", 0), ("batches", 4), ("rows", 8)]
    }
    best = min(results.values())
    transform = train.Transform(mean=MEAN, std=STD, dtype="bfloat16", out_layout="HWC")
    settings = {"transform": transform, "autocast": torch.bfloat16}
    ours = results["cudabind"] = measure(
        device, lambda: solver_loop(stream, network(lambda x: x), data, BATCH_SIZE, **settings)
    )
    score.show("ResNet-50 step", {name: each[0] for name, each in results.items()}, "ms")
    score.show("ResNet-50 peak memory", {name: each[1] for name, each in results.items()}, "MiB")
    score.hold("ResNet-50: time against the best DataLoader", ours[0] / best[0], at_most=1)
    score.hold("ResNet-50: peak memory against it", ours[1] / best[1], at_most=1.15)
    score.require_all_met()
