"""Reads boxes of datasets into strided memory, with a bounded amount of memory besides."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ... import _core
from ..node import Node
from ..reader import Request
from ..strides import Shape, c_strides, span

_SCRATCH = 8 << 20  # bytes
_SHORTEST_RUN = 64 << 10  # shorter ones are read together with the gaps between them
_SMALL_MATRIX = 4096  # elements; NumPy transposes fewer in less time than a call takes


class Box(NamedTuple):
    start: Shape
    size: Shape


def boxes_of(shape: Shape, first: int, end: int) -> Iterator[Box]:
    """The few boxes, in order, that make up a range of elements in C order."""
    if not shape and first < end:
        yield Box((), ())
    strides = c_strides(shape)
    while shape and first < end:
        start = tuple(first // stride % n for stride, n in zip(strides, shape, strict=True))
        dim = next(d for d, s in enumerate(strides) if first % s == 0 and s <= end - first)
        rows = min((end - first) // strides[dim], shape[dim] - start[dim])
        yield Box(start, (*[1] * dim, rows, *shape[dim + 1 :]))
        first += rows * strides[dim]


def _last_cut(shape: Shape, size: Shape) -> int:
    return max((dim for dim, n in enumerate(shape) if size[dim] != n), default=0)


def runs_of(shape: Shape, box: Box) -> Iterator[tuple[int, int]]:
    """The first element and the length of each consecutive part of a box, in order."""
    strides, last = c_strides(shape), _last_cut(shape, box.size)
    origin, length = sum(map(operator.mul, box.start, strides)), math.prod(box.size[last:])
    for index in itertools.product(*map(range, box.size[:last])):
        yield origin + sum(map(operator.mul, index, strides)), length


def is_wanted(out: Any) -> bool:
    """A read-only `out` has no memory. It stands for elements that are only to be verified."""
    return bool(out.flags.writeable)


class Reads:
    """Collects requests, so that the reader gets many at once. They are done after `flush`."""

    def __init__(self, read: Callable[[Sequence[Request]], list[int]]) -> None:
        self._read = read
        self._waiting: list[Request] = []
        self.damaged: set[int] = set()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        self.damaged.update(self._read(waiting) if waiting else ())

    @contextlib.contextmanager
    def contiguous(self, out: Any) -> Iterator[Any]:
        """Memory in C order to fill, which ends up in `out`."""
        if out.flags.c_contiguous or not is_wanted(out):
            yield out
            return
        yield (room := np.empty(out.shape, out.dtype))
        self.flush()
        _copy(out, room)

    def add(self, node: Node, start: Shape, out: Any) -> None:
        item, strides = out.itemsize, c_strides(node.shape)
        first = item * sum(map(operator.mul, start, strides))
        extent = item * span(out.shape, strides)
        run = item * math.prod(out.shape[_last_cut(node.shape, out.shape) :])
        is_run = extent == out.nbytes
        if not is_wanted(out) and (is_run or run < _SHORTEST_RUN):
            self._waiting.append((node.id, first, extent, 0))
        elif is_run and out.flags.c_contiguous:
            self._waiting.append((node.id, first, extent, out.ctypes.data))
        elif extent <= _SCRATCH and (is_run or run < _SHORTEST_RUN):
            room = np.empty(extent, np.uint8)
            self.damaged.update(self._read([(node.id, first, extent, room.ctypes.data)]))
            _copy(out, np.ndarray(out.shape, out.dtype, room, 0, [item * s for s in strides]))
        else:
            dim = next(d for d, n in enumerate(out.shape) if n > 1)
            half, before = out.shape[dim] // 2, (slice(None),) * dim
            self.add(node, start, out[(*before, slice(half))])
            later = (*start[:dim], start[dim] + half, *start[dim + 1 :])
            self.add(node, later, out[(*before, slice(half, None))])


def _copy(out: Any, source: Any) -> None:
    """`source` is in C order, though perhaps with gaps."""
    item, dims = out.itemsize, [dim for dim, n in enumerate(out.shape) if n > 1]
    inner = next((dim for dim in dims[:-1] if out.strides[dim] == item), None)
    is_turned = inner is not None and source.strides[dims[-1]] == item
    if inner is None or not is_turned or out.shape[inner] * out.shape[dims[-1]] < _SMALL_MATRIX:
        out[...] = source
        return
    out, source = (np.moveaxis(each, (inner, dims[-1]), (-2, -1)) for each in (out, source))
    for index in np.ndindex(out.shape[:-2]):
        to, saved = out[index], source[index]
        places = to.ctypes.data, to.strides[1], saved.ctypes.data, saved.strides[0]
        _core.transpose(*places, len(saved), saved.shape[1], item)
