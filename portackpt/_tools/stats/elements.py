"""The bytes of any dtype, as numbers that NumPy can compute with."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._file import dtypes

Array = np.ndarray[Any, Any]
Decoder = Callable[[Array], Array]  # takes the bytes of whole elements

_HALVES = {"complex32": "float16", "bcomplex32": "bfloat16"}


@functools.cache
def decoder(dtype: str) -> Decoder | None:
    """None if the bits stand for no number. A packed element gives several."""
    if narrow := re.fullmatch(r"(u?int)([1-7])", dtype):
        unused = 8 - int(narrow[2])
        return lambda raw: raw.view(f"{narrow[1]}8") << unused >> unused
    if dtype == "float4_e2m1fn_x2" and (single := decoder("float4_e2m1fn")):
        return lambda raw: single(unpacked(raw, 2))
    if dtype in _HALVES and (half := decoder(_HALVES[dtype])):
        return lambda raw: half(raw).astype(np.float32).view(np.complex64)
    known = dtypes.to_numpy(dtype)
    if known is None:
        return None
    if known.type.__module__ == "numpy":
        return lambda raw: raw.view(known)
    if known.itemsize == 1:  # a table is several times faster than ml_dtypes' cast
        return np.arange(256, dtype=np.uint8).view(known).astype(np.float32).take
    return lambda raw: raw.view(known).astype(np.float32)


def unpacked(raw: Array, per_byte: int) -> Array:
    """A byte for each element. The first lies in the lowest bits."""
    bits = 8 // per_byte
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.ravel(raw[:, None] >> shifts & (1 << bits) - 1)


def widened(numbers: Array) -> Array:
    """As float64 or complex128, unless they are wider."""
    return numbers.astype(np.promote_types(numbers.dtype, np.float64), copy=False)
