"""Brings the tensors of an earlier format's file up to date."""

import numpy as np

from cudabind.train.peers import Arrays
from cudabind.train.stepping.update import STEPS


def from_version_1(optimizer: Arrays, exchanges: list[Arrays], rule: str, updates: int) -> None:
    """It had one count of AdamW's steps for all parameters, and averaging weighed ranks by their rows."""
    if rule == "AdamW":
        _add_steps(optimizer, updates)
    for state in exchanges:
        if rule == "AdamW" and "updates" in state:
            _add_steps(state, state["updates"].item())
        if "rows" in state and any(name.startswith("last mean/") for name in state):
            state["counts"] = state.pop("rows").astype(np.float64)


def _add_steps(state: Arrays, updates: int) -> None:
    """A parameter whose state is still blank has never been updated."""
    for key, squares in list(state.items()):
        slot, _, name = key.partition("/")
        if slot == "squares":
            state[f"{STEPS}/{name}"] = np.array(updates if squares.any() else 0, squares.dtype)
