"""The core's dtype table, by torch's and NumPy's names. All three use the same ones."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from .._core import DTYPES
from .._errors import UnsupportedError

if TYPE_CHECKING:
    import numpy as np
    import torch


def item_size(name: str) -> int:
    return DTYPES[name][0]


@functools.cache
def torch_names() -> dict[torch.dtype, str]:
    import torch

    return {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}


@functools.cache
def to_torch(name: str) -> torch.dtype:
    import torch

    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(
            f"torch {torch.__version__} has no dtype {name!r}; upgrade torch, or leave such "
            "tensors out with `select`"
        )
    return dtype


@functools.cache
def to_numpy(name: str) -> np.dtype[Any] | None:
    """None where NumPy, with ml_dtypes, has no type of the same meaning."""
    import numpy as np

    if name not in DTYPES:
        return None
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name)) if hasattr(ml_dtypes, name) else None
    return np.dtype(name) if name == "bool" or hasattr(np, name) else None


def describe(dtype: object, shape: tuple[int, ...]) -> str:
    """As in messages: float32[8, 8]."""
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"
