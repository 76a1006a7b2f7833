"""Finds the terms of a loss and what each counts, and keeps them apart until they can be weighted."""
