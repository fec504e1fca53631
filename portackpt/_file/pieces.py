"""Cuts an array into boxes whose values are consecutive in the file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple


class Piece(NamedTuple):
    box: tuple[Any, ...]
    shape: tuple[int, ...]
    start: int  # in bytes, from the start of the dataset
    size: int

    def of(self, array: Any) -> Any:
        return array[self.box] if self.box else array


def pieces(shape: tuple[int, ...], item_size: int, largest: int) -> Iterator[Piece]:
    """In file order, each of at most `largest` bytes."""
    total = math.prod(shape) * item_size
    if total <= largest:
        yield Piece((), shape, 0, total)
        return
    dim = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) * item_size <= largest)
    row = math.prod(shape[dim + 1 :]) * item_size
    start = 0
    for outer in itertools.product(*map(range, shape[:dim])):
        for first in range(0, shape[dim], largest // row):
            rows = min(largest // row, shape[dim] - first)
            box = (*outer, slice(first, first + rows))
            yield Piece(box, (rows, *shape[dim + 1 :]), start, rows * row)
            start += rows * row
