"""The parts of a solver's step."""
