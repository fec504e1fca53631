"""Reads a pickle into calls that are never made, and only then gives those a meaning."""

from . import models, numpy_values, python_values, torch_values

__all__ = ["models", "numpy_values", "python_values", "torch_values"]
