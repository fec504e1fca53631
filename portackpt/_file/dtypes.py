"""The core's dtype table, whose names are torch's and NumPy's too."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from .._core import DTYPES

if TYPE_CHECKING:
    import numpy as np


def item_size(name: str) -> int:
    return DTYPES[name][0]


@functools.cache
def to_numpy(name: str) -> np.dtype[Any] | None:
    """None where NumPy, with ml_dtypes, has no type of the same meaning."""
    import numpy as np

    if name not in DTYPES:
        return None
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    if "complex" in name:
        return None
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name)) if hasattr(ml_dtypes, name) else None


def describe(dtype: object, shape: tuple[int, ...]) -> str:
    """As in messages: float32[8, 8]."""
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def keeps_kind(saved: str, own: str) -> bool:
    """Whether a cast from one dtype to the other keeps fractions and imaginary parts."""
    if "complex" in saved:
        return "complex" in own
    return "float" not in saved or "float" in own or "complex" in own
