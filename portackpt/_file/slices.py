"""Reads part of a dataset, and verifies only the blocks that the part touches."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from . import dtypes
from .file import File
from .node import Node
from .writer import Bytes

_LARGEST_PIECE = 8 << 20


def _ranges(shape: tuple[int, ...], index: Any) -> tuple[list[range], tuple[int, ...]]:
    """What `index` takes of each dimension, and the shape of the result."""
    parts = list(index) if isinstance(index, tuple) else [index]
    dots = [position for position, part in enumerate(parts) if part is ...]
    if len(dots) > 1 or len(parts) - len(dots) > len(shape):
        raise IndexError(f"too many indices for the shape {list(shape)}")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + len(dots))
    ranges, kept = [], []
    for part, size in zip(parts, shape, strict=True):
        if isinstance(part, slice):
            ranges.append(range(size)[part])
            kept.append(len(ranges[-1]))
            continue
        if isinstance(part, bool) or not hasattr(part, "__index__"):
            raise TypeError(f"an index holds integers, slices and ..., not {part!r}")
        if not -size <= operator.index(part) < size:
            raise IndexError(f"the index {part} is out of range for the shape {list(shape)}")
        first = operator.index(part) % size
        ranges.append(range(first, first + 1))
    return ranges, tuple(kept)


def read_slice(file: File, node: Node, index: Any) -> Bytes:
    """The bytes of `dataset[index]`, with one more dimension for the bytes of each element."""
    item = dtypes.item_size(node.dtype)
    ranges, shape = _ranges(node.shape, index)
    file.require([node])
    out = np.empty((*map(len, ranges), item), np.uint8)
    if out.size:
        _gather(file, node, out, 0, (*node.shape, item), [*ranges, range(item)])
    return out.reshape((*shape, item))


def _gather(
    file: File, node: Node, out: Bytes, start: int, shape: tuple[int, ...], ranges: list[range]
) -> None:
    rows, *inner = ranges
    row = math.prod(shape[1:])
    if (rows.step == 1 or len(rows) == 1) and inner == [range(size) for size in shape[1:]]:
        file.read_into([(node.id, start + rows[0] * row, out.nbytes, out.ctypes.data)])
        return
    if row > _LARGEST_PIECE or len(rows) == 1:
        for position, number in enumerate(rows):
            _gather(file, node, out[position], start + number * row, shape[1:], inner)
        return
    batch = max(1, _LARGEST_PIECE // (row * abs(rows.step)))
    boxes = [slice(each.start, each.stop if each.stop >= 0 else None, each.step) for each in inner]
    for position in range(0, len(rows), batch):
        some = rows[position : position + batch]
        low, high = sorted((some[0], some[-1]))
        piece = np.empty((high - low + 1, *shape[1:]), np.uint8)
        file.read_into([(node.id, start + low * row, piece.nbytes, piece.ctypes.data)])
        out[position : position + batch] = piece[(slice(None, None, rows.step), *boxes)]
