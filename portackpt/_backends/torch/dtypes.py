"""torch's dtypes and the format's names for them."""

from __future__ import annotations

import functools

import torch

from ..._core import DTYPES
from ..._errors import UnsupportedError

STORABLE: dict[torch.dtype, str] = {vars(torch)[n]: n for n in DTYPES if n in vars(torch)}
WITHOUT_KERNELS = frozenset(dtype for dtype, name in STORABLE.items() if DTYPES[name][1])


def name_of(dtype: torch.dtype) -> str:
    return STORABLE.get(dtype) or str(dtype).removeprefix("torch.")


@functools.cache
def to_torch(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(
            f"torch {torch.__version__} has no dtype {name!r}",
            "upgrade torch, or leave such tensors out with `select`",
        )
    return dtype
