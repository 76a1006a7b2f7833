"""Trains LeNet on MNIST by Caffe's recipe, as a torch module in cudabind's solver."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

import cudabind as cb
from command_line import choose_devices, positive
from cudabind import train
from cudabind.torch import TorchModel
from digit_data import Pixels, idx_pixels


def lenet() -> nn.Module:
    module = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        else:  # what Caffe calls Xavier: uniform, with a variance of 1 / fan-in
            nn.init.kaiming_uniform_(parameter, nonlinearity="linear")
    return module


def accuracy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return (logits.argmax(dim=1) == labels).float().mean()


def load(folder: Path) -> tuple[Pixels, Pixels]:
    splits = idx_pixels(folder)
    for images, labels in splits:
        if images.shape[1:] != (28, 28) or labels.max() > 9:
            found = f"images of {images.shape[1:]} and labels up to {labels.max()}"
            raise ValueError(f"LeNet takes 28 by 28 images in 10 classes, but {folder} has {found}")
    return splits


def fit(args: argparse.Namespace, stream: cb.Stream) -> train.History:
    training, test = ((images, labels.astype("int64")) for images, labels in load(args.data))
    torch.manual_seed(args.seed)
    scaled, history = train.Transform(scale=1 / 256), train.History(every=10)
    optimizer = train.SGD(train.schedules.Inv(0.01, gamma=1e-4, power=0.75), 0.9, weight_decay=5e-4)
    with ExitStack() as stack:
        sources = train.ArraySource(training, 64, shuffle=True, seed=args.seed), train.ArraySource(test, 500)
        batches, tests = (
            stack.enter_context(train.Prefetcher(it, stream, transform=scaled)) for it in sources
        )
        model = TorchModel(
            lenet(), nn.CrossEntropyLoss(), stream, metrics={"accuracy": accuracy}, lr_mult={"*.bias": 2}
        )
        callbacks = [train.Evaluate(tests, 500), train.Log(500, write=tqdm.write), train.Progress(), history]
        if args.snapshots:
            callbacks.append(train.Snapshots(args.snapshots, 5000))
        with train.Solver(
            model,
            batches,
            optimizer,
            stream=stream,
            max_iter=args.max_iter,
            average_loss=20,
            callbacks=callbacks,
        ) as solver:
            if args.resume:
                solver.restore(args.resume)
                print(f"resuming {args.resume} at iteration {solver.iteration}", flush=True)
            solver.solve()
    return history


def plot(history: train.History, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.5), layout="constrained")
    losses, accuracies = figure.subplots(1, 2)
    steps, tests = history.steps, history.metrics
    losses.plot([it.iteration for it in steps], [it.smoothed_loss for it in steps], lw=0.7, label="training")
    losses.plot(list(tests), [it["loss"] for it in tests.values()], "o-", ms=3, label="test")
    losses.set(xlabel="iteration", ylabel="loss", yscale="log")
    losses.legend()
    # The untrained model's 10% would flatten the rest.
    trained = {at: 100 * it["accuracy"] for at, it in tests.items() if at}
    accuracies.plot(list(trained), list(trained.values()), "o-", ms=3, color="C1")
    accuracies.set(xlabel="iteration", ylabel="test accuracy, %")
    figure.savefig(path, dpi=100)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).expanduser()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=path, required=True, metavar="DIR", help="MNIST's four IDX files")
    parser.add_argument("--device", help="cuda, host, or one device (default: cuda if present)")
    parser.add_argument("--max-iter", type=positive, default=10_000, metavar="N", help="default: 10000")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the shuffling")
    parser.add_argument("--snapshots", type=path, metavar="DIR", help="every 5000 steps, and on stopping")
    parser.add_argument("--resume", type=path, metavar="PATH", help="a snapshot, or a folder for its latest")
    parser.add_argument("--plot", type=path, metavar="FILE", help="draw loss and accuracy; needs matplotlib")
    args = parser.parse_args(argv)
    if args.resume and args.resume.is_dir():
        if not (found := train.Snapshots(args.resume).paths):
            parser.error(f"{args.resume} holds no snapshot")
        args.snapshots, args.resume = args.snapshots or args.resume, found[-1]
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"{args.plot.parent} is not a folder")
    if args.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: install cudabind's plots extra")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    try:
        [device] = choose_devices(args.device, 1)
        print(f"training on {device}", flush=True)
        with device.stream() as stream:
            history = fit(args, stream)
        print(f"test accuracy {history.metrics[max(history.metrics)]['accuracy']:.4f}")
        if args.plot:
            plot(history, args.plot)
    except (cb.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print(f"stopped; go on with --resume {args.snapshots}" if args.snapshots else "stopped")
        sys.exit(130)


if __name__ == "__main__":
    main()
