"""Keeps a module's weights and gradients in the solver's flat buffers."""
