"""Reads a pickle into calls that are never made, and only then gives those a meaning."""

from . import jax_values, models, numpy_values, python_values, torch_values

__all__ = ["jax_values", "models", "numpy_values", "python_values", "torch_values"]
