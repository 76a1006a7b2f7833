"""A random generator for each model, so that its draws follow from its seed and fit in a snapshot."""

import base64
import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import torch

# torch's layers draw from one generator a device, which all threads share.
_locks: defaultdict[torch.device, threading.RLock] = defaultdict(threading.RLock)


class OwnGenerator:
    def __init__(self, place: torch.device, seed: int) -> None:
        self._place, self._lock = place, _locks[place]
        self._own = torch.Generator(place).manual_seed(seed)

    def held(self) -> AbstractContextManager[object]:
        """No other thread's pass runs on the device meanwhile."""
        return self._lock

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Stand in for the device's default generator. A graph goes on drawing from the one it captured."""
        with self._lock:
            if self._place.type == "cuda":
                default = torch.cuda.default_generators[self._place.index]
                theirs = default.graphsafe_get_state()
                try:
                    default.graphsafe_set_state(self._own)
                    yield
                finally:
                    default.graphsafe_set_state(theirs)
            else:
                theirs = torch.get_rng_state()
                try:
                    torch.set_rng_state(self._own.get_state())
                    yield
                finally:
                    self._own.set_state(torch.get_rng_state())
                    torch.set_rng_state(theirs)

    def save(self) -> dict[str, str]:
        return {self._place.type: base64.b64encode(self._own.get_state().numpy().tobytes()).decode()}

    def load(self, saved: Mapping[str, str]) -> None:
        [(kind, text)] = saved.items()
        state = base64.b64decode(text)
        if kind == self._place.type:
            self._own.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        else:  # another kind of generator, which cannot give the same numbers
            self._own.manual_seed(int.from_bytes(hashlib.blake2b(state, digest_size=7).digest()))
