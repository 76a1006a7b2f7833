"""Keeps compiled code from overwriting its saved tensors, which the next term's backward pass needs."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch._functorch import config


class _Switch:
    """torch's setting is a thread's in some versions and the process's in others, so the last restores it."""

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, True

    @contextmanager
    def off(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = config.donated_buffer
            self._users += 1
            config.donated_buffer = False
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    config.donated_buffer = self._before


without_donation = _Switch().off


def require_undonated(nodes: Iterable[torch.autograd.graph.Node]) -> None:
    """Stands in for torch's check, which is off with the setting, and also refuses graphs that are safe."""
    for node in nodes:
        function = getattr(node, "_forward_cls", None)
        donated = getattr(getattr(function, "metadata", None), "bw_donated_idxs", None)
        if donated and getattr(function, "compiled_bw", None) is not None:
            raise RuntimeError(
                "the module was compiled earlier with donated buffers, which allow only one backward pass: "
                "call torch.compiler.reset() before training"
            )
