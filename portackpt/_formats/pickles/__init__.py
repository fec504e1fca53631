"""Pickles as data. One is first read into calls that are never made, and only then given a meaning."""

from . import models, numpy_values, python_values, torch_values

__all__ = ["models", "numpy_values", "python_values", "torch_values"]
