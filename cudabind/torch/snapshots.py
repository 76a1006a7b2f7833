"""A snapshot's weights, as torch loads them."""

import os
from typing import Any

import numpy as np
import torch

from cudabind.train import Snapshot
from cudabind.train.snapshots.extras import MODEL
from cudabind.train.snapshots.packing import tensor_from, unpack


def state_dict(snapshot: Snapshot | str | os.PathLike[str]) -> dict[str, Any]:
    """A snapshot's weights, as the trained module's own `state_dict` gave them.

    They include rank 0's buffers, tied names and extra state. A loss module's entries are left out, and so is
    the "_orig_mod." of `torch.compile`.

    Args:
        snapshot: A `train.Snapshot`, or a path, in which case the call waits to read the file.

    Returns:
        New CPU tensors in the module's dtypes, which a strict `load_state_dict` accepts.

    Raises:
        SnapshotError: As for `Snapshot.read`.

    Examples:
        >>> stream = cb.Device("host").stream()
        >>> with TorchModel(torch.nn.Linear(2, 1), torch.nn.functional.mse_loss, stream) as model:
        ...     with train.Solver(model, [], train.SGD(0.1), stream=stream) as solver:
        ...         snapshot = solver.snapshot()
        >>> torch.nn.Linear(2, 1).load_state_dict(state_dict(snapshot))
        <All keys matched successfully>
    """
    if not isinstance(snapshot, Snapshot):
        snapshot = Snapshot.read(snapshot)
    first, entries = snapshot.ranks[0], {}
    for name, array in (snapshot.weights | first.buffers).items():
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        tensor = tensor_from(raw, array.dtype.name, array.shape)
        entries[name] = tensor.to(getattr(torch, snapshot.dtypes.get(name, array.dtype.name)))
    entries |= {alias: entries[name] for alias, name in snapshot.aliases.items() if name in entries}
    if MODEL in first.states:
        entries |= unpack(first.states[MODEL]).get("modules", {})
    # A file that does not say is taken to have had a loss module, if it has such names.
    prefix = "loss." if snapshot.loss_prefix is None else snapshot.loss_prefix
    return {
        ".".join(part for part in name.split(".") if part != "_orig_mod"): value
        for name, value in entries.items()
        if not (prefix and name.startswith(prefix))
    }
