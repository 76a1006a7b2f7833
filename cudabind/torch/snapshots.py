"""A snapshot's weights, as torch loads them."""

import os
from typing import Any

import numpy as np
import torch

from cudabind.train import Snapshot
from cudabind.train.snapshots.extras import MODEL
from cudabind.train.snapshots.packing import tensor_from, unpack


def state_dict(snapshot: Snapshot | str | os.PathLike[str]) -> dict[str, Any]:
    """What the trained module's own `state_dict` gave, as new CPU tensors, for a strict `load_state_dict`.

    It has the weights in the module's dtypes, rank 0's buffers, tied names and extra state. It leaves out a
    loss module's entries, and the "_orig_mod." of `torch.compile`. Given a path, it blocks to read the file.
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
