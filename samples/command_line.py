"""Arguments that the training samples share."""

import argparse

import cudabind as cb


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
