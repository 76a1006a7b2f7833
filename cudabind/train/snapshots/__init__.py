"""Snapshots: their file, their folder, and a solver's state."""
