"""Which values a dtype can hold."""

from __future__ import annotations

import functools
from typing import Any

from .._errors import MismatchError
from . import dtypes, paths


def refuse_values(
    values: Any, saved: str, dtype: str, path: str, remedy: str = "convert it without `dtype`"
) -> None:
    """`values` is a flat NumPy array with the bits of some elements."""
    bits = values.view(dtypes.to_numpy(_part(saved)))
    for value in _extremes(bits) if can_overflow(saved, dtype) else ():
        if not holds(dtype, value):
            raise MismatchError(
                f"{paths.shown(path)} is {saved} in the file and holds {value}, which {dtype} "
                "cannot hold",
                remedy,
            )


def _part(dtype: str) -> str:
    """The dtype of one real number."""
    halves = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}
    return "bfloat16" if dtype == "bcomplex32" else halves.get(dtype, dtype)


def _limits(dtype: str) -> tuple[float, float] | None:
    import ml_dtypes

    if dtype == "bool" or (known := dtypes.to_numpy(dtype)) is None:
        return None
    if "float" in dtype:
        return -float(ml_dtypes.finfo(known).max), float(ml_dtypes.finfo(known).max)
    return int(ml_dtypes.iinfo(known).min), int(ml_dtypes.iinfo(known).max)


@functools.cache
def can_overflow(saved: str, own: str) -> bool:
    if saved == own:
        return False
    theirs, ours = _limits(_part(saved)), _limits(_part(own))
    return bool(theirs and ours and (theirs[0] < ours[0] or theirs[1] > ours[1]))


def holds(dtype: str, value: float) -> bool:
    """A float may round to the largest one, and an infinity stays what it is."""
    import numpy as np

    limits = _limits(dtype := _part(dtype))
    if limits is None or limits[0] <= value <= limits[1] or value - value != 0:
        return True
    with np.errstate(all="ignore"):
        single = np.float32(value)  # torch rounds a float64 twice, which can end one step higher
        return "float" in dtype and bool(np.isfinite(single.astype(dtypes.to_numpy(dtype))))


def _extremes(values: Any) -> list[Any]:
    """The finite values that are farthest from zero, on each side."""
    import numpy as np

    if "float" not in values.dtype.name:
        return [int(values.min()), int(values.max())]
    # Floats of one sign are in the order of their bits, and NumPy is much quicker with integers.
    bits = [values.view(f"{kind}{values.itemsize}").max(keepdims=True) for kind in "iu"]
    found = np.concatenate([each.view(values.dtype) for each in bits])
    if np.isfinite(found).all():
        return [float(each) for each in found]
    finite = values[np.isfinite(values)]
    return _extremes(finite) if finite.size else []
