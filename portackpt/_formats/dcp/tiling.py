"""How a tensor is cut into chunks, and which of their bytes make up a range of one of its boxes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ... import _core
from ..._file.share import Point
from ..._file.strides import c_strides, span

Box = tuple[Point, Point]  # a start and a size

LARGEST_STAGED = 32 << 20


class Tiling:
    """Tensors that are cut alike share one. The boxes hold each element once."""

    def __init__(self, shape: Point, boxes: tuple[Box, ...]) -> None:
        self.shape, self.boxes = shape, boxes
        self.whole: Box = (0,) * len(shape), shape


class Move(NamedTuple):
    """Takes `size` bytes of a chunk from `start` on, of which `nbytes` go to `place` and on."""

    chunk: int
    start: int
    size: int
    place: int
    nbytes: int
    # None if they go there as they are. Otherwise a shape in bytes, and its strides on each side.
    layout: tuple[Point, Point, Point] | None

    def scatter(self, source: int, address: int) -> None:
        """`source` is where the chunk's bytes have been read to."""
        assert self.layout
        shape, in_chunk, in_box = self.layout
        _rows(address + self.place, shape, in_box)[...] = _rows(source, shape, in_chunk)


def _rows(address: int, shape: Point, strides: Point) -> np.ndarray[Any, Any]:
    layout = {"shape": shape[:-1], "strides": strides[:-1], "typestr": f"|V{shape[-1]}"}
    return np.asarray(SimpleNamespace(__array_interface__={"data": (address, False), **layout}))


def moves(tiling: Tiling, item_size: int, box: Box, begin: int, end: int) -> list[Move]:
    """What fills the bytes from `begin` up to `end` of a box, in C order."""
    boxes = np.array([*tiling.boxes, box] if tiling.shape else [((0,), (1,))] * 2, np.int64)
    boxes[..., -1] *= item_size  # so that a range may start within an element
    (origin, extent), starts, sizes = boxes[-1], boxes[:-1, 0], boxes[:-1, 1]
    in_box, found = c_strides(tuple(extent.tolist())), list[Move]()
    for corner, size in _core.covering(extent.tolist(), begin, end):
        lows = np.maximum(starts, origin + corner)
        shapes = np.minimum(starts + sizes, origin + corner + size) - lows
        for chunk in np.flatnonzero((shapes > 0).all(1)).tolist():
            in_chunk = c_strides(tuple(sizes[chunk].tolist()))
            start = _dot((lows[chunk] - starts[chunk]).tolist(), in_chunk)
            place = _dot((lows[chunk] - origin).tolist(), in_box) - begin
            found += _cut(chunk, start, place, tuple(shapes[chunk].tolist()), in_chunk, in_box)
    return found


def _dot(point: list[int], strides: Point) -> int:
    return sum(map(operator.mul, point, strides))


def _cut(
    chunk: int, start: int, place: int, shape: Point, in_chunk: Point, in_box: Point
) -> Iterator[Move]:
    """What has to pass through a buffer is halved until it fits."""
    nbytes, size = math.prod(shape), span(shape, in_chunk)
    if nbytes == size == span(shape, in_box):
        yield Move(chunk, start, size, place, nbytes, None)
    elif size <= LARGEST_STAGED:
        yield Move(chunk, start, size, place, nbytes, (shape, in_chunk, in_box))
    else:
        dim = next(dim for dim, count in enumerate(shape) if count > 1)
        half = shape[dim] // 2
        for first, count in ((0, half), (half, shape[dim] - half)):
            at = start + first * in_chunk[dim], place + first * in_box[dim]
            yield from _cut(chunk, *at, (*shape[:dim], count, *shape[dim + 1 :]), in_chunk, in_box)
