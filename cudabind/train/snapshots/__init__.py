"""Snapshots: their file, a solver's state, and the callback that takes them."""
