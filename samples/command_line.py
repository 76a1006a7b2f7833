"""Arguments that the training samples share."""

import argparse
from pathlib import Path

import cudabind as cb
from digit_data import Split, bundled_digits, idx_folder


def choose_devices(name: str | None, workers: int) -> list[cb.Device]:
    if name == "host" or (name is None and not cb.devices()):
        return cb.devices("host", workers)
    # Asking for "cuda" by name raises, with the cause, where there is no GPU.
    choices = (name in (None, "cuda") and cb.devices()) or [cb.Device(name or "cuda")]
    return [choices[rank % len(choices)] for rank in range(workers)]


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def digits_parser(description: str | None, workers: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--device", help="cuda, host, or one device such as cuda:1 (default: cuda if present)")
    add("--workers", type=positive, default=workers, metavar="N", help="threads; they may share a GPU")
    add("--data", type=Path, metavar="DIR", help="MNIST-format IDX files (default: bundled digits)")
    add("--epochs", type=positive, metavar="N", help="default: 30, or 6 with --data")
    return parser


def data_and_epochs(args: argparse.Namespace) -> tuple[tuple[Split, Split], int]:
    """For the arguments of `digits_parser`."""
    if args.data:
        return idx_folder(args.data.expanduser()), args.epochs or 6
    return bundled_digits(), args.epochs or 30
