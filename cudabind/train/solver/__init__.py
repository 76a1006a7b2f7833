"""The solver, the parts of its step, and its callbacks."""
