"""Arrays whose elements no dataset has as they are: given ones, and those of another dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ... import _core
from .. import dtypes
from ..dtype_ranges import refuse_values
from ..strides import Shape
from .arrays import Array, Zeros
from .boxes import Reads, boxes_of, is_wanted

_AT_ONCE = 4 << 20  # elements; a cold disk is slower with smaller reads


class Given(Zeros):
    """Values that are in memory. They start at `origin`, and the rest is zero."""

    def __init__(self, dtype: str, shape: Shape, values: Any, origin: Shape | None = None) -> None:
        super().__init__(dtype, shape)
        values = np.asarray(values).astype(dtypes.to_numpy(dtype), copy=False)
        self._given = np.broadcast_to(values, shape) if origin is None else values
        self._origin = origin or (0,) * len(shape)

    def is_like(self, other: Given) -> bool:
        return self._origin == other._origin and self._given.tobytes() == other._given.tobytes()

    def fill(self, start: Shape, out: Any, reads: Reads) -> None:
        if not is_wanted(out):
            return
        super().fill(start, out, reads)
        offsets = [at - origin for at, origin in zip(start, self._origin, strict=True)]
        pairs = list(zip(offsets, out.shape, strict=True))
        some = self._given[tuple(slice(max(at, 0), max(at + n, 0)) for at, n in pairs)]
        ends = zip(offsets, some.shape, strict=True)
        out[tuple(slice(max(-at, 0), max(-at, 0) + n) for at, n in ends)] = some.view(out.dtype)


class Converted(Array):
    """Each element is rounded to the nearest. One that is too large raises a MismatchError."""

    def __init__(self, array: Array, dtype: str, path: str) -> None:
        self.parts, self.dtype, self.shape, self._path = [array], dtype, array.shape, path

    def fill(self, start: Shape, out: Any, reads: Reads) -> None:
        [inner] = self.parts
        bits = np.dtype(f"u{dtypes.item_size(inner.dtype)}")
        if not is_wanted(out):
            inner.fill(start, np.broadcast_to(np.empty((), bits), out.shape), reads)
            return
        room = np.empty(min(out.size, _AT_ONCE), bits)
        for first in range(0, out.size, _AT_ONCE):
            for at, size in boxes_of(out.shape, first, min(first + _AT_ONCE, out.size)):
                saved = room[: math.prod(size)].reshape(size)
                inner.fill(tuple(a + b for a, b in zip(start, at, strict=True)), saved, reads)
                reads.flush()
                if not reads.damaged:  # or a flipped bit might be blamed on the dtype
                    box = tuple(slice(a, a + n) for a, n in zip(at, size, strict=True))
                    self._convert(saved.view(dtypes.to_numpy(inner.dtype)), out[(*box, ...)])

    def _convert(self, saved: Any, out: Any) -> None:
        dtype = self.parts[0].dtype
        is_usual = (dtype, self.dtype) == ("float32", "bfloat16") and out.flags.c_contiguous
        addresses = out.ctypes.data, saved.ctypes.data
        if is_usual and not _core.round_to_bfloat16(*addresses, saved.nbytes):
            return
        refuse_values(saved.reshape(-1), dtype, self.dtype, self._path)
        with np.errstate(invalid="ignore"):
            out.view(dtypes.to_numpy(self.dtype))[...] = saved
