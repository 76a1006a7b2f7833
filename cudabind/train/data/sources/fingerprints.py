"""Checksums and marks by which ranks tell that their datasets are equal, even if those augment at random."""

import io
import os
import pickle
import random
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from cudabind.core import as_numpy
from cudabind.train.batches import leaves

_MOST_ITEMS, _MOST_ELEMENTS = 256, 1 << 14  # of one container or array, from all over it
_MOST_OBJECTS, _MOST_BYTES = 200_000, 64 << 20
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator
_LOCKS = type(threading.Lock()), type(threading.RLock())


def fingerprint(value: object) -> int | None:
    """Random generators' states do not count. None if a part cannot be looked into, or is too large."""
    total = _Total()
    with suppress(Exception):  # whatever an object raises when it is pickled
        _Summary(total).dump(value)
        return total.crc
    return None


class _Total:
    def __init__(self) -> None:
        self.crc = self._bytes = 0

    def write(self, data: Any) -> None:
        self._bytes += memoryview(data).nbytes
        if self._bytes > _MOST_BYTES:
            raise OverflowError
        self.crc = zlib.crc32(data, self.crc)


class _Summary(pickle.Pickler):
    """pickle knows what makes up any object. Nothing is ever loaded, so a summary can stand for a part."""

    def __init__(self, total: _Total) -> None:
        super().__init__(total, pickle.HIGHEST_PROTOCOL)
        self._objects = 0
        self._functions: set[FunctionType] = set()

    def persistent_id(self, it: Any) -> object:
        self._objects += 1
        if self._objects + (len(it) if isinstance(it, set | frozenset) else 0) > _MOST_OBJECTS:
            raise OverflowError
        if isinstance(it, str):  # which pickle would write by reference, where two happen to be one object
            return f"{len(it)} {it[:: len(it) // _MOST_ELEMENTS + 1]!r}"
        if type(it) in (list, tuple, dict) and len(it) > _MOST_ITEMS:
            items = it.items() if isinstance(it, dict) else it
            return len(it), list(islice(items, 0, None, -(-len(it) // _MOST_ITEMS)))
        if isinstance(it, set | frozenset):  # whose order differs between processes
            return sorted(it, key=repr)
        if isinstance(it, FunctionType):
            return self._of_function(it)
        return _name_of(it) or _of_array(it)

    def _of_function(self, it: FunctionType) -> object:
        """With what it refers to, since each rank may have a variable of that name for its own data."""
        if it in self._functions or _is_installed(it):
            return it.__module__, it.__qualname__
        self._functions.add(it)
        used = [it.__globals__[name] for name in it.__code__.co_names if name in it.__globals__]
        cells = [cell.cell_contents for cell in it.__closure__ or ()]
        code = it.__code__
        return it.__qualname__, code.co_firstlineno, code.co_code, it.__defaults__, cells, used


def _is_installed(function: FunctionType) -> bool:
    """A library's variables are not the data, and are many. Those that a function encloses may be."""
    library = function.__module__ and function.__module__.partition(".")[0] in sys.stdlib_module_names
    return not function.__closure__ and (bool(library) or "-packages" in function.__code__.co_filename)


def _name_of(it: Any) -> object:
    if isinstance(it, type):
        return it.__module__, it.__qualname__
    if isinstance(it, ModuleType):
        return it.__name__
    if isinstance(it, (*_GENERATORS, *_LOCKS)) or type(it).__name__ == "Generator":  # torch's too
        return type(it).__name__
    if isinstance(it, io.IOBase) and isinstance(name := getattr(it, "name", None), str):
        return "file", name
    if type(it).__module__ in ("h5py._hl.files", "h5py._hl.group", "h5py._hl.dataset"):
        return it.file.filename, it.name
    return None


def _of_array(it: Any) -> object:
    torch = sys.modules.get("torch")
    if not (isinstance(it, np.ndarray) or (torch and isinstance(it, torch.Tensor))):
        return None
    array = as_numpy(it)
    most = _MOST_ITEMS if array.dtype.hasobject else _MOST_ELEMENTS
    some = array.flat[np.linspace(0, array.size - 1, min(array.size, most)).astype(np.int64)]
    return array.shape, str(array.dtype), some.tolist() if array.dtype.hasobject else some.tobytes()


_PROBED_ROWS = 16


def names_of(makers: tuple[object, ...]) -> list[str]:
    """By identity, and by what they hold. `makers` are the dataset and what else makes its rows."""
    host = os.uname().nodename
    names = [f"{host} {os.getpid()} {list(map(id, makers))}"]
    methods = [getattr(type(each), "__getitem__", None) for each in makers]
    if (contents := fingerprint((makers, methods))) is not None:
        # One path may hold other data on another machine, or from another folder.
        names.append(f"{host} {os.getcwd()} {contents}")
    return names


def probe(names: list[str], rows: int, load: Callable[[int, int], object]) -> tuple[list[str], list[str]]:
    """Marks that show datasets to be equal, and marks that only suggest it. `load` takes an epoch and a row.

    Samples that come the same twice are proof enough. Random ones may be noise, or be picked by the rank. So
    beside a name they need a field, such as a label, that is not random and tells the rows apart.
    """
    probed = np.linspace(0, rows - 1, min(rows, _PROBED_ROWS)).astype(np.int64).tolist()
    try:
        first, again, later = (
            [list(map(fingerprint, leaves(load(epoch, row)))) for row in probed] for epoch in (0, 0, 1)
        )
    except Exception:  # which is raised in its batch's place
        return [], []
    repeats = first == again and not any(None in sample for sample in first)
    proofs = [f"samples {fingerprint(first)}"] if repeats else []
    fields = zip(*(zip(*samples, strict=False) for samples in (first, again, later)), strict=False)
    steady = [times[0] for times in fields if len(set(times)) == 1]
    marks = [f"{name} {fingerprint(steady)}" for name in names]
    return (proofs + marks, []) if any(len(set(field)) > 1 for field in steady) else (proofs, marks)


@contextmanager
def undoing_global_draws() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
