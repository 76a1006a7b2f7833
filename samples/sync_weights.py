"""A trainer sends its weights to a separate serving process, checks them, and goes on when that is killed.

python samples/sync_weights.py               # through shared memory
python samples/sync_weights.py --via nccl    # by a broadcast on a plain communicator
"""

import argparse
import hashlib
import multiprocessing
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any

import torch

import cudabind as cb

TIMEOUT = 60  # for joining, and for an answer
TRANSFER_TIMEOUT = 10  # NCCL does not always notice that a peer has died


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--via", choices=["shared", "nccl"], default="shared")
    parser.add_argument("--device", default="cuda" if cb.devices() else "host")
    parser.add_argument("--width", type=int, default=1024, help="of the model's layers")
    parser.add_argument("--rounds", type=int, default=4, help="the server is killed after half of them")
    return parser.parse_args(arguments)


def new_model(device: cb.Device, width: int) -> torch.nn.Module:
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.Tanh())]
    return torch.nn.Sequential(*layers).to(str(device) if device.kind == "cuda" else "cpu")


def weights_of(model: torch.nn.Module, device: cb.Device) -> list[cb.Buffer]:
    return [device.wrap(each) for each in model.state_dict().values()]


def digest(model: torch.nn.Module) -> str:
    """By torch alone, so that it checks the transfer."""
    return hashlib.sha256(
        b"".join(it.cpu().numpy().tobytes() for it in model.state_dict().values())
    ).hexdigest()


def receive(pipe: Connection) -> Any:
    if not pipe.poll(TIMEOUT):
        raise TimeoutError("the other process does not answer")
    return pipe.recv()


class SharedMemory:
    """Both map one staging buffer. Each one's stream waits for the other's event before it touches that."""

    def __init__(self, stream: cb.Stream, weights: list[cb.Buffer], pipe: Connection, rank: int) -> None:
        device, self.stream, self.rank = stream.device, stream, rank
        self.finished = device.event(shareable=True)
        pipe.send(self.finished.share())
        self.theirs = device.open_shared(receive(pipe))
        if rank == 0:
            staging = device.empty(sum(each.size for each in weights), "float32", shareable=True)
            ends = torch.tensor([each.size for each in weights]).cumsum(0).tolist()
            parts = [staging[end - each.size : end] for each, end in zip(weights, ends, strict=True)]
            pipe.send([each.share() for each in parts])
            self.pairs = list(zip(parts, weights, strict=True))
        else:
            self.pairs = list(zip(weights, device.open_shared(receive(pipe)), strict=True))

    def enqueue(self) -> None:
        self.stream.wait(self.theirs)
        self.stream.copy_many(self.pairs)
        self.stream.record(self.finished)

    def close(self) -> None:
        self.pairs.clear()


class Broadcast:
    """The communicator is plain, so the server's side could as well be nccl4py, CuPy or vLLM."""

    def __init__(self, stream: cb.Stream, weights: list[cb.Buffer], pipe: Connection, rank: int) -> None:
        # NCCL refuses two ranks on one GPU, unless they seem to be on different machines.
        os.environ.setdefault("NCCL_HOSTID", f"rank-{rank}")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if rank == 0:
            pipe.send(unique_id := cb.Comm.unique_id(stream.device))
        else:
            unique_id = receive(pipe)
        self.comm = cb.Comm(stream.device, unique_id, rank, 2, plain=True, timeout=TIMEOUT)
        self.comm.timeout = TRANSFER_TIMEOUT
        self.stream, self.weights = stream, weights

    def enqueue(self) -> None:
        with self.comm.group():
            for each in self.weights:
                self.comm.broadcast(each, 0, stream=self.stream)

    def close(self) -> None:
        self.comm.abort()  # since closing in good order takes both ranks
        self.comm.close()


WAYS: dict[str, type[SharedMemory | Broadcast]] = {"shared": SharedMemory, "nccl": Broadcast}


def serve(options: argparse.Namespace, pipe: Connection) -> None:
    device = cb.Device(options.device)
    model, stream = new_model(device, options.width), device.stream()
    way = WAYS[options.via](stream, weights_of(model, device), pipe, 1)
    while pipe.recv() == "take":
        way.enqueue()
        stream.synchronize(TIMEOUT)
        pipe.send("taken")
        pipe.send(digest(model))


def send_weights(way: SharedMemory | Broadcast, pipe: Connection, model: torch.nn.Module) -> str:
    expected, start = digest(model), time.perf_counter()  # which also waits for torch's work
    # A broadcast needs both to call. An event must be recorded before the server waits for it.
    if isinstance(way, Broadcast):
        pipe.send("take")
        way.enqueue()
    else:
        way.enqueue()
        pipe.send("take")
    way.stream.synchronize(TIMEOUT)
    receive(pipe)
    seconds = time.perf_counter() - start
    if receive(pipe) != expected:
        raise SystemExit("the server's weights differ")
    return f"the server has the same weights after {seconds * 1e3:.1f} ms"


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_options(arguments)
    device, spawn = cb.Device(options.device), multiprocessing.get_context("spawn")
    pipe, far = spawn.Pipe()
    server = spawn.Process(target=serve, args=(options, far), daemon=True)
    server.start()
    far.close()
    model = new_model(device, options.width)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    x = torch.randn(64, options.width, device=next(model.parameters()).device)
    with ExitStack() as serving:
        way = WAYS[options.via](device.stream(), weights_of(model, device), pipe, 0)
        serving.callback(way.close)
        lost = False
        for number in range(options.rounds):
            for _ in range(5):
                optimizer.zero_grad()
                (loss := (model(x) - x.sign() / 2).square().mean()).backward()
                optimizer.step()
            if number == options.rounds // 2:
                server.kill()
            try:
                news = "training goes on alone" if lost else send_weights(way, pipe, model)
            except (cb.Aborted, cb.NcclError, cb.Timeout, EOFError, ConnectionError) as error:
                serving.close()
                lost, news = True, f"the server is lost ({type(error).__name__})"
            print(f"round {number}: loss {loss.item():.4f}, {news}")
    server.join(TIMEOUT)


if __name__ == "__main__":
    main()
