"""`Share`: the box of an array that one rank holds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import dtypes
from .node import Node

Point = tuple[int, ...]  # the start or the size of a box


class Share(NamedTuple):
    start: Point
    size: Point
    team: int = 0  # equal on the ranks that together hold the array, and on no others
    replica: int = 0  # this rank's number among those that hold the same box; -1 if it has none
    replicas: int = 1
    layout: Any = None  # what the array's family needs to make one that is sharded like this


class LocalPart(NamedTuple):
    """The `data` of a sharded array that is yet to be written. `node` has this rank's box."""

    share: Share
    node: Node


class Part(Node):
    """A box of a dataset in a file that is being read."""

    __slots__ = ()


def runs(node: Node, box: Share, start: int, size: int) -> Iterator[tuple[int, int]]:
    """Where a range of a box's bytes lies in its dataset: each piece's start and size."""
    item = dtypes.item_size(node.dtype)
    steps = [item * math.prod(node.shape[dim + 1 :]) for dim in range(len(node.shape))]
    last = max((d for d, n in enumerate(node.shape) if box.size[d] != n), default=0)
    length = item * math.prod(box.size[last:])
    origin = sum(at * step for at, step in zip(box.start, steps, strict=True))
    outer, end = list(zip(box.size[:last], steps, strict=False))[::-1], start + size
    while start < end:
        number, offset = divmod(start, length)
        count = min(length - offset, end - start)
        for extent, step in outer:
            number, index = divmod(number, extent)
            offset += index * step
        yield origin + offset, count
        start += count
