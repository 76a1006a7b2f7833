"""The prefetcher between torch's datasets and torch's loop. Host devices go with CPU tensors."""

import threading

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import cudabind as cb
import feed_torch
from cudabind import train
from support.feeding import Counting
from support.running import PATIENCE


@pytest.fixture(params=["default stream", "side stream"])
def torchs(request, device):
    """The stream that torch computes on."""
    if device.kind == "host":
        with device.stream() as stream:
            yield stream
    else:
        side = torch.cuda.Stream() if request.param == "side stream" else None
        with torch.cuda.stream(side), device.wrap_stream(torch.cuda.current_stream()) as stream:
            yield stream


def tensors():
    return torch.arange(22 * 6).reshape(22, 2, 3).bfloat16().transpose(1, 2), torch.arange(22)


SOURCES = {
    "tensors": lambda: train.ArraySource(tensors(), 4, epochs=1),
    "dataset": lambda: train.DatasetSource(TensorDataset(*tensors()), 4, epochs=1),
    "loader": lambda: DataLoader(TensorDataset(*tensors()), 4),
    "loader with workers": lambda: DataLoader(TensorDataset(*tensors()), 4, num_workers=2),
}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("kind", SOURCES)
def test_torchs_data_arrives_as_tensors(torchs, place, kind):
    with train.Prefetcher(SOURCES[kind](), torchs, wrap=torch.from_dlpack) as batches:
        fields = zip(*([field.clone() for field in batch] for batch in batches), strict=True)
        for got, expected in zip(fields, tensors(), strict=True):
            torch.testing.assert_close(torch.cat(got), expected.to(place), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [torch.from_dlpack, None])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_slow_model_sees_every_batch_unspoiled(torchs, place, wrap, in_place):
    source = train.ArraySource(
        np.arange(40, dtype="uint8").repeat(1 << 16).reshape(40, 256, 256), 2, epochs=1
    )
    sums = []
    with train.Prefetcher(
        source, torchs, transform=train.Transform(), wrap=wrap, in_place=in_place
    ) as batches:
        for (x,) in batches:
            x = x if wrap else torch.from_dlpack(x)
            if place == "cuda":
                torch.cuda._sleep(2_000_000)
            sums.append(x.double().mean((1, 2, 3)))
    assert torch.cat(sums).tolist() == list(range(40))


def test_what_a_loop_does_to_a_batch_in_place_does_not_reach_later_ones(torchs, place):
    bias = torch.zeros(1, device=place, requires_grad=True)
    source = train.ArraySource(np.ones(3, "float32"), 2, epochs=3)
    with train.Prefetcher(source, torchs, 1, wrap=torch.from_dlpack) as batches:
        for (x,) in batches:
            assert (x.ndim, x.requires_grad) == (1, False)
            x.unsqueeze_(1).add_(bias).square().sum().backward()
    assert bias.grad.item() == 2 * 9


