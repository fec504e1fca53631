"""Strides, and which arrays share memory. A place is an address space, a begin and an end."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

Shape = tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def c_strides(shape: Shape) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def overlapping_runs(places: Sequence[tuple[int, int, int]]) -> Iterator[list[int]]:
    """The indices of the places that overlap, run by run."""
    begins, ends = (sorted(map(operator.itemgetter(side), places)) for side in (1, 2))
    if all(map(operator.le, ends, begins[1:])):
        return  # the usual case, found at a fraction of the cost
    run: list[int] = []
    run_space = run_end = -1
    for index in sorted(range(len(places)), key=places.__getitem__):
        space, begin, end = places[index]
        if space != run_space or begin >= run_end:
            if len(run) > 1:
                yield run
            run, run_space, run_end = [], space, end
        run.append(index)
        if end > run_end:
            run_end = end
    if len(run) > 1:
        yield run


def overlaps(
    places: Sequence[tuple[int, int, int]], element_of: Callable[[int], tuple[int, bool]]
) -> dict[int, tuple[int, int]]:
    """For each array that overlaps another, by index: a storage number and an element offset.

    `element_of` gives an element's size, and whether its values differ from those in memory.
    """
    found = {}
    # Numbered in the tree's order, since addresses differ from run to run.
    for number, run in enumerate(sorted(overlapping_runs(places), key=min)):
        elements = {index: element_of(index) for index in run}
        base = places[run[0]][1]
        base -= base % max(size for size, _ in elements.values())
        for index, (size, differs) in elements.items():
            offset, misaligned = divmod(places[index][1] - base, size)
            if not (misaligned or differs):
                found[index] = number, offset
    return found
