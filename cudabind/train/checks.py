"""Checks of settings, and of the optional libraries that they need."""

import importlib
import math
import operator
from numbers import Real
from typing import Any

from cudabind.errors import Unavailable


def at_least(least: int, name: str, value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return number


def finite(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)


def within(low: float, high: float, name: str, value: object) -> float:
    if not low <= (number := finite(name, value)) < high:
        raise ValueError(f"{name} must be in [{low:g}, {high:g}), not {value}")
    return number


def library(name: str, need: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"{need}: install cudabind's {extra} extra") from error


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
        raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
    return timeout
