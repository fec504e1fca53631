"""Boxes in arrays of C order. Here an array's last dimension is the bytes of one element."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from .tiling import Point


class Box(NamedTuple):
    start: Point
    size: Point


class Axis(NamedTuple):
    """One loop of a copy: its length, and its step in bytes on either side."""

    length: int
    source_step: int
    target_step: int


def covering(shape: Point, begin: int, end: int) -> Iterator[Box]:
    """The few boxes that the bytes from `begin` up to `end` consist of, in order."""
    inner = shape[1:]
    row = math.prod(inner)
    (first, skipped), (last, rest) = divmod(begin, row), divmod(end, row)

    def within(number: int, begin: int, end: int) -> Iterator[Box]:
        return (Box((number, *b.start), (1, *b.size)) for b in covering(inner, begin, end))

    if first == last:
        yield from within(first, skipped, rest)
        return
    if skipped:
        yield from within(first, skipped, row)
        first += 1
    if first < last:
        yield Box((first, *(0 for _ in inner)), (last - first, *inner))
    if rest:
        yield from within(last, 0, rest)


def overlap(source: Box, target: Box) -> tuple[int, int, list[Axis]]:
    """How to copy what two arrays share: where it starts in each, and the loops, outermost first.

    The last loop is a run of consecutive bytes, made as long as possible.
    """
    axes = [Axis(1, 1, 1)]
    source_at = target_at = 0
    source_step = target_step = 1
    for dim in reversed(range(len(source.size))):
        ours, theirs = source.start[dim], target.start[dim]
        low = max(ours, theirs)
        length = min(ours + source.size[dim], theirs + target.size[dim]) - low
        source_at += (low - ours) * source_step
        target_at += (low - theirs) * target_step
        count, inner_source, inner_target = axes[0]
        if (source_step, target_step) == (count * inner_source, count * inner_target):
            axes[0] = Axis(count * length, inner_source, inner_target)
        elif length > 1:
            axes.insert(0, Axis(length, source_step, target_step))
        source_step *= source.size[dim]
        target_step *= target.size[dim]
    return source_at, target_at, axes


def span(axes: list[Axis]) -> int:
    """The bytes of the source from the first that is copied to the last."""
    return 1 + sum((axis.length - 1) * axis.source_step for axis in axes)
