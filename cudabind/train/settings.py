"""The plain Python values that objects hold, by name."""

import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from numbers import Number
from types import ModuleType

import numpy as np

_PLAIN = (bool, int, float, str, type(None), Number)  # the abstract one last, since it is slow
_DEEPEST, _MOST_PARTS, _MOST_BYTES = 4, 256, 1 << 16


class _Same:
    """Equals what stands for the same object. Holding that keeps another from getting its id."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def settings_of(owners: Mapping[str, object], skipped: frozenset[str] = frozenset()) -> dict[str, object]:
    """Their attributes, and the parts of the objects and containers that they hold, such as a config."""
    settings: dict[str, object] = {}
    seen = set(map(id, owners.values()))
    waiting = deque(
        (f"{prefix}.{key}" if prefix else key, value, 1)
        for prefix, owner in owners.items()
        for key, value in getattr(owner, "__dict__", {}).items()
        if key not in skipped
    )
    while waiting:
        name, value, depth = waiting.popleft()
        settings[name] = comparable = _comparable(value)
        if isinstance(comparable, _Same) and depth < _DEEPEST and id(value) not in seen:
            seen.add(id(value))
            parts = list(itertools.islice(_parts(value), _MOST_PARTS))
            waiting += [(f"{name}.{key}", each, depth + 1) for key, each in parts]
    return settings


def differing(first: Mapping[str, object], second: Mapping[str, object]) -> set[str]:
    """In lists, so that a NaN equals itself."""
    if first == second:
        return set()
    return {name for name in {*first, *second} if [first.get(name, ...)] != [second.get(name, ...)]}


def _comparable(value: object) -> object:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, set):
        return frozenset(value)
    return value.tobytes() if isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES else _Same(value)


def _parts(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    # What these lead to is shared with other threads, and changes by itself.
    library = type(value).__module__.partition(".")[0] in ("cudabind", "logging", "threading")
    return () if library or isinstance(value, type | ModuleType) else getattr(value, "__dict__", {}).items()
