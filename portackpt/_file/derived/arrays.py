"""`Array`: an expression that rearranges the elements of datasets, and computes nothing.

`Stored` names a dataset, and the other classes wrap arrays. The halves of a fused weight, each
transposed, are `Permuted(Narrowed(Stored(node), 0, start, n), (1, 0))` for the starts 0 and n.
A constructor raises a ValueError for shapes that do not fit. `DerivingReader` serves the bytes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..node import Node
from ..strides import Shape
from .boxes import Box, Reads, boxes_of, is_wanted, runs_of


class Array:
    dtype: str
    shape: Shape
    parts: Sequence[Array] = ()

    def fill(self, start: Shape, out: Any, reads: Reads) -> None:
        """Have `reads` put the box at `start` into `out`, a NumPy view of the box's shape.

        Each array passes views of `out` down, so most bytes go straight to their place.
        """
        raise NotImplementedError

    def sources(self) -> Iterator[Node]:
        for part in self.parts:
            yield from part.sources()


class Stored(Array):
    def __init__(self, node: Node) -> None:
        self.node, self.dtype, self.shape = node, node.dtype, node.shape

    def fill(self, start: Shape, out: Any, reads: Reads) -> None:
        reads.add(self.node, start, out)

    def sources(self) -> Iterator[Node]:
        yield self.node


class Zeros(Array):
    def __init__(self, dtype: str, shape: Sequence[int]) -> None:
        if min(shape, default=0) < 0:
            raise ValueError(f"{list(shape)} is not a valid shape")
        self.dtype, self.shape = dtype, tuple(shape)

    def fill(self, start: Shape, out: Any, reads: Reads) -> None:
        if is_wanted(out):
            out[...] = np.zeros((), out.dtype)


def _with(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


class Narrowed(Array):
    def __init__(self, array: Array, dim: int, start: int, size: int) -> None:
        if not (0 <= dim < len(array.shape) and 0 <= start <= start + size <= array.shape[dim]):
            raise ValueError(
                f"the shape {list(array.shape)} has no range {start}:{start + size} in dimension "
                f"{dim}"
            )
        self.parts, self._dim, self._start = [array], dim, start
        self.dtype, self.shape = array.dtype, _with(array.shape, dim, size)

    def fill(self, start: Shape, out: Any, reads: Reads) -> None:
        self.parts[0].fill(_with(start, self._dim, start[self._dim] + self._start), out, reads)


class Permuted(Array):
    def __init__(self, array: Array, axes: Sequence[int]) -> None:
        if sorted(axes) != list(range(len(array.shape))):
            raise ValueError(
                f"{list(axes)} is not a permutation of the dimensions of {list(array.shape)}"
            )
        self.parts, self._back = [array], sorted(range(len(axes)), key=axes.__getitem__)
        self.dtype, self.shape = array.dtype, tuple(array.shape[axis] for axis in axes)

    def fill(self, start: Shape, out: Any, reads: Reads) -> None:
        inner = tuple(start[axis] for axis in self._back)
        self.parts[0].fill(inner, out.transpose(self._back), reads)


class Joined(Array):
    def __init__(self, arrays: Sequence[Array], dim: int) -> None:
        if not arrays or not all(0 <= dim < len(each.shape) for each in arrays):
            raise ValueError(f"there is no dimension {dim} to join along")
        if len({(each.dtype, _with(each.shape, dim, 0)) for each in arrays}) > 1:
            found = dict.fromkeys(f"{each.dtype}{list(each.shape)}" for each in arrays)
            raise ValueError(f"{' and '.join(list(found)[:3])} cannot be joined in dimension {dim}")
        self.parts, self._dim = list(arrays), dim
        self._starts = list(itertools.accumulate((a.shape[dim] for a in arrays), initial=0))
        self.dtype, self.shape = arrays[0].dtype, _with(arrays[0].shape, dim, self._starts[-1])

    def fill(self, start: Shape, out: Any, reads: Reads) -> None:
        dim, first = self._dim, start[self._dim]
        for part, (begin, end) in zip(self.parts, itertools.pairwise(self._starts), strict=True):
            low, high = max(begin, first), min(end, first + out.shape[dim])
            if low < high:
                some = out[(slice(None),) * dim + (slice(low - first, high - first),)]
                part.fill(_with(start, dim, low - begin), some, reads)


class Reshaped(Array):
    def __init__(self, array: Array, shape: Sequence[int]) -> None:
        if min(shape, default=0) < 0 or math.prod(shape) != math.prod(array.shape):
            raise ValueError(f"{list(array.shape)} cannot be reshaped to {list(shape)}")
        self.parts = array.parts if isinstance(array, Reshaped) else [array]
        self.dtype, self.shape = array.dtype, tuple(shape)

    def fill(self, start: Shape, out: Any, reads: Reads) -> None:
        [inner] = self.parts
        ours, theirs = ([d for d, n in enumerate(a.shape) if n != 1] for a in (self, inner))
        if [self.shape[d] for d in ours] == [inner.shape[d] for d in theirs]:
            # Only dimensions of size one come or go, so the box stays a box.
            source, dims = dict(zip(theirs, ours, strict=True)), range(len(inner.shape))
            at = tuple(start[source[d]] if d in source else 0 for d in dims)
            size = tuple(out.shape[source[d]] if d in source else 1 for d in dims)
            inner.fill(at, out.reshape(size), reads)
            return
        with reads.contiguous(out) as room:
            flat, done = room.reshape(-1), 0
            for first, count in runs_of(self.shape, Box(start, out.shape)):
                fill_range(inner, first, flat[done : done + count], reads)
                done += count


def fill_range(array: Array, first: int, out: Any, reads: Reads) -> None:
    """Like `fill`, for consecutive elements in C order. `out` has one dimension."""
    done = 0
    for start, size in boxes_of(array.shape, first, first + out.size):
        count = math.prod(size)
        array.fill(start, out[done : done + count].reshape(size), reads)
        done += count
