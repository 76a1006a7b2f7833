"""The plain Python values that objects hold, by name."""

from collections.abc import Mapping
from numbers import Number

_PLAIN = (bool, int, float, str, type(None), Number)  # the abstract one last, since it is slow


def settings_of(owners: Mapping[str, object], skipped: frozenset[str] = frozenset()) -> dict[str, object]:
    """Their attributes, and those of the objects, dicts and lists that they hold, such as a config.

    What is not a number or a string goes by its identity.
    """
    settings: dict[str, object] = {}
    seen = set(map(id, owners.values()))
    for prefix, owner in owners.items():
        for key, value in getattr(owner, "__dict__", {}).items():
            if key in skipped:
                continue
            name = f"{prefix}.{key}" if prefix else key
            settings[name] = _plain(value)
            if settings[name] is not value and id(value) not in seen:
                seen.add(id(value))
                settings |= {f"{name}.{part}": _plain(each) for part, each in _parts(value)}
    return settings


def _plain(value: object) -> object:
    return value if isinstance(value, _PLAIN) else id(value)


def _parts(value: object) -> list[tuple[object, object]]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    ours = type(value).__module__.startswith("cudabind.")
    return [] if ours else list(getattr(value, "__dict__", {}).items())
