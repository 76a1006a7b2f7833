"""Swaps blocks of a paged KV cache out to pinned memory and back, beside a running computation.

It checks every byte, and prints the bandwidth beside torch's own ways. Without a GPU it runs on a host
device, where the figures mean nothing.

python samples/kv_offload.py
python samples/kv_offload.py --block-tokens 64 --swapped 64
"""

import argparse
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

import cudabind as cb

BLOCK_AXIS = 2  # of layers, keys and values, blocks, tokens, heads, and a head's features


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if cb.devices() else "host")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--blocks", type=int, default=1024, help="in the cache, and in the host's pool")
    parser.add_argument("--block-tokens", type=int, default=16)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--swapped", type=int, default=256, help="blocks at a time")
    options = parser.parse_args(arguments)
    if (
        min(options.layers, options.block_tokens, options.heads) < 1
        or not 0 < options.swapped <= options.blocks
    ):
        parser.error("all numbers must be positive, and --swapped at most --blocks")
    return options


@contextmanager
def computing(device: cb.Device, place: torch.device) -> Iterator[None]:
    """Multiplies matrices until the block ends, on a thread and a stream of its own."""

    def run() -> None:
        gpu = device.kind == "cuda"
        with torch.cuda.stream(torch.cuda.Stream(place) if gpu else None):
            matrix = torch.ones((8192, 8192) if gpu else (64, 64), dtype=torch.bfloat16, device=place)
            while not stop.is_set():
                (matrix @ matrix)[0, 0].item()
                started.set()

    stop, started, thread = threading.Event(), threading.Event(), threading.Thread(target=run)
    thread.start()
    try:
        started.wait(60)
        yield
    finally:
        stop.set()
        thread.join()


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    device = cb.Device(options.device)
    place = torch.device(str(device) if device.kind == "cuda" else "cpu")
    shape = (options.layers, 2, options.blocks, options.block_tokens, options.heads, 128)
    cache = torch.empty(shape, dtype=torch.bfloat16, device=place).normal_()
    original = cache.clone()
    pool = device.pinned(shape, torch.bfloat16)
    host = torch.from_dlpack(pool)
    blocks, slots = (torch.randperm(options.blocks)[: options.swapped].tolist() for _ in range(2))
    stream = device.stream(priority=-1, name="swaps")

    # Each block is a separate piece of memory in every layer, for keys and for values.
    def swap_out() -> None:
        stream.copy_rows(pool, cache, slots, blocks, BLOCK_AXIS)

    def swap_in() -> None:
        stream.copy_rows(cache, pool, blocks, slots, BLOCK_AXIS)

    def index_out() -> None:
        host[:, :, slots] = cache[:, :, blocks].cpu()

    def index_in() -> None:
        cache[:, :, blocks] = host[:, :, slots].to(place)

    def each_piece(dst: torch.Tensor, src: torch.Tensor, to: list[int], of: list[int]) -> None:
        for dst_part, src_part in zip(dst.flatten(0, 1), src.flatten(0, 1), strict=True):
            for row, source in zip(to, of, strict=True):
                dst_part[row].copy_(src_part[source], non_blocking=True)

    def seconds(swap: Callable[[], None]) -> float:
        start = time.perf_counter()
        swap()
        stream.synchronize()
        if device.kind == "cuda":
            torch.cuda.current_stream(place).synchronize()
        return time.perf_counter() - start

    ways = {
        "cudabind": (swap_out, swap_in),
        "torch, indexing": (index_out, index_in),
        "torch, a copy a piece": (
            lambda: each_piece(host, cache, slots, blocks),
            lambda: each_piece(cache, host, blocks, slots),
        ),
    }
    nbytes = cache.nbytes // options.blocks * options.swapped
    print(f"{nbytes / 2**20:.0f} MiB in pieces of {cache[0, 0, 0].nbytes / 1024:g} KiB, on {device.name}")
    with stream, computing(device, place):
        for name, (out, back) in ways.items():
            times = []
            for _ in range(3):  # the first loads kernels
                host.zero_()
                leaving = seconds(out)
                seconds(lambda: cache.index_fill_(BLOCK_AXIS, torch.tensor(blocks, device=place), 0))
                times.append((leaving, seconds(back)))
                if not torch.equal(cache.view(torch.int16), original.view(torch.int16)):
                    raise SystemExit(f"{name}: the cache has changed")
            rates = [nbytes / min(each) / 1e9 for each in zip(*times, strict=True)]
            print(f"{name:22} out {rates[0]:5.1f} GB/s, in {rates[1]:5.1f} GB/s, every byte is right")


if __name__ == "__main__":
    main()