def test_the_transform_is_torchs_normalisation_in_bfloat16(torchs):
    images = torch.randint(256, (5, 9, 9, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    mean, std = torch.tensor([124.0, 116, 104]), torch.tensor([58.0, 57, 56])
    transform = train.Transform(crop=5, mean=mean.numpy(), std=std.numpy(), dtype="bfloat16", training=False)
    with train.Prefetcher(train.ArraySource(images, 5), torchs, transform=transform) as batches:
        got = torch.from_dlpack(*next(batches)).cpu()
        torch.testing.assert_close(got, ((images[:, 2:7, 2:7] - mean) / std).permute(0, 3, 1, 2).bfloat16())


@pytest.mark.parametrize("way", ["sampler", "batch_sampler", "whole batches"])
def test_a_distributed_sampler_is_told_each_epoch(stream, way):
    sampler = DistributedSampler(dataset := torch.arange(16), 2, 1)
    settings = {
        "sampler": {"sampler": sampler, "batch_size": 4},
        "batch_sampler": {"batch_sampler": BatchSampler(sampler, 4, False)},
        "whole batches": {"sampler": BatchSampler(sampler, 4, False), "batch_size": None},
    }
    source = train.IterableSource(DataLoader(dataset, **settings[way]), epochs=3)
    with train.Prefetcher(source, stream) as batches:
        epochs = [[row for (x,) in batches.epoch() for row in stream.download(x)] for _ in range(3)]
    assert epochs == [sampler.set_epoch(epoch) or list(sampler) for epoch in range(3)]


def test_the_sample_learns_as_well_behind_either_loader(place, capsys):
    feed_torch.main(place)
    accuracies = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(accuracies) == 2
    assert min(accuracies) > 0.95


@pytest.mark.only("cuda")
def test_a_pinned_tensor_is_read_in_place_and_one_on_the_gpu_is_refused(stream):
    images = torch.rand(64, 4096).pin_memory()
    with train.Prefetcher(train.ArraySource(images, 16, epochs=1), stream) as batches:
        assert (np.concatenate([stream.download(x) for (x,) in batches]) == images.numpy()).all()
        assert batches.stats().in_place
    with pytest.raises(TypeError, match="Tensor is on a GPU"):
        train.ArraySource(images.cuda(), 16)


@pytest.mark.only("cuda")
@pytest.mark.parametrize("loader_pins", [False, True])
def test_the_thread_works_on_during_a_global_capture_and_does_not_break_it(stream, loader_pins):
    capturing, filled = threading.Event(), threading.Event()

    def loader():
        for index, batch in enumerate(
            DataLoader(torch.arange(64.0).reshape(32, 2), 1, pin_memory=loader_pins)
        ):
            if index == 1:
                capturing.wait(PATIENCE)
            elif index == 7:
                filled.set()
            yield batch

    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with train.Prefetcher(loader(), stream, 8, transform=train.Transform()) as batches:
        with torch.cuda.graph(graph, capture_error_mode="global"):
            capturing.set()
            assert filled.wait(5)
            x += 1
        graph.replay()
        assert [stream.download(batch)[0, 0] for (batch,) in batches] == list(range(0, 64, 2))
    assert x.item() == 1


@pytest.mark.only("cuda")
def test_a_dataset_may_call_cuda_on_any_thread_during_a_global_capture(stream):
    together, finished = threading.Barrier(4, timeout=5), threading.Barrier(4, timeout=5)

    class Pinning:
        def __len__(self):
            return 4

        def __getitem__(self, row):
            if row:
                together.wait()
                torch.empty(12_345_678 << row, dtype=torch.uint8, pin_memory=True)
                recorded.query()
                finished.wait()
            return row

    x, graph, recorded = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Event()
    recorded.record()
    with (
        train.DatasetSource(Pinning(), 4, threads=4, epochs=1) as source,
        train.Prefetcher(source, stream) as batches,
    ):
        with torch.cuda.graph(graph, capture_error_mode="global"):
            together.wait()
            finished.wait()
            x += 1
        assert stream.download(*next(batches)).tolist() == [0, 1, 2, 3]


@pytest.mark.only("cuda")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_whole_loop_runs_beside_another_threads_global_capture(device, stream, in_place):
    seen = []

    def loop():
        source = train.ArraySource(np.arange(600.0).repeat(9000).reshape(600, -1), 2, epochs=1)
        with train.Prefetcher(source, stream, in_place=in_place) as batches:
            ready.set()
            capturing.wait(PATIENCE)
            seen.extend(stream.download(x)[0, -1] for (x,) in batches)
            batches.stats()

    ready, capturing, thread = threading.Event(), threading.Event(), threading.Thread(target=loop)
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    thread.start()
    assert ready.wait(PATIENCE)
    with torch.cuda.graph(graph, capture_error_mode="global"):
        capturing.set()
        thread.join(PATIENCE)
        x += 1
    graph.replay()
    assert (x.item(), seen) == (1, list(range(0, 600, 2)))


@pytest.mark.only("cuda")
def test_a_batch_is_refused_inside_torchs_capture_of_the_consumers_stream(device):
    side, x, graph = torch.cuda.Stream(), torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with device.wrap_stream(side) as stream, train.Prefetcher(Counting(), stream) as batches:
        next(batches)
        with torch.cuda.graph(graph, stream=side):
            x += 1
            with pytest.raises(cb.CaptureError, match="take it first"):
                next(batches)
        assert (stream.download(*next(batches)) == 1).all()
